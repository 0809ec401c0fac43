"""Time series from table files: columns of numbers, oldest row first."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scorefilt_jax.io.reading import read_table
from scorefilt_jax.io.table import Table
from scorefilt_jax.io.writing import PathLike

_TIME_NAMES = ("timestamp", "datetime", "date", "time", "period", "year", "t")


@dataclass(frozen=True, eq=False)
class Series:
    """Columns read as a time series.

    Attributes:
        names: The columns as the file spells them.
        values: Shape (rows, columns), NaN where missing.
        labels: The file's time column as written, by name; empty if it has none.
        times: That column as dates or numbers if it runs forward, otherwise the row numbers.
        table: The whole table, in the order of ``values``.
    """

    names: tuple[str, ...]
    values: np.ndarray
    labels: dict[str, np.ndarray]
    times: np.ndarray
    table: Table


def read_series(path: PathLike, columns: Sequence[str] = (), **options: Any) -> Series:
    """Read columns of numbers from any file that ``read_table`` takes, with its options.

    Rows are put in the order of the file's column of dates, if it has one, with a warning when
    that moves them. Without ``columns``, the file must have just one besides its times.
    """
    table = read_table(path, columns, keep_gaps=True, **options)
    names = tuple(map(table.require, columns))
    clocks = (table.find(name) for name in _TIME_NAMES)
    label = next((name for name in clocks if name is not None and name not in names), None)
    if not names:
        names = tuple(name for name in table.names if name and name != label) or table.names
        if len(names) != 1:
            raise ValueError(f"name the columns to read; the file has {table.listing()}")
        return read_series(path, names, **options)
    values = np.column_stack([table.numbers(name) for name in names])
    if label is None:
        return Series(names, values, {}, np.arange(len(table)), table)
    times, order = _chronology(table, label)
    if np.any(np.diff(order) < 0):
        warnings.warn(f"the rows were put in the order of column {label!r}", stacklevel=2)
        table = table.take(order)
    return Series(names, values[order], {label: table.cells(label)}, times, table)


def _chronology(table: Table, label: str) -> tuple[np.ndarray, np.ndarray]:
    """The times in order and the rows that hold them; the file's order if the column is unclear."""
    rows = np.arange(len(table))
    readings = _readings(table, label)
    # Of two readings of dates such as 01/02/2024, the right one takes the more even steps.
    readings.sort(key=lambda times: np.abs(np.diff(times.astype(float), 2)).sum())
    for times in readings:
        if np.all(times[1:] >= times[:-1]):
            return times, rows
        if np.all(times[1:] <= times[:-1]):
            return times[::-1], rows[::-1]
    if len(readings) == 1 and readings[0].dtype.kind == "M":
        order = np.argsort(readings[0], kind="stable")
        if len(np.unique(readings[0])) == len(rows):
            return readings[0][order], order
        warnings.warn(
            f"column {label!r} repeats and goes back in time; the rows are read as one series in "
            "the order of the file",
            stacklevel=3,
        )
    return rows, rows


def _readings(table: Table, label: str) -> list[np.ndarray]:
    """Each way to read the column that gives most rows a value."""

    def attempt(read: Any, argument: Any) -> list[np.ndarray]:
        try:
            times = read(label, argument)
        except ValueError:
            return []
        known = times == times
        if 2 * known.sum() <= len(known):
            return []
        # A row without one stays beside the one above it.
        above = np.maximum.accumulate(np.where(known, np.arange(len(times)), known.argmax()))
        return [times[above]]

    return (
        attempt(table.numbers, False)
        or attempt(table.times, None)
        or attempt(table.times, "dmy") + attempt(table.times, "mdy")
    )
