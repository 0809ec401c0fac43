"""Which columns of a table hold its times, by their contents and their names."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from scorefilt_jax._host.dates import TIME_OF_DAY, Dates, matches, on_the_wall
from scorefilt_jax.io.cells import DATE, NUMBER, kinds, rows_of
from scorefilt_jax.io.numbers import is_missing
from scorefilt_jax.io.table import SAMPLE_ROWS, Table, name_key
from scorefilt_jax.io.times import from_numbers

if TYPE_CHECKING:
    import pandas as pd

# Patterns for ``name_key``. A name in the first always holds times; one in the second may hold
# durations or codes instead.
_DATE = r"timestamp|datetime|date|datum|fecha|timeperiod|ds|.+date"
_TIME = r"time|t|period|periode|période|zeit|temps"
_PARTS = {
    "year": r"year|yr|yyyy|jahr|ann[eé]e|año|ano|anno|jaar",
    "m": r"month|mon|mo|mm|monat|mois|mes|mês|mese|maand",
    "q": r"quarter|qtr|q|quartal|trimestre|kwartaal",
    "w": r"week|wk|kw|woche|semaine|semana|isoweek",
    "": r"period|periode|période",
    "day": r"day|dd|dy|tag|jour|d[ií]a|giorno|dag",
    "hour": r"hour|hr|hh|stunde|heure|hora",
    "minute": r"minute|min",
    "second": r"second|sec",
}
_CLOCK_NAME = r"time|clock|zeit|heure|hora|hour"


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


def is_time_name(name: str) -> bool:
    """Whether a name suggests times."""
    parts = "|".join(list(_PARTS.values())[:-2])
    return _is(f"{_DATE}|{_TIME}|yr", name) or (_is(parts, name) and len(name_key(name)) > 2)


def find_time_column(
    table: Table, data: Collection[str] = (), chosen: str | None = None, unit: str | None = None
) -> TimeColumn | None:
    """The times of a table, whose ``data`` columns hold something else.

    Dates come before years and their parts, and those before plain numbers. ``chosen`` names the
    column, and ``unit`` says what its numbers count, as in ``Table.times``.
    """
    rows = rows_of(table, slice(SAMPLE_ROWS))
    grid = kinds(rows)
    free = [j for j, name in enumerate(table.names) if name not in data and len(table.names) > 1]
    if chosen:
        free = [table.names.index(table.require(chosen))]
    needed = max((grid == NUMBER).any(axis=1).sum(), 1) / 2
    days, numbers = ((grid == kind).sum(axis=0) for kind in (DATE, NUMBER))
    dated = [j for j in free if days[j] >= (1 if chosen else needed) and 9 * days[j] > numbers[j]]
    numeric = [j for j in free if numbers[j] >= needed and j not in dated]
    variety = {j: len({rows[i][j] for i in np.flatnonzero(grid[:, j] == DATE)}) for j in dated}
    dated.sort(key=lambda j: (_rank(table.names[j]) > 1, -variety[j]))
    numeric.sort(key=lambda j: _rank(table.names[j]))
    # A date that never changes is that of the export, if anything else can be the time.
    steady = [j for j in dated if variety[j] == 1 and _never_changes(table, j)]
    candidates = itertools.chain(
        (_from_dates(table, j, data) for j in dated if j not in steady),
        (found for j in steady if (found := _from_dates(table, j, data)).places[1:]),
        (_from_parts(table, j, data, bool(chosen)) for j in numeric if unit is None),
        (_from_numbers(table, j, bool(chosen), unit) for j in numeric),
        (_from_dates(table, j, data) for j in steady if chosen or is_time_name(table.names[j])),
        (_from_counter(table) for j in numeric if j == 0),
    )
    found = next(filter(None, candidates), None)
    if found is None or not isinstance(dates := found.values, Dates):
        return found
    # Only the name can tell the first weeks or quarters of one year from its months.
    for word, form in (("week|woche|semaine", "W"), ("quart|qtr|trimestre", "Q")):
        if re.search(word, name_key(table.names[found.places[0]])) and _suits(dates, form):
            dates = replace(dates, forms=np.where(dates.forms == "#", form, dates.forms))
    return replace(found, values=dates)


def _suits(dates: Dates, form: str) -> bool:
    parts = dates.fields[dates.forms == "#", 1]
    return bool(len(parts) and (form == "W" or parts.max() <= 4))


def _never_changes(table: Table, place: int) -> bool:
    ends = rows_of(table.select([place]), np.linspace(0, len(table) - 1, SAMPLE_ROWS).astype(int))
    return len(table) > 1 and np.sum(kinds(list(set(ends))) == DATE) < 2


def _from_counter(table: Table) -> TimeColumn | None:
    counts = _numbers(table, 0)
    steps = np.diff(counts[~np.isnan(counts)])
    even = len(steps) > 1 and steps[0] and np.allclose(steps, steps[0], atol=0)
    return TimeColumn((0,), counts, counts_rows=True) if even else None


def _is(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, name_key(name)) is not None


def _rank(name: str) -> int:
    return 0 if _is(_DATE, name) else 1 if is_time_name(name) else 2


def _named(table: Table, pattern: str) -> int | None:
    return next((j for j, name in enumerate(table.names) if _is(pattern, name)), None)


def _numbers(table: Table, place: int) -> np.ndarray:
    # A decimal comma needs no evidence: times have no marks between their thousands.
    commas = table.strings(place)[:SAMPLE_ROWS].str.contains(",").any()
    column = replace(table.select([place]), decimal=table.decimal or ".,"[bool(commas)])
    return column.numbers(column.names[0], strict=False)


def _whole(table: Table, place: int) -> pd.Series:
    return table.strings(place).str.replace(r"[.,]0$", "", regex=True)


def _from_dates(table: Table, place: int, data: Collection[str]) -> TimeColumn:
    import pandas as pd

    if table.columns[place].dtype.kind == "M":
        cells = pd.Series((table.originals or table.columns)[place])
    else:
        cells = table.strings(place)
    return _with_clock(table, (place,), Dates.of(on_the_wall(cells)), data)


def _with_clock(
    table: Table, places: tuple[int, ...], dates: Dates, data: Collection[str]
) -> TimeColumn:
    """Days that repeat take their time of day from another column, if there is one."""
    days = dates.units == "D"
    head = dates.take(np.flatnonzero(days)[:SAMPLE_ROWS])
    if len(table.names) - len(places) < 2 or np.any(head.clock % np.timedelta64(1, "D")):
        return TimeColumn(places, dates)
    for j, name in enumerate(table.names):
        likely = re.search(_CLOCK_NAME, name_key(name)) or _is(_PARTS["hour"], name)
        if j in places or name in data or not (likely or j == places[-1] + 1):
            continue
        clock, more = table.strings(j), [j]
        if _is(_PARTS["hour"], name) and matches(clock[days][:SAMPLE_ROWS], r"\d\d?").all():
            for finer in (_named(table, _PARTS[word]) for word in ("minute", "second")):
                sample = None if finer is None else table.strings(finer)[days][:SAMPLE_ROWS]
                if finer is None or not matches(sample, r"[0-5]?\d").all():
                    break
                clock, more = clock + ":" + table.strings(finer).str.zfill(2), [*more, finer]
            clock += ":00" * (len(more) == 1)
        found = matches(clock[days][:SAMPLE_ROWS], TIME_OF_DAY)
        if 2 * found.sum() > len(found) and (places[1:] or dates.cells[days].duplicated().any()):
            hours = Dates.of("1970-01-01 " + clock.mask(is_missing(clock), "?")).times("ymd")
            since, cells = hours - np.datetime64(0, "us"), dates.cells.astype("str") + " " + clock
            return TimeColumn(
                (*places, *more), replace(dates, cells=cells, clock=dates.clock + since)
            )
    return TimeColumn(places, dates)


def _from_parts(table: Table, place: int, data: Collection[str], chosen: bool) -> TimeColumn | None:
    """Numbers that spell dates, as 2024, 202401 and 2024.01 do, with any columns of their parts."""
    head = table.take(slice(SAMPLE_ROWS))
    is_year = _is(_PARTS["year"], table.names[place])
    if not (is_year or _calendar(_whole(head, place))):
        return None
    cells, parts = _whole(table, place), {word: _named(table, p) for word, p in _PARTS.items()}
    word = next((word for word in ("m", "q", "w", "") if parts[word] is not None), None)
    if word is None and place + 1 < len(table.names):
        beside = Dates.of("2000 " + head.strings(place + 1)[matches(_whole(head, place), r"\d{4}")])
        if 2 * np.isin(beside.forms, ["M", "Q", "W"]).sum() > len(beside.forms):
            word, parts[""] = "", place + 1
    if word is None or not matches(cells[:SAMPLE_ROWS], r"\d{4}|\d\d").any():
        dates = _calendar(cells)
        likely = dates and (chosen or is_time_name(table.names[place]) or _is_regular(dates, place))
        return _with_clock(table, (place,), dates, data) if dates and likely else None
    places = [place, parts[word]] + [parts["day"]] * (word == "m" and parts["day"] is not None)
    year, part, *day = (_whole(table, j) for j in places if j is not None)
    year = year.mask((year == "") & (part != "")).ffill().fillna("")  # as printed tables leave it
    if day and matches(day[0][:SAMPLE_ROWS], r"\d\d?").any():
        cells = year + "-" + part + "-" + day[0]
    else:
        places = places[:2]
        cells = year + " " + part.mask(matches(part, r"\d\d?"), word + part)
    dates = Dates.of(cells)
    if day:
        dates = replace(dates, forms=np.where(dates.forms == "?", "D", dates.forms))
    if not np.isin(dates.units, list("DWMQH")).any():
        return None
    return _with_clock(table, tuple(j for j in places if j is not None), dates, data)


def _calendar(cells: pd.Series) -> Dates | None:
    """The cells as dates, if all the numbers among them are such."""
    numbers = matches(cells, r"[-+]?[\d.,]+")
    if matches(cells, r"\d{4}[.,]0\d").any():  # October has lost its nought to a spreadsheet.
        cells = cells.str.replace(r"^(\d{4}[.,]1)$", r"\10", regex=True)
    known = r"(?:1[5-9]|2[01])\d\d(?:[.,]\d\d?|\d\d|\d{4})?|\d\d?[.,]\d{4}|(?:19|20)(?:\d\d){4,6}"
    if not (numbers.any() and matches(cells[numbers], known).all()):
        return None
    dates = Dates.of(cells.str.replace(r"^(\d{8})(\d+)$", r"\1T\2", regex=True))
    # Years with decimals, such as 2024.25, are plain numbers.
    decimal = matches(cells, r"\d{4}[.,]\d+")
    if decimal.any() and (not decimal[numbers].all() or "W" in dates.units):
        return None
    return None if np.isnat(dates.times("ymd")[numbers]).any() else dates


def _is_regular(dates: Dates, place: int) -> bool:
    """Whether numbers that could be dates run as dates do. A first column needs less to show it."""
    times = dates.times("ymd")[TimeColumn((), dates).timed()]
    times = times[~np.isnat(times)].astype(float)
    steps = np.diff(times)
    in_order = len(steps) and (np.all(steps > 0) or np.all(steps < 0))
    return bool(place == 0 and in_order) or _keeps_step(times)


def _keeps_step(values: np.ndarray) -> bool:
    """Whether values mostly lie one step apart, in any order, or run so in several series."""
    distinct, counts = np.unique(values, return_counts=True)
    steps, moves = np.diff(distinct), np.abs(np.diff(values))
    if len(steps) < 2:
        return len(steps) == 1 and counts.min() == counts.max() > 1
    step = 1.11 * steps.min()
    in_runs = np.mean(moves <= step) > 0.6 or counts.min() == counts.max()
    dense = np.mean(steps <= step) > 0.6 or (len(steps) > 6 and steps.mean() <= 2 * step)
    return bool(dense and in_runs)


def _from_numbers(table: Table, place: int, chosen: bool, unit: str | None) -> TimeColumn | None:
    import pandas as pd

    name = table.names[place]
    first = _numbers(table.take(slice(SAMPLE_ROWS)), place)
    first = first[~np.isnan(first)]
    # Years with decimals, and seconds or milliseconds since 1970, need no name.
    spans = [(1500, 2200, 0.01, 1), (5e8, 4e9, 60, 4e7), (5e11, 4e12, 1e3, 4e10)]
    step = np.diff(np.unique(first)).min(initial=np.inf)
    clocklike = any(a < first.min() < b and c <= step < d for a, b, c, d in spans if len(first))
    if not (chosen or is_time_name(name) or (clocklike and _keeps_step(first))):
        return None
    values = _numbers(table, place)
    known = values[~np.isnan(values)]
    if not len(known):
        return None
    if unit is None and _is(r"date|datum|fecha|.+date|datetime", name):
        unit = "excel" if known.min() > 0 and 25569 < known.max() < 73050 else None
    if unit is not None:
        return TimeColumn((place,), Dates.of(pd.Series(from_numbers(values, unit))))
    steps = np.diff(known)
    in_order = (np.all(steps >= 0) or np.all(steps <= 0)) and steps.any()
    # Months, days and hours that go round are not times by themselves.
    cycles = (4, 6, 7, 12, 23, 24, 31, 52, 53, 365, 366)
    goes_round = known.max() in cycles and not _is(f"{_TIME}|{_PARTS['year']}", name)
    shuffled = not goes_round and _keeps_step(known)
    certain = chosen or _is("timestamp|datetime|date", name)
    return TimeColumn((place,), values) if certain or in_order or shuffled else None
