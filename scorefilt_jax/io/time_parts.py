"""Dates that are spelt as numbers, or spread over several columns."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from scorefilt_jax._host.dates import DATE_ORDERS, TIME_OF_DAY, Dates, matches
from scorefilt_jax.io.numbers import is_missing
from scorefilt_jax.io.table import SAMPLE_ROWS, Table
from scorefilt_jax.io.time_names import is_named, place_of

if TYPE_CHECKING:
    import pandas as pd

# The columns that dates come from, and the dates.
Found = tuple[tuple[int, ...], Dates]

_LETTERS = {"month": "m", "quarter": "q", "week": "w", "period": ""}
_CALENDAR = r"(?:1[5-9]|2[01])\d\d(?:[.,]\d\d?|\d\d|\d{4})?|\d\d?[.,]\d{4}|(?:19|20)(?:\d\d){4,6}"


def calendar_numbers(table: Table, place: int) -> Dates | None:
    """A column as dates, if all its numbers are such as 2024, 202401, 2024.01 or 20240131."""
    cells = _whole(table, place)
    numbers = matches(cells, r"[-+]?[\d.,]+")
    if not (numbers.any() and matches(cells[numbers], _CALENDAR).all()):
        return None
    if matches(cells, r"\d{4}[.,]0\d").any():  # October has lost its nought to a spreadsheet.
        cells = cells.str.replace(r"^(\d{4}[.,]1)$", r"\10", regex=True)
    dates = Dates.of(cells.str.replace(r"^(\d{8})(\d+)$", r"\1T\2", regex=True))
    # Years with decimals, such as 2024.25, are plain numbers.
    decimal = matches(cells, r"\d{4}[.,]\d+")
    if decimal.any() and (not decimal[numbers].all() or "W" in dates.units):
        return None
    return None if np.isnat(dates.times("ymd")[numbers]).any() else dates


def packed_days(table: Table, place: int) -> Dates | None:
    """Days such as 31012024, 240131 or 2024031, which as plain numbers are out of order or step."""
    cells = _whole(table, place)
    head = cells[:SAMPLE_ROWS]
    digits = head[matches(head, r"\d+")]
    width = digits.str.len().max()
    if width not in (6, 7, 8):
        return None
    if known := calendar_numbers(table, place):
        # Weeks that never pass the 31st, year after year, are the days of months.
        year, number, _ = known.fields[known.units == "W"].T
        if len(set(year)) < 2 or number.max() > 31:
            return None
    numbers = matches(cells, r"\d+")
    if width == 7 and matches(digits, r"(?:19|20)\d\d[0-3]\d\d").all():
        dates = _days_of_years(cells)
    else:
        padded = cells.mask(numbers, cells.str.zfill(6 if width == 6 else 8))
        dates = Dates.of(padded.str.replace(r"^(\d\d)(\d\d)(\d+)$", r"\1/\2/\3", regex=True))
    valid = any(not np.isnat(dates.times(order)[numbers]).any() for order in DATE_ORDERS)
    return dates if valid else None


def _days_of_years(cells: pd.Series) -> Dates:
    import pandas as pd

    days = pd.to_datetime(cells, format="%Y%j", errors="coerce")
    return replace(Dates.of(days), cells=days.astype("str").fillna(cells))


def with_parts(table: Table, place: int) -> Found | None:
    """A column of years with that of a quarter, a week, a day, or a month and perhaps its day."""
    head = table.take(slice(SAMPLE_ROWS))
    years = matches(_whole(head, place), r"\d{4}|\d\d")
    parts = [(place_of(kind, table.names), letter) for kind, letter in _LETTERS.items()]
    if place + 1 < len(table.names):  # Words such as "Jan" and "Q1" need no name above them.
        beside = Dates.of("2000 " + head.strings(place + 1)[years])
        parts += [(place + 1, "")] * bool(2 * np.isin(beside.forms, [*"MQW"]).sum() > years.sum())
    part, letter = next((pair for pair in parts if pair[0] not in (None, place)), (None, ""))
    if (ordinal := place_of("day of year", table.names)) is not None:
        dates = _days_of_years(_whole(table, place) + _whole(table, ordinal).str.zfill(3))
        if 2 * np.sum(dates.units == "D") > len(table):
            return (place, ordinal), dates
    if part is None or not years.any():
        return None
    year, number = _whole(table, place), _whole(table, part)
    year = year.mask((year == "") & (number != "")).ffill().fillna("")  # as in printed tables
    day = place_of("day", table.names)
    if letter == "m" and day is not None and matches(_whole(head, day), r"\d\d?").any():
        dates = Dates.of(year + "-" + number + "-" + _whole(table, day))
        return (place, part, day), dates.with_form("?", "D")
    dates = Dates.of(year + " " + number.mask(matches(number, r"\d\d?"), letter + number))
    return ((place, part), dates) if np.isin(dates.units, [*"WMQH"]).any() else None


def with_time_of_day(table: Table, found: Found, data: Collection[str]) -> Found:
    """Days that repeat, or are in parts, take their time of day from columns that are not data."""
    places, dates = found
    days = np.flatnonzero(dates.units == "D")
    if not len(days) or np.any(dates.clock[days[:SAMPLE_ROWS]] % np.timedelta64(1, "D")):
        return found
    head = table.take(days[:SAMPLE_ROWS])
    for j, name in enumerate(table.names):
        likely = re.search("time|clock|zeit|heure|hora", name, re.I) or is_named(name, "hour")
        if j in places or name in data or not (likely or j == places[-1] + 1):
            continue
        more = _clock_places(head, j)
        if matches(_clock(head, more), TIME_OF_DAY).mean() <= 0.5:
            continue
        if len(places) > 1 or not dates.cells.iloc[days].is_unique:
            clock = _clock(table, more)
            hours = Dates.of("1970-01-01 " + clock.mask(is_missing(clock), "?")).times("ymd")
            since, cells = hours - np.datetime64(0, "us"), dates.cells.astype("str") + " " + clock
            return (*places, *more), replace(dates, cells=cells, clock=dates.clock + since)
    return found


def _clock_places(head: Table, first: int) -> list[int]:
    """A column of hours, and any of minutes and seconds."""
    places = [first]
    for j in (place_of(kind, head.names) for kind in ("minute", "second")):
        if j is None or not all(matches(head.strings(k), r"[0-5]?\d").all() for k in (first, j)):
            break
        places.append(j)
    return places


def _clock(table: Table, places: list[int]) -> pd.Series:
    hours, *finer = map(table.strings, places)
    name = table.names[places[0]]
    if is_named(name, "time", "hour") and (width := hours.str.len().max()) in (3, 4, 5, 6):
        packed = hours.str.zfill(width + width % 2)  # 930 or 93000
        if matches(packed, r"(?:[01]\d|2[0-4])(?:[0-5]\d){1,2}").all():
            return packed.str.replace(r"(\d\d)", r"\1:", regex=True).str.removesuffix(":")
    if not is_named(name, "hour"):
        return hours
    for part in finer:
        hours = hours + ":" + part.str.zfill(2)
    return hours.mask(matches(hours, r"\d\d?"), hours + ":00")


def _whole(table: Table, place: int) -> pd.Series:
    return table.strings(place).str.removesuffix(".0").str.removesuffix(",0")
