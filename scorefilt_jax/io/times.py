"""Dates and times as people write them, read as UTC and never by a guess."""

import re
import warnings
from collections.abc import Callable

import numpy as np

from scorefilt_jax.io.numbers import MISSING

DATE_ORDERS = ("dmy", "mdy", "ymd")
SECONDS_IN = {"ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0, "excel": 86400.0}

_PLAIN_ISO = re.compile(r"\d{4}-\d\d(?:-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?)?|")
_NUMERIC_DATE = re.compile(r"(?<![\d:])(\d{4}|\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d?)(?![\d:])")
_NAMED_MONTH = re.compile(
    r"\d[-/. ]*[a-z]{3,9}[-/., ]*\d{2,4}(?![\d:])|[a-z]{3,9}\.? \d\d?,? \d{4}|^\d{8}T\d{4}", re.I
)
# dateutil reads "UTC+2" as two hours behind UTC, which is not what anyone means by it.
_ZONE_BEFORE_OFFSET = re.compile(r"\s*(?:UTC|GMT)(?=[+-]\d)", re.I)


def from_numbers(numbers: np.ndarray, unit: str) -> np.ndarray:
    """Times from counts of ``unit`` since 1970, or from spreadsheet serial days."""
    if unit not in SECONDS_IN:
        raise ValueError(f"time_unit must be one of {', '.join(SECONDS_IN)}, but it is {unit!r}")
    seconds = (numbers - (25569 if unit == "excel" else 0)) * SECONDS_IN[unit]
    if np.any(np.abs(seconds) > 1e11):
        raise ValueError(f"with the time unit {unit!r}, some times lie thousands of years away")
    # A serial day holds about a microsecond, so equal times would otherwise come out unequal.
    return np.round(seconds * 1e6, -3 if unit == "excel" else 0).astype("datetime64[us]")


def parse_times(cells: list[str], order: str | None, place: Callable[[int], str]) -> np.ndarray:
    """Times in UTC, NaT where a cell is missing or is no date. ``place`` names a cell's row."""
    if order not in (None, *DATE_ORDERS):
        raise ValueError(f"date_order must be one of {', '.join(DATE_ORDERS)}, but it is {order!r}")
    cells = ["" if cell.lower() in MISSING else cell for cell in cells]
    if all(map(_PLAIN_ISO.fullmatch, cells)):
        try:
            return np.array(cells, dtype="datetime64[us]")
        except ValueError:
            pass  # A day that does not exist: the general reader finds which.
    dates = [_NUMERIC_DATE.search(cell) for cell in cells]
    order = order or _date_order(dates, place)
    return _parse_year_first([_year_first(*pair, order) for pair in zip(cells, dates, strict=True)])


def _date_order(dates: list[re.Match[str] | None], place: Callable[[int], str]) -> str:
    rows = [row for row, date in enumerate(dates) if date and len(date[1]) < 4]
    found = [date for date in dates if date and len(date[1]) < 4]
    if not found:
        return "ymd"
    first, second, third = np.array([[int(date[i]) for i in (1, 3, 4)] for date in found]).T

    def example(among: np.ndarray) -> str:
        return f"{found[among.argmax()][0]!r} ({place(rows[among.argmax()])})"

    fix = "name the order with --date-order dmy, mdy or ymd (date_order= in Python)"
    day_first, month_first = (first > 12) & (second <= 12), (second > 12) & (first <= 12)
    if day_first.any() and month_first.any():
        raise ValueError(
            f"the date {example(day_first)} has the day first, but {example(month_first)} has the "
            "month first; write all dates one way, best as 2024-01-31"
        )
    # With two-digit years, 24/01/31 may also be year first: then its last field changes most.
    short = third.max() <= 31 and not month_first.any()
    if short and len(set(third)) > max(len(set(first)), len(set(second))):
        raise ValueError(f"the date {example(third > 0)} is ambiguous: is the year first? {fix}")
    if not day_first.any() and not month_first.any() and np.any(first != second):
        raise ValueError(
            f"the date {example(first != second)} is ambiguous: day or month may be first; {fix}"
        )
    return "mdy" if month_first.any() else "dmy"


def _year_first(cell: str, date: re.Match[str] | None, order: str) -> str:
    """The cell with a numeric date respelt as ISO 8601; empty if it holds no whole date."""
    if date is None:
        whole = _NAMED_MONTH.search(cell) or _PLAIN_ISO.fullmatch(cell)
        return _ZONE_BEFORE_OFFSET.sub("", cell) if whole else ""
    letters = "ymd" if len(date[1]) == 4 else order
    fields = dict(zip(letters, (int(date[i]) for i in (1, 3, 4)), strict=True))
    year, month, day = (fields[letter] for letter in "ymd")
    if year < 100:
        year += 1900 if year >= 69 else 2000
    if month > 12:
        return ""  # dateutil would swap it with the day
    clock = (cell[: date.start()] + cell[date.end() :]).strip(" ,T")
    return f"{year:04}-{month:02}-{day:02} {_ZONE_BEFORE_OFFSET.sub('', clock)}".strip()


def _parse_year_first(cells: list[str]) -> np.ndarray:
    import pandas as pd  # Half a second, which files with plain ISO dates need not pay.

    def parse(text: np.ndarray, layout: str) -> np.ndarray:
        parsed = pd.to_datetime(text, format=layout, utc=True, errors="coerce")
        return parsed.tz_localize(None).to_numpy(dtype="datetime64[us]", copy=True)

    text = np.array(cells, dtype=object)
    times = parse(text, "ISO8601")
    rest = np.isnat(times) & (text != "")
    with warnings.catch_warnings():
        # Older pandas only warns as it drops a zone name such as CET.
        warnings.simplefilter("error", FutureWarning)
        try:
            times[rest] = parse(text[rest], "mixed")
        except FutureWarning:
            raise ValueError("write time zones as offsets, such as +01:00, not names") from None
    return times
