"""Which columns of a table hold its times, by their contents and their names."""

import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from scorefilt_jax._host.dates import Dates, on_the_wall
from scorefilt_jax.io.cells import DATE, NUMBER, kinds, rows_of, spread
from scorefilt_jax.io.table import SAMPLE_ROWS, Table
from scorefilt_jax.io.time_names import RUNNING, is_named, is_time_name
from scorefilt_jax.io.time_parts import (
    Found,
    calendar_numbers,
    packed_days,
    with_parts,
    with_time_of_day,
)
from scorefilt_jax.io.times import from_numbers

# Numbers that are times under any name, by the range of their values and of their step: years with
# decimals, and seconds and milliseconds since 1970.
_CLOCKS = (((1500, 2200), (0.01, 1)), ((5e8, 4e9), (60, 4e7)), ((5e11, 4e12), (1e3, 4e10)))
# A spreadsheet's serial days of 1970 and 2100.
_SERIAL_DAYS = (25569, 73050)
# The last quarter, weekday, month, hour, day or week before the count starts again.
_CYCLES = (4, 6, 7, 12, 23, 24, 31, 52, 53, 365, 366)


@dataclass(frozen=True, eq=False)
class TimeColumn:
    """The times of a table's rows.

    Attributes:
        places: The columns that hold them, counted from 0.
        values: Dates, or numbers with NaN where a row has none.
        counts_rows: Whether they only number the rows, and so say nothing of their order.
    """

    places: tuple[int, ...]
    values: Dates | np.ndarray
    counts_rows: bool = False

    def timed(self) -> np.ndarray:
        """The rows that have a time, of the same unit as the first: years may follow months."""
        if not isinstance(self.values, Dates):
            return ~np.isnan(self.values)
        units = self.values.units
        named = units[units != ""]
        twice = named[:-1][named[:-1] == named[1:]]
        return units == [*twice[:1], *named[:1], "D"][0]


def find_time_column(
    table: Table, data: Collection[str] = (), chosen: str | None = None, unit: str | None = None
) -> TimeColumn | None:
    """The times of a table, whose ``data`` columns hold something else.

    Dates come before years and their parts, and those before plain numbers. ``chosen`` names the
    column, and ``unit`` says what its numbers count, as in ``Table.times``.
    """
    names, rows = table.names, rows_of(table, slice(SAMPLE_ROWS))
    grid = kinds(rows)
    free = [j for j, name in enumerate(names) if name not in data and len(names) > 1]
    needed = max((grid == NUMBER).any(axis=1).sum(), 1) / 2
    if chosen:
        free, needed = [names.index(table.require(chosen))], 1
    days, numbers = ((grid == kind).sum(axis=0) for kind in (DATE, NUMBER))
    dated = [j for j in free if days[j] >= needed and 9 * days[j] > numbers[j]]
    numeric = [j for j in free if numbers[j] >= needed and j not in dated]
    variety = {j: len({rows[i][j] for i in np.flatnonzero(grid[:, j] == DATE)}) for j in dated}
    dated.sort(key=lambda j: (not is_time_name(names[j]), -variety[j]))
    numeric.sort(
        key=lambda j: (not is_named(names[j], "date", "stamp"), not is_time_name(names[j]))
    )
    # A date that never changes is that of the export, if anything else can be the time.
    steady = [j for j in dated if variety[j] == 1 and _never_changes(table, j)]
    is_year = [is_named(name, "year") for name in names]

    def dates(found: Found | None) -> TimeColumn | None:
        return found and TimeColumn(*with_time_of_day(table, _as_named(table, found), data))

    candidates = itertools.chain(
        (dates(_written(table, j)) for j in dated if j not in steady),
        (day for j in steady if (day := dates(_written(table, j))) and len(day.places) > 1),
        # Printed tables and merged cells give a year once for all its months.
        (dates(with_parts(table, j)) for j in free if 0 < numbers[j] < needed and is_year[j]),
        (dates(_spelt_as_numbers(table, j, bool(chosen))) for j in numeric if unit is None),
        (_plain_numbers(table, j, bool(chosen), unit) for j in numeric),
        (dates(_written(table, j)) for j in steady if chosen or is_time_name(names[j])),
        (_row_numbers(table) for j in numeric if j == 0),
    )
    return next(filter(None, candidates), None)


def _never_changes(table: Table, place: int) -> bool:
    cells = set(rows_of(table.select([place]), spread(table)))
    return len(table) > 1 and np.sum(kinds(list(cells)) == DATE) < 2


def _as_named(table: Table, found: Found) -> Found:
    """Only the name can tell the first weeks or quarters of one year from its months."""
    places, dates = found
    if re.search("week|woche|semaine", name := table.names[places[0]], re.I):
        return places, dates.with_form("#", "W")
    if re.search("quart|qtr|trimestre", name, re.I) and dates.fields[:, 1].max() <= 4:
        return places, dates.with_form("#", "Q")
    return found


def _written(table: Table, place: int) -> Found:
    import pandas as pd

    typed = table.columns[place].dtype.kind == "M"
    cells = pd.Series((table.originals or table.columns)[place]) if typed else table.strings(place)
    return (place,), Dates.of(on_the_wall(cells))


def _spelt_as_numbers(table: Table, place: int, chosen: bool) -> Found | None:
    name = table.names[place]
    if is_named(name, "date") and (dates := packed_days(table, place)):
        return (place,), dates
    if not (is_named(name, "year") or calendar_numbers(table.take(slice(SAMPLE_ROWS)), place)):
        return None
    if found := with_parts(table, place):
        return found
    if (dates := calendar_numbers(table, place)) is None:
        return None
    times = dates.times("ymd")[TimeColumn((place,), dates).timed()]
    times = times[~np.isnat(times)].astype(float)
    leads = place == 0 and _in_order(times) and np.diff(times).all()
    return (
        ((place,), dates) if chosen or is_time_name(name) or leads or _keeps_step(times) else None
    )


def _plain_numbers(table: Table, place: int, chosen: bool, unit: str | None) -> TimeColumn | None:
    import pandas as pd

    name = table.names[place]
    if not (chosen or is_time_name(name) or _is_clock(table.take(slice(SAMPLE_ROWS)), place)):
        return None
    values = _numbers(table, place)
    if not len(known := values[~np.isnan(values)]):
        return None
    if unit is None and is_named(name, "date") and _SERIAL_DAYS[0] < known.max() < _SERIAL_DAYS[1]:
        unit = "excel"
    if unit is not None:
        return TimeColumn((place,), Dates.of(pd.Series(from_numbers(values, unit))))
    # Under other names they may be durations, or months that go round.
    certain = chosen or is_named(name, "stamp") or name.lower() in ("date", "datetime")
    goes_round = known.max() in _CYCLES and not is_named(name, *RUNNING)
    is_time = certain or _in_order(known) or (_keeps_step(known) and not goes_round)
    return TimeColumn((place,), values) if is_time else None


def _row_numbers(table: Table) -> TimeColumn | None:
    counts = _numbers(table, 0)
    steps = np.diff(counts[~np.isnan(counts)])
    even = len(steps) > 1 and steps[0] and np.allclose(steps, steps[0], atol=0)
    return TimeColumn((0,), counts, counts_rows=True) if even else None


def _numbers(table: Table, place: int) -> np.ndarray:
    # A decimal comma needs no evidence: times have no marks between their thousands.
    column = table.select([place])
    commas = column.take(slice(SAMPLE_ROWS)).strings(0).str.contains(",").any()
    column = replace(column, decimal=table.decimal or ("," if commas else "."))
    return column.numbers(column.names[0], strict=False)


def _is_clock(head: Table, place: int) -> bool:
    values = _numbers(head, place)
    if not _keeps_step(values := values[~np.isnan(values)]):
        return False
    step = np.diff(np.unique(values)).min()
    return any(a < values.min() < b and c <= step < d for (a, b), (c, d) in _CLOCKS)


def _in_order(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(steps.any() and (np.all(steps >= 0) or np.all(steps <= 0)))


def _keeps_step(values: np.ndarray) -> bool:
    """Whether values mostly lie one step apart, in any order, or run so in several series."""
    distinct, counts = np.unique(values, return_counts=True)
    steps, moves = np.diff(distinct), np.abs(np.diff(values))
    if len(steps) < 2:
        return len(steps) == 1 and counts.min() == counts.max() > 1
    step = 1.11 * steps.min()  # A month may have 28 days or 31.
    in_runs = np.mean(moves <= step) > 0.6 or counts.min() == counts.max()
    dense = np.mean(steps <= step) > 0.6 or (len(steps) > 6 and steps.mean() <= 2 * step)
    return bool(dense and in_runs)
