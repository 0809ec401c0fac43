"""Options that several commands share, and what they do."""

import argparse
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import scorefilt_jax as sf
from scorefilt_jax import io


def say(kind: str, message: Any) -> None:
    """Print an error or a warning as one line on stderr."""
    print(f"scorefilt: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def names(text: str) -> list[str]:
    """An argument type: names with commas between them."""
    return [name.strip() for name in text.split(",") if name.strip()]


def add_input(parser: argparse.ArgumentParser) -> None:
    """The table file, and the options that say how it is written."""
    parser.add_argument("file", type=Path, metavar="FILE", help="a CSV, TSV, Parquet or xlsx file")
    group = parser.add_argument_group("reading the file")
    group.add_argument("--encoding", default="utf-8-sig", help="of a text file (default: UTF-8)")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark")
    group.add_argument("--sheet", help="the worksheet of an xlsx file")


def reading(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of ``add_input``, as keywords for ``read_table`` and ``read_series``."""
    return {name: getattr(arguments, name) for name in ("encoding", "decimal", "sheet")}


def add_outputs(parser: argparse.ArgumentParser, rows: str, figure: str) -> None:
    """``--json``, ``--out`` and ``--plot``; ``rows`` and ``figure`` say what the files hold."""
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--out", type=Path, metavar="CSV", help=f"write {rows}")
    parser.add_argument("--plot", type=Path, metavar="PNG", help=f"draw {figure}")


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
