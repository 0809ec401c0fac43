"""Options that several commands share, and what they do."""

import argparse
import sys
from pathlib import Path
from typing import Any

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
    group.add_argument("--encoding", help="of a text file (default: UTF-8, UTF-16 or Windows-1252)")
    group.add_argument("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark")
    group.add_argument("--sheet", help="the worksheet of an xlsx file")


def reading(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options of ``add_input``, as keywords for ``read_table`` and ``read_series``."""
    return {name: getattr(arguments, name) for name in ("encoding", "decimal", "sheet")}


def add_outputs(parser: argparse.ArgumentParser, rows: str, figure: str) -> None:
    """``--json``, ``--out`` and ``--plot``; ``rows`` and ``figure`` say what the files hold."""
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")
    parser.add_argument("--out", type=Path, metavar="FILE", help=f"write {rows}")
    parser.add_argument("--plot", type=Path, metavar="PNG", help=f"draw {figure}")


def add_save(parser: argparse.ArgumentParser) -> None:
    """``--save``, for commands that make a fit."""
    parser.add_argument("--save", type=Path, metavar="JSON", help="save the fit for sf.load")


def check_outputs(arguments: argparse.Namespace, *others: Path | None) -> None:
    """Refuse bad output names before the work starts."""
    inputs = [arguments.file] if "file" in arguments else []
    io.check_outputs([arguments.out, arguments.plot, *others], inputs)
    if arguments.plot:
        from scorefilt_jax.plots.figure import image_format

        image_format(arguments.plot)
