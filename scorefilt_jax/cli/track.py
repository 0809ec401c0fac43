"""``scorefilt track``: from a raw export to cleaned tracks and a map."""

import argparse
import sys
from pathlib import Path

import scorefilt_jax as sf
from scorefilt_jax.cli import options
from scorefilt_jax.io.times import DATE_ORDERS, SECONDS_IN

_ROLES = {
    "id": "the animal",
    "time": "the time, or the date",
    "clock": "the time of day, if the date has a column of its own",
    "lon": "the longitude in degrees, or the easting with --crs",
    "lat": "the latitude in degrees, or the northing with --crs",
    "quality": "the Argos class; or G, GL, or a Fastloc count of satellites",
    "semi_major": "the error ellipse's longer half-axis in metres",
    "semi_minor": "its shorter half-axis in metres",
    "orientation": "its direction in degrees east of north",
    "error": "the standard deviation of a fix in metres",
    "sd_east": "the standard deviation east to west in metres",
    "sd_north": "the standard deviation north to south in metres",
    "dop": "the dilution of precision of a GPS fix",
    "satellites": "the number of satellites of a Fastloc fix",
    "sensor": "the kind of device, such as gps or argos",
    "visible": "false for a fix to leave out",
    "marked": "true for a fix to leave out",
    "keep": "true for a fix that must be kept",
}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_outputs(parser, "a row for each fix (.csv, .parquet or .geojson)", "a map")
    parser.add_argument("--summary", type=Path, metavar="FILE", help="write a row for each animal")
    parser.add_argument("--step", help="the time between regular positions, such as 30min, 6h, 1d")
    parser.add_argument("--regular", type=Path, metavar="FILE", help="write positions at each step")
    parser.add_argument(
        "--model", choices=["ctcrw", "dcrw"], default="ctcrw", help="dcrw needs --step"
    )
    parser.add_argument("--classical", action="store_true", help="flag nothing; move as a Gaussian")
    parser.add_argument("--progress", action="store_true", help="show a bar even in a log file")
    columns = parser.add_argument_group(
        "columns", 'Name those that are not recognised. "" sets a recognised one aside.'
    )
    for role, meaning in _ROLES.items():
        columns.add_argument(f"--{role.replace('_', '-')}", metavar="NAME", help=meaning)
    columns.add_argument("--crs", help="the system of projected coordinates, such as EPSG:32633")
    columns.add_argument("--date-order", choices=DATE_ORDERS, help="for dates such as 01/02/2024")
    columns.add_argument("--time-unit", choices=list(SECONDS_IN), help="for times that are numbers")
    options.add_input(parser)


def run(arguments: argparse.Namespace) -> None:
    from scorefilt_jax.tracks import writing  # --help should not wait for pandas.

    options.check_outputs(arguments, arguments.summary, arguments.regular)
    for path in filter(None, (arguments.out, arguments.regular)):
        writing.writer_for(path)
    if arguments.summary:
        writing.writer_for(arguments.summary, positions=False)
    if arguments.regular and not arguments.step:
        raise ValueError("--regular needs --step, such as --step 6h")
    if arguments.step and not arguments.regular and arguments.model == "ctcrw":
        raise ValueError("--step needs --regular FILE, to write the regular positions to")
    given = vars(arguments)
    tracks = sf.tracks.fit(
        arguments.file,
        {role: given[role] or None for role in _ROLES if given[role] is not None},
        robust=not arguments.classical,
        model=arguments.model,
        step=arguments.step,
        crs=arguments.crs,
        date_order=arguments.date_order,
        time_unit=arguments.time_unit,
        progress=arguments.progress or sys.stderr.isatty(),
        **options.reading(arguments),
    )
    if arguments.out:
        tracks.write(arguments.out)
    if arguments.regular:
        tracks.write(arguments.regular, regular=True)
    if arguments.summary:
        writing.write_table(arguments.summary, tracks.animals)
    if arguments.plot:
        sf.plots.save(sf.plots.track_map(tracks), arguments.plot)
    if not tracks.converged:
        failed = tracks.animals[~tracks.animals["converged"]]
        options.say("warning", f"no fit for {', '.join(map(repr, failed['id']))}; see the summary")
    record = {
        "log_likelihood": tracks.log_likelihood,
        "converged": tracks.converged,
        "columns": tracks.columns,
        "animals": tracks.animals.to_dict("records"),
    }
    print(sf.io.to_json(record) if arguments.json else tracks.summary())
