"""``scorefilt experiment``: one of the simulation studies, to a table and a figure."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

import scorefilt_jax as sf
from scorefilt_jax.experiments import Results, connect, dcrw, local_level, poisson, regression


class _Study(NamedTuple):
    run: Callable[..., Results]
    table: Callable[[Results], Any]
    full_replications: int
    headline: tuple[str, ...]  # the measures to print
    purpose: str


_FITS = ("rmse_observation_variance", "msfe")
_STUDIES = {
    "poisson": _Study(
        poisson.fixed, Results.table, 1000, ("mse",), "implicit against explicit filters on counts"
    ),
    "poisson-fitted": _Study(
        poisson.fitted, Results.table, 200, ("mse",), "the same, with fitted parameters"
    ),
    "local-level": _Study(
        local_level.study, local_level.table, 1000, ("mse",), "the error bound against simulation"
    ),
    "regression": _Study(
        regression.study, regression.table, 100, ("mse",), "tracking 50 moving coefficients"
    ),
    "dcrw-1": _Study(dcrw.study_1, dcrw.table, 200, _FITS, "robust fits, by kind of outlier"),
    "dcrw-2": _Study(dcrw.study_2, dcrw.table, 200, _FITS, "by the share and size of outliers"),
    "dcrw-3": _Study(dcrw.study_3, dcrw.table, 200, ("shifted_msfe",), "forecasts among outliers"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    listed = "; ".join(f"{name}: {study.purpose}" for name, study in _STUDIES.items())
    parser.add_argument("name", choices=list(_STUDIES), metavar="NAME", help=listed)
    count = parser.add_mutually_exclusive_group()
    count.add_argument("--replications", type=int, metavar="N", help="at each setting")
    count.add_argument("--full", action="store_true", help="as many as in the full design")
    parser.add_argument("--seed", type=int, default=0, help="of the random numbers (default: 0)")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("results"),
        metavar="FOLDER",
        help="for the table, the figure and the file that a stopped run resumes from "
        "(default: results)",
    )
    parser.add_argument("--lengths", type=int, nargs="+", metavar="N", help="of dcrw-1's tracks")
    parser.add_argument("--json", action="store_true", help="print the table as one JSON object")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar")
    hosts = parser.add_argument_group("several hosts", "Run the command once on each of them.")
    hosts.add_argument("--coordinator", metavar="ADDRESS:PORT", help="where process 0 listens")
    hosts.add_argument("--processes", type=int, metavar="N", help="how many there are")
    hosts.add_argument("--process-id", type=int, metavar="I", help="this one's number, from 0")


def run(arguments: argparse.Namespace) -> None:
    study, folder = _STUDIES[arguments.name], arguments.out
    options = {"seed": arguments.seed, "progress": not arguments.quiet}
    if arguments.full or arguments.replications is not None:
        options["replications"] = (
            study.full_replications if arguments.full else arguments.replications
        )
    if arguments.lengths:
        if study.run is not dcrw.study_1:
            raise ValueError("only dcrw-1 takes --lengths")
        options["lengths"] = arguments.lengths
    peers = (arguments.coordinator, arguments.processes, arguments.process_id)
    if 0 < peers.count(None) < len(peers):
        raise ValueError("give all of --coordinator, --processes and --process-id, or none")

    saved, table_file, figure_file = (
        folder / f"{arguments.name}-{part}"
        for part in ("replications.sqlite", "table.csv", "figure.png")
    )
    if not arguments.process_id:
        if folder.exists() and not folder.is_dir():
            raise ValueError(f"--out names a folder, but {folder} is a file")
        folder.mkdir(parents=True, exist_ok=True)
        sf.io.check_outputs([saved, table_file, figure_file])
    if arguments.coordinator is not None:
        connect(*peers)
    results = study.run(path=saved, **options)
    if jax.process_index():
        return

    table = study.table(results)
    sf.io.write_csv(table_file, table)
    sf.plots.save(sf.plots.study(results), figure_file)
    if arguments.json:
        record = {"name": results.name, "seed": results.seed, "table": table.to_dict("records")}
        print(sf.io.to_json(record))
    else:
        shown = table[table["measure"].isin(study.headline)]
        print(shown.to_string(index=False, float_format="{:.4g}".format))
        print(f"\nEvery measure is in {table_file}, and the figure in {figure_file}.")
