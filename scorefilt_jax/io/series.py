"""Time series from table files: columns of numbers, and their times."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from scorefilt_jax._host.dates import Dates, look_like_dates, series_times
from scorefilt_jax.io.cells import NUMBER, WORD, kinds, rows_of, spread
from scorefilt_jax.io.extent import data_rows
from scorefilt_jax.io.reading import read_whole
from scorefilt_jax.io.table import NOT_A_DATE, SAMPLE_ROWS, Table
from scorefilt_jax.io.time_column import TimeColumn, find_time_column
from scorefilt_jax.io.time_names import is_time_name
from scorefilt_jax.io.wide import time_places, turned
from scorefilt_jax.io.writing import PathLike


@dataclass(frozen=True, eq=False)
class Series:
    """Columns read as a time series.

    Attributes:
        names: The columns as the file spells them.
        values: Shape (rows, columns), NaN where missing.
        labels: The file's time columns as written, by name; empty if it has none.
        times: Dates, or floats for years and other numbers; without times, the row numbers.
        table: The whole table, in the order of ``values``.
        period: ``"Y"``, ``"Q"``, ``"M"`` or ``"W"`` if the times are spelt as years, quarters,
            months or weeks. Each of the last three stands in ``times`` as its first day.
    """

    names: tuple[str, ...]
    values: np.ndarray
    labels: dict[str, np.ndarray]
    times: np.ndarray
    table: Table
    period: str = ""


def read_rows(
    path: PathLike,
    columns: Sequence[str] = (),
    *,
    id: str | None = None,
    time: str | None = None,
    date_order: str | None = None,
    time_unit: str | None = None,
    encoding: str | None = None,
    decimal: str | None = None,
    sheet: str | None = None,
) -> Series:
    """Columns of numbers and their times, in the order of the file.

    Args:
        path: Any file that ``read_table`` takes; so too ``encoding``, ``decimal`` and ``sheet``.
        columns: By default the one column of numbers that is neither the times nor ``id``.
        id: A column that tells series apart.
        time: The column of times, or ``""`` for none; by default it is found.
        date_order: As in ``Table.times``; so too ``time_unit``.
    """
    expected = [*columns, *filter(None, (id, time))]
    table = read_whole(path, expected, encoding=encoding, decimal=decimal, sheet=sheet)
    if not any(map(table.find, expected)) and (places := time_places(table.names)):
        table = replace(turned(table, columns, places), decimal=decimal)
    names = tuple(map(table.require, columns))
    taken = (*names, *([table.require(id)] if id else []))
    clock = None if time == "" else find_time_column(table, taken, time, time_unit)
    if time is None and clock is None:
        clock = _times_among_inputs(table, taken) or (_times_by_id(table, taken) if id else None)
    if time and clock is None:
        table.raise_faults([table.require(time)])
        raise ValueError(f"column {table.require(time)!r} holds neither dates nor numbers")
    used = clock.places if clock else ()
    # A time that is lost would end the table, so its faults count in every row.
    timing = [table.names[j] for j in used] or table.names
    replace(table, faults=tuple(fault for fault in table.faults if fault[1])).raise_faults(timing)
    gaps = len(table.names) == 1 or set(table.names) <= set(names)
    rows = data_rows(table, clock, keep_gaps=gaps)
    whole, table = table, table if len(rows) == len(table) else table.take(rows)
    names = names or _only_numbers(table, used, taken)
    table.raise_faults(names)
    # pandas heads a Series that has no name with 0, and writes any missing value as "".
    if not columns and whole.names == ("0",) and whole.strings(0).str.isdigit().all():
        raise ValueError(
            f"the first line of {path}, 0, may be a header or a count; if it is the header that "
            'pandas writes, give --column 0 (columns=["0"] in Python), and otherwise add a header'
        )
    times, period = np.arange(len(table)), ""
    if clock is None:
        used = () if time == "" else _unread_times(table, taken + names)
    elif clock.counts_rows:
        used = ()
    else:
        times, period = _times(table, clock, rows, date_order)
    if not used and all(table.take(slice(1)).text(name)[0] == "-" for name in names):
        message = f"{table.place(0)} is read as missing; if its '-' stands for no unit, delete it"
        warnings.warn(message, stacklevel=2)
    values = np.column_stack([table.numbers(name) for name in names])
    labels = {table.names[j] or "time": table.select([j]).cells(table.names[j]) for j in used}
    return Series(names, values, labels, times, table, period)


def _times_among_inputs(table: Table, taken: Sequence[str]) -> TimeColumn | None:
    """A year that is read as a regressor still orders the rows, unless it repeats."""
    inputs = [name for name in taken[1:] if is_time_name(name)]
    clock = find_time_column(table, set(taken) - set(inputs)) if inputs else None
    dated = clock is not None and isinstance(clock.values, Dates) and clock.values.cells.is_unique
    return clock if dated else None


def _times_by_id(table: Table, taken: Sequence[str]) -> TimeColumn | None:
    """Numbers under a name for times that run forward within each id, the last of ``taken``."""
    import pandas as pd

    for name in (name for name in table.names if is_time_name(name) and name not in taken):
        groups = pd.Series(table.numbers(name, strict=False)).groupby(
            table.text(taken[-1]).tolist()
        )
        if not (groups.diff() < 0).any():
            return find_time_column(table, taken, name)
    return None


def _only_numbers(table: Table, times: Sequence[int], taken: Sequence[str]) -> tuple[str]:
    """The one column that can be the data."""
    places = [j for j, name in enumerate(table.names) if j not in times and name not in taken]
    rows = rows_of(table, sample := spread(table))
    grid = kinds(rows)
    for suits in (
        lambda j: (grid[:, j] == NUMBER).sum() > (grid[:, j] == WORD).sum(),
        lambda j: table.names[j] not in ("", "Unnamed: 0") and not is_time_name(table.names[j]),
        lambda j: [row[j] for row in rows] not in (list(map(str, sample + k)) for k in (0, 1)),
        # Statistical offices repeat a number of decimals or a multiplier in every row.
        lambda j: table.strings(j).nunique() > 1,
    ):
        if len(places) > 1:
            places = list(filter(suits, places)) or places
    if len(places) != 1:
        raise ValueError(f"name the columns to read; the file has {table.listing()}")
    return (table.names[places[0]],)


def _times(
    table: Table, clock: TimeColumn, rows: np.ndarray, date_order: str | None
) -> tuple[np.ndarray, str]:
    column, lacking = table.select(clock.places[:1]), ~clock.timed()[rows]
    if not isinstance(clock.values, Dates):
        column.refuse(lacking, column.names[0], "is not a time, as the other cells are")
        return clock.values[rows], ""
    dates = clock.values if len(rows) == len(clock.values.forms) else clock.values.take(rows)
    if lacking.any():
        row = int(lacking.argmax())
        fault = "names another span of time than the rows above" if dates.units[row] else NOT_A_DATE
        cell = dates.cells.astype("str").fillna("").iloc[row][:40]
        raise ValueError(f"{table.place(row)}, column {column.names[0]!r}: {cell!r} {fault}")
    times, period = series_times(dates, date_order, table.place)
    return (dates.fields[:, 0].astype(float) if period == "Y" else times), period


def _unread_times(table: Table, data: Sequence[str]) -> tuple[int, ...]:
    """A column that is named like times or looks like them, and can at least label the rows."""
    head = table.take(slice(SAMPLE_ROWS))
    for j, name in enumerate(table.names):
        cells = head.strings(j)
        if name not in data and (
            is_time_name(name) or (look_like_dates(cells) and cells.nunique() > 1)
        ):
            if cells.str.contains(r"\d").any() and NUMBER not in kinds([cells.tolist()]):
                warnings.warn(
                    f"column {name or j + 1!r} holds no dates that can be read, such as "
                    "2024-01-31, so the rows are taken in the order of the file",
                    stacklevel=3,
                )
            return (j,)
    return ()
