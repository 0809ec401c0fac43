"""Options that several commands share, and what they do."""

import argparse
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax import io


def say(kind: str, message: Any) -> None:
    """Print an error or a warning as one line on stderr."""
    print(f"scorefilt: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def names(text: str) -> list[str]:
    """An argument type: names with commas between them."""
    return [name.strip() for name in text.split(",") if name.strip()]


def _assignments(text: str) -> list[tuple[str, float]]:
    try:
        return [(name.strip(), float(value)) for name, value in (a.split("=") for a in names(text))]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write {text!r} as name=number,name=number") from None


def add_fixed(parser: Any) -> None:
    """``--fixed``; ``dict(arguments.fixed)`` is the ``fixed`` argument of a fit."""
    parser.add_argument(
        "--fixed",
        type=_assignments,
        action="extend",
        default=[],
        metavar="NAME=VALUE",
        help="parameters to hold, with commas between them",
    )


def selector(text: str) -> str | float:
    """An argument type: the name of a criterion, or a share."""
    return text if text.isalpha() else float(text)


def add_flagging(parser: Any) -> None:
    """``--penalty`` and ``--select``, for commands that make a robust fit."""
    parser.add_argument(
        "--penalty",
        "--lambda",
        type=float,
        help="flag rows beyond about this many standard deviations",
    )
    parser.add_argument("--select", type=selector, help="bic, or the share of outliers to aim for")


def flagging(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those of them that were given, as keywords for ``robust.fit``."""
    given = vars(arguments)
    return {name: given[name] for name in ("penalty", "select") if given[name] is not None}


def add_input(parser: argparse.ArgumentParser) -> None:
    """The table file, and the options that say how it is written."""
    parser.add_argument("file", type=Path, metavar="FILE", help="a CSV, TSV, Parquet or xlsx file")
    add_reading(parser)


def add_reading(parser: argparse.ArgumentParser) -> None:
    """The options that say how a table file is written."""
    group = parser.add_argument_group("reading the file")
    group.add_argument("--encoding", default="utf-8-sig", help="of a text file (default: UTF-8)")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark")
    group.add_argument("--sheet", help="the worksheet of an xlsx file")


def reading(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of ``add_input``, as keywords for ``read_table`` and ``read_series``."""
    return {name: getattr(arguments, name) for name in ("encoding", "decimal", "sheet")}


def read_with_inputs(
    arguments: argparse.Namespace, columns: list[str], inputs: list[str]
) -> tuple[io.Series, Any]:
    """The data columns of the file, and an array of the ``inputs``, or ``None`` without any."""
    if inputs and not columns:
        raise ValueError("name the data with --column")
    series = io.read_series(arguments.file, columns + inputs, **reading(arguments))
    if not inputs:
        return series, None
    values, x = np.hsplit(series.values, [len(columns)])
    for name, rows in zip(series.names[len(columns) :], x.T, strict=True):
        series.table.refuse(np.isnan(rows), name, "is missing; an input needs a value in every row")
    return replace(series, names=series.names[: len(columns)], values=values), x


def add_outputs(parser: argparse.ArgumentParser, rows: str, figure: str) -> None:
    """``--json``, ``--out`` and ``--plot``; ``rows`` and ``figure`` say what the files hold."""
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--out", type=Path, metavar="CSV", help=f"write {rows}")
    parser.add_argument("--plot", type=Path, metavar="PNG", help=f"draw {figure}")


def add_save(parser: argparse.ArgumentParser) -> None:
    """``--save``, for commands that make a fit."""
    parser.add_argument("--save", type=Path, metavar="JSON", help="save the fit for sf.load")


def save(arguments: argparse.Namespace, fit: Any, series: io.Series) -> None:
    """Write ``--save`` for a converged fit, with the file's times and column names on its data."""
    if not arguments.save or not fit.converged:
        return
    import pandas as pd

    index = pd.Index(series.times, name=next(iter(series.labels), None))
    y, x = pd.DataFrame(series.values, index, series.names), fit.x
    if arguments.regressors and isinstance(x, dict):
        x = x | {"regressors": pd.DataFrame(x["regressors"], index, arguments.regressors)}
    elif arguments.regressors:
        x = pd.DataFrame(np.asarray(x), index, arguments.regressors)
    sf.save(replace(fit, y=y.iloc[:, 0] if np.ndim(fit.y) == 1 else y, x=x), arguments.save)


def beside_data(series: io.Series, results: Mapping[str, Any]) -> dict[str, Any]:
    """The columns of ``--out``: the file's times and data, then the results."""
    given = {**series.labels, **dict(zip(series.names, series.values.T, strict=True))}
    return {f"input_{n}" if n in results else n: rows for n, rows in given.items()} | dict(results)


def check_outputs(arguments: argparse.Namespace, *others: Path | None) -> None:
    """Refuse bad output names before the work starts."""
    inputs = [arguments.file] if "file" in arguments else []
    io.check_outputs([arguments.out, arguments.plot, *others], inputs)
    if arguments.plot:
        from scorefilt_jax.plots.figure import image_format

        image_format(arguments.plot)


def report(
    arguments: argparse.Namespace,
    record: Mapping[str, Any],
    summary: Callable[[], str],
    rows: Callable[[], Any],
    figure: Callable[[], Any],
    failure: str | None = None,
) -> None:
    """Write and print what ``add_outputs`` offers, computing only what was asked for.

    With a ``failure`` the result is printed, no file is written, and the command ends in error.
    """
    if failure is None and arguments.out:
        io.write_csv(arguments.out, rows())
    if failure is None and arguments.plot:
        sf.plots.save(figure(), arguments.plot)
    print(io.to_json(record) if arguments.json else summary())
    if failure is not None:
        raise ValueError(failure)
