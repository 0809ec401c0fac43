"""``scorefilt track``: from a raw export to cleaned tracks and a map."""

import argparse
import sys
from pathlib import Path
from typing import Any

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


def _factor(text: str) -> tuple[str, tuple[float, ...]]:
    source, _, bounds = text.rpartition("=")
    return source, tuple(map(float, bounds.split(":")))


def _factors(given: list[tuple[str, tuple[float, ...]]] | None) -> Any:
    by_source = dict(given or ())
    if "" in by_source and len(by_source) > 1:
        raise ValueError("give --error-factor for all sources, or for named ones, but not both")
    return by_source.get("", by_source or None)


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
    parser.add_argument("--top-speed", type=float, metavar="KM/H", help="the most an animal can do")
    parser.add_argument(
        "--error-factor",
        type=_factor,
        action="append",
        metavar="[SOURCE=]LOW[:HIGH]",
        help="hold or bound the factor on stated errors, such as 1 or class_B=0.5:2",
    )
    later = parser.add_argument_group("the next steps", "With --step, these use the regular times.")
    later.add_argument("--draws", type=Path, metavar="FILE", help="write tracks from the posterior")
    later.add_argument("--count", type=int, default=20, help="how many of them (default: 20)")
    later.add_argument("--travel", type=Path, metavar="FILE", help="write distance and mean speed")
    later.add_argument("--speeds", type=Path, metavar="FILE", help="write the same for each step")
    later.add_argument("--seed", type=int, default=0, help="of the draws (default: 0)")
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

    placed = arguments.out, arguments.regular, arguments.draws
    others = arguments.summary, arguments.travel, arguments.speeds
    options.check_outputs(arguments, *placed[1:], *others)
    for path in filter(None, (*placed, *others)):
        writing.writer_for(path, positions=path in placed)
    if arguments.regular and not arguments.step:
        raise ValueError("--regular needs --step, such as --step 6h")
    if arguments.step and not any((*placed[1:], *others[1:])) and arguments.model == "ctcrw":
        raise ValueError("--step needs --regular FILE, to write the regular positions to")
    if arguments.count < 1 or arguments.seed < 0:
        raise ValueError("--count must be 1 or more, and --seed 0 or more")
    given = vars(arguments)
    tracks = sf.tracks.fit(
        arguments.file,
        {role: given[role] or None for role in _ROLES if given[role] is not None},
        robust=not arguments.classical,
        model=arguments.model,
        step=arguments.step,
        top_speed=arguments.top_speed,
        error_factors=_factors(arguments.error_factor),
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
    drawing = {"regular": arguments.step is not None, "key": arguments.seed}
    if arguments.draws:
        writing.write_table(arguments.draws, tracks.draw(arguments.count, **drawing))
    for path, by_step in ((arguments.travel, False), (arguments.speeds, True)):
        if path:
            writing.write_table(path, tracks.travel(by_step=by_step, **drawing))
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
