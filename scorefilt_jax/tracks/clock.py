"""Times whose date and time of day stand in separate columns."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from scorefilt_jax._host.dates import TIME_OF_DAY, Dates
from scorefilt_jax.io import Table
from scorefilt_jax.io.table import SAMPLE_ROWS, TEXT, name_key
from scorefilt_jax.io.time_column import find_time_column

_CLOCK = re.compile(TIME_OF_DAY)
# Spreadsheets and DataFrames hold a date as its midnight.
_MIDNIGHT = re.compile(r"[ T]00:00(:00(\.0+)?)?$")
_DATE = re.compile(r"\w[-/. ]\w+[-/., ]+\d|\d[a-z]{3}\d", re.I)
# A date or a time of day without its separators, as loggers write them.
_PACKED = re.compile(r"\d{6}|\d{8}")
_LOCAL = re.compile(r"local|lokal|lmt", re.I)


def time_by_contents(table: Table, known: str | None) -> tuple[Table, str | None]:
    """The column of times, where the ``known`` one is none or is a time of day with no date.

    Dates that have no name, or whose parts have several, get a column of their own.
    """
    packed = known and _mostly(_PACKED.fullmatch, table, known)
    if known and not (packed or _mostly(_CLOCK.fullmatch, table, known)):
        return table, known
    if known and (date := _date_of(table, known)) and _mostly(_DATE.search, table, date):
        return table, known
    found = find_time_column(table, list(filter(_LOCAL.search, table.names)))
    if found is None or not isinstance(found.values, Dates) or "D" not in found.values.units:
        return table, known
    if packed and (len(found.places) < 2 or known not in table.select(found.places).names):
        return table, known
    name = " + ".join(table.names[j] for j in found.places) or "time"
    if name in table.names:
        return table, name
    cells = found.values.cells.astype("str").fillna("").array
    originals = (*table.originals, cells) if table.originals else ()
    names, columns = (*table.names, name), (*table.columns, cells)
    return replace(table, names=names, columns=columns, originals=originals), name


def pair_date_and_clock(table: Table, roles: dict[str, str], clock_chosen: bool) -> dict[str, str]:
    """The roles, with a ``clock`` exactly where the ``time`` is a date that needs one."""
    time, clock = roles["time"], roles.get("clock")
    roles = {role: name for role, name in roles.items() if role != "clock"}
    if _mostly(_CLOCK.fullmatch, table, time):
        date = _date_of(table, time)
        return roles | {"time": date, "clock": time} if date else roles
    if any(map(_CLOCK.search, _dates(table, time))):
        return roles
    if not clock_chosen:
        # A local date goes with the local time, whatever else the table has.
        clock = _twin(table, time, "date", "time") or clock
        # Numbers, which count seconds or days, need no clock.
        if clock is None and _mostly(_DATE.search, table, time):
            _refuse_idle_clock(table, time)
    if clock is None or table.blank(clock).all():
        return roles
    if _mostly(_CLOCK.fullmatch, table, clock):
        return roles | {"clock": clock}
    if not _mostly(_CLOCK.search, table, clock):
        fault = 'is no time of day such as 17:05; to go by the date alone, use --clock ""'
        table.refuse(~table.blank(clock), clock, fault)
    return roles | {"time": clock}  # which holds the date as well


def with_clock(table: Table, roles: dict[str, str]) -> Table:
    """The table with the time of day joined to the date, where the two have separate columns."""
    if "clock" not in roles:
        return table
    date, clock = roles["time"], roles["clock"]
    joined = np.array(_dates(table, date), dtype=TEXT) + " " + table.text(clock)
    columns = list(table.columns)
    columns[table.names.index(date)] = np.where(table.blank(date) | table.blank(clock), "", joined)
    return replace(table, columns=tuple(columns))


def _dates(table: Table, name: str) -> list[str]:
    return [_MIDNIGHT.sub("", cell) for cell in table.text(name).tolist()]


def _mostly(test: Callable[[str], re.Match[str] | None], table: Table, name: str) -> bool:
    column = table.select([table.names.index(name)])
    sample = column.take(np.flatnonzero(~column.blank(name))[:SAMPLE_ROWS]).text(name).tolist()
    return 2 * sum(test(cell) is not None for cell in sample) > len(sample)


def _date_of(table: Table, clock: str) -> str | None:
    return _twin(table, clock, "time", "date") or _twin(table, clock, "time", "day")


def _twin(table: Table, name: str, word: str, other: str) -> str | None:
    """The column named like this one but for a word, as "Time (GMT)" is to "Date (GMT)"."""
    return table.find(name_key(name).replace(word, other)) if word in name_key(name) else None


def _refuse_idle_clock(table: Table, date: str) -> None:
    for name in table.names:
        if _mostly(_CLOCK.fullmatch, table, name):
            raise ValueError(
                f"column {date!r} has no time of day, but {name!r} may be one; if so use --clock "
                f'{name!r}, and otherwise --clock "" (columns={{"clock": ...}} in Python)'
            )
