"""What a command prints and writes, for one series or for each of several."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax import io
from scorefilt_jax.cli import options
from scorefilt_jax.cli.data import Id, name_of


class Report(NamedTuple):
    """The results for one series. Only those that were asked for are computed.

    Attributes:
        record: For ``--json``.
        summary: What is printed otherwise.
        rows: The columns of ``--out``.
        figure: For ``--plot``.
        saved: The fit, for ``--save``.
        failure: Why nothing is to be written.
    """

    record: Mapping[str, Any]
    summary: Callable[[], str]
    rows: Callable[[], Mapping[str, Any]] = dict
    figure: Callable[[], Any] = dict
    saved: Callable[[], Any] = dict
    failure: str | None = None

    @classmethod
    def failed(cls, reason: str) -> "Report":
        record = {"log_likelihood": None, "converged": False, "message": reason}
        return cls(record, lambda: f"FAILED: {reason}", failure=reason)


def check_outputs(arguments: argparse.Namespace, *others: Path | None) -> None:
    """Refuse bad output names before the work starts."""
    options.check_outputs(arguments, *others)
    if arguments.out and not _is_csv(arguments.out):
        from scorefilt_jax.tracks import writing

        writing.writer_for(arguments.out, positions=False)


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() in ("", ".csv", ".txt")


def of_each(fits: Mapping[Id, Any], make: Callable[[Id, Any], Report]) -> dict[Id, Report]:
    """``make(id, fit)`` for each fit. One series of several may fail without ending the rest."""
    reports = {}
    for key, fit in fits.items():
        try:
            is_lost = key and not fit.converged
            reports[key] = Report.failed(str(fit.message)) if is_lost else make(key, fit)
        except ValueError as error:
            if not key:
                raise
            reports[key] = Report.failed(str(error))
    return reports


def publish(arguments: argparse.Namespace, reports: Mapping[Id, Report]) -> None:
    """Write the files of the series that did not fail, and print all; an error if all failed."""
    good = {key: report for key, report in reports.items() if report.failure is None}
    names = arguments.id or ["id"]
    if good:
        _write(arguments, good, names)
    if () in reports:
        print(io.to_json(reports[()].record) if arguments.json else reports[()].summary())
    elif arguments.json:
        print(io.to_json(_record(reports)))
    else:
        title = ", ".join(names)
        print("\n\n".join(f"{title}: {name_of(k)}\n{r.summary()}" for k, r in reports.items()))
    if failed := [key for key in reports if key not in good]:
        reason = reports[failed[0]].failure
        if failed[0]:
            count = f"{len(failed)} of {len(reports)} series failed"
            reason = f"{count}; {name_of(failed[0])!r}: {reason}"
        if not good:
            raise ValueError(reason)
        options.say("warning", reason)


def _record(reports: Mapping[Id, Report]) -> dict[str, Any]:
    converged = all(report.failure is None for report in reports.values())
    records = [{"id": name_of(key), **report.record} for key, report in reports.items()]
    total = sum(float(record["log_likelihood"]) for record in records) if converged else None
    return {"log_likelihood": total, "converged": converged, "series": records}


def _write(arguments: argparse.Namespace, reports: Mapping[Id, Report], names: list[str]) -> None:
    save = getattr(arguments, "save", None)
    figures = _figure_names(arguments.plot, list(reports)) if arguments.plot else {}
    io.check_outputs([arguments.out, save, *figures.values()], [arguments.file])
    if save:
        fits = {name_of(key): report.saved() for key, report in reports.items()}
        sf.save(fits[""] if () in reports else fits, save)
    if arguments.out:
        _write_table(arguments.out, _stacked({k: r.rows() for k, r in reports.items()}, names))
    for key, path in figures.items():
        sf.plots.save(reports[key].figure(), path)


def _figure_names(path: Path, keys: Sequence[Id]) -> dict[Id, Path]:
    """A file for each series, with as much of its id as is safe in a name."""
    if () in keys:
        return {(): path}
    words = [re.sub(r"[^\w-]+", "_", "-".join(key))[:60] for key in keys]
    if len(set(map(str.casefold, words))) < len(words):
        words = [f"{number}-{word}" for number, word in enumerate(words, 1)]
    return {key: path.with_stem(f"{path.stem}-{w}") for key, w in zip(keys, words, strict=True)}


def _stacked(tables: Mapping[Id, Mapping[str, Any]], names: list[str]) -> Mapping[str, Any]:
    if () in tables:
        return tables[()]
    first = next(iter(tables.values()))
    lengths = [len(next(iter(table.values()))) for table in tables.values()]
    keys = np.array([key if len(key) == len(names) else [name_of(key)] for key in tables], object)
    ids = {
        f"input_{name}" if name in first else name: column.repeat(lengths)
        for name, column in zip(names, keys.T, strict=False)
    }
    return ids | {name: np.concatenate([t[name] for t in tables.values()]) for name in first}


def _write_table(path: Path, columns: Mapping[str, Any]) -> None:
    if _is_csv(path):
        return io.write_csv(path, columns)
    import pandas as pd

    from scorefilt_jax.tracks import writing

    return writing.write_table(path, pd.DataFrame({n: np.asarray(c) for n, c in columns.items()}))
