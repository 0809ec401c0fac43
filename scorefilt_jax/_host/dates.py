"""Dates and times as people write them, read as UTC and never by a guess."""

from __future__ import annotations

import functools
import re
import unicodedata
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

DATE_ORDERS = ("dmy", "mdy", "ymd")
ASK_FOR_ORDER = "name the order with --date-order dmy, mdy or ymd (date_order= in Python)"

_ISO = (
    r"\d{4}-\d\d-\d\d"
    r"(?:[ T](?:[01]\d|2[0-3])(?::\d\d(?::\d\d(?:\.\d+)?)?)?(?:Z|[+-]\d\d:\d\d)?)?"
    r"|\d{8}T(?:\d\d){1,3}(?:Z|[+-]\d{4})?|\d{8} \d{6}"
)
_CLOCK = (
    r"(?P<h>\d\d?)[:h](?P<m>\d\d)(?::(?P<s>\d\d)(?:[.,](?P<f>\d+))?)?\s*(?:(?P<half>[ap])\.?m\.?)?"
)
# Hours ahead of UTC. North America's names are as in RFC 5322; IST has three meanings.
_OFFSETS = (
    "HST -10, AKST -9, AKDT -8, PST -8, PDT -7, MST -7, MDT -6, CST -6, CDT -5, EST -5, EDT -4, "
    "Z 0, UTC 0, GMT 0, BST 1, WET 0, WEST 1, CET 1, CEST 2, MEZ 1, MESZ 2, EET 2, EEST 3, SAST 2, "
    "MSK 3, HKT 8, JST 9, KST 9, AWST 8, ACST 9.5, ACDT 10.5, AEST 10, AEDT 11, NZST 12, NZDT 13"
)
_ZONES = {name: float(hours) for name, hours in map(str.split, _OFFSETS.split(","))}
_ZONE = rf"\s*(?:(?P<zone>{'|'.join(_ZONES)})\b)?\s*"
# Java and JavaScript spell out the zone after its offset.
_OFFSET = r"(?:(?P<sign>[+-])(?P<zh>\d\d?):?(?P<zm>\d\d)?(?: ?[(\[]\D+[)\]])?)?"
# A span, such as 17:00 - 18:00, stands for its start.
TIME_OF_DAY = rf"(?i:{_CLOCK}{_ZONE}{_OFFSET}(?:[-–] .*\d:\d\d)?)"
_PROVISIONAL = re.compile(r"(?<=\d)(?: ?[*†]+| [pre]| ?[(\[](?:[pre]|prel\w*|prov\w*)\.?[)\]])$")

# In English, German, French, Spanish, Italian, Portuguese and Dutch. Three letters are enough.
_MONTHS = (
    "january januar janner janvier enero gennaio janeiro januari",
    "february februar fevrier febrero febbraio fevereiro februari",
    "march marz maerz mrz mars marzo marco maart mrt",
    "april avril abril aprile",
    "may mai mayo maggio maio mei",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro",
)
_WEEKDAYS = (
    "monday tuesday wednesday thursday friday saturday sunday lundi mardi mercredi jeudi vendredi "
    "samedi dimanche montag dienstag mittwoch donnerstag freitag samstag sonntag"
)
_WORDS = (
    {day[:n]: "" for day in _WEEKDAYS.split() for n in range(2, 11)}
    | dict.fromkeys(("st", "nd", "rd", "th", "er", "e", "de", "of", "x", "y", "yr", "fy"), "")
    | dict.fromkeys(("m", "month"), "m")
    | dict.fromkeys(("q", "qtr", "quarter", "quartal", "t", "trim", "trimestre", "k"), "q")
    | dict.fromkeys(("w", "wk", "week", "kw", "woche", "semaine"), "w")
    | dict.fromkeys(("h", "s"), "h")
    | {"i": "q 1", "ii": "q 2", "iii": "q 3", "iv": "q 4"}
    | dict.fromkeys("年月日", "")
    | {
        name[:n]: f"M{month}"
        for month, names in enumerate(_MONTHS, 1)
        for name in names.split()
        for n in range(3, 11)
        if name[:n] != "jui"
    }
)
_PARTS = {
    "Y": r"(?P<y>[12]\d{3})",
    "y": r"(?P<y>\d{4}|\d\d)",
    "n": r"(?P<n>\d\d?)",
    "M": r"M(?P<n>\d+)",
    "d": r"(?P<d>\d\d?)",
}
# The form of a date, and the layouts of its words. A form is a unit of the calendar, or else:
# "?" three numbers in an order that only the whole column can tell; "#" a year and a number,
# which may count months, quarters or weeks, or be the next year; "H" half a year.
_LAYOUTS = [
    (form, re.compile(" ".join(_PARTS.get(word, word) for word in layout.split())))
    for form, layouts in {
        "D": ["Y n d", "Y M d", "d M y", "M d y", r"(?P<y>[12]\d{3})(?P<n>\d\d)(?P<d>\d\d)"],
        "?": [r"(?P<y>\d\d?) n (?P<d>\d{4}|\d\d)", r"(?P<y>\d\d) n d"],
        "M": ["y M", "M y", "Y m n", "m n Y"],
        "#": ["Y n", "n Y", r"(?P<y>[12]\d{3})(?P<n>\d\d)"],
        "Q": ["y q n", "q n y", "n q y", "Y n q", "q n q y"],
        "W": ["y w n", "w n y", "n w Y", "Y w n 1"],
        "H": ["Y h n", "h n Y"],
        "Y": ["Y", "Y (?P=y)"],
    }.items()
    for layout in layouts
]
# The day of a time whose clock says it all.
_EPOCH = np.array([1970, 1, 1], np.int32)


def matches(cells: pd.Series, pattern: str) -> np.ndarray:
    """Which cells the pattern covers whole."""
    import pyarrow.compute

    found = pyarrow.compute.match_substring_regex(pyarrow.array(cells), f"^(?:{pattern})$")
    return np.array(found, dtype=bool)


def in_plain_letters(cells: pd.Series) -> pd.Series:
    """Without full-width digits and no-break spaces. pandas would do this cell by cell."""
    import pyarrow.compute

    if cells.str.isascii().all():
        return cells
    plain = pyarrow.compute.utf8_normalize(pyarrow.array(cells), "NFKC")
    return plain.to_pandas().set_axis(cells.index)


@dataclass(frozen=True, eq=False)
class Dates:
    """A column of dates, split into their parts.

    Attributes:
        cells: The dates as written.
        forms: For each row a key of ``_LAYOUTS``, or empty if it is no date.
        fields: Shape (rows, 3): the year, the part of the year and the day.
        clock: The time from the day's midnight, in UTC.
    """

    cells: pd.Series
    forms: np.ndarray
    fields: np.ndarray
    clock: np.ndarray

    @classmethod
    def of(cls, cells: pd.Series) -> Dates:
        """Split text, or take times that are typed already."""
        import pandas as pd

        iso = matches(cells, _ISO) if cells.dtype.kind != "M" else cells.notna().to_numpy()
        times = pd.to_datetime(cells[iso], format="ISO8601", utc=True, errors="coerce", cache=False)
        clock = np.zeros(len(cells), dtype="timedelta64[us]")
        clock[iso] = times.to_numpy(dtype="datetime64[us]") - np.datetime64(0, "us")
        forms, fields = np.where(iso, "D", ""), np.tile(_EPOCH, (len(cells), 1))
        if cells.dtype.kind != "M" and not iso.all():
            days, clock[~iso] = _split_off_clock(cells[~iso])
            codes, spellings = pd.factorize(days)
            split = [_split_date(spelling) for spelling in spellings.tolist()]
            forms[~iso], fields[~iso] = (np.array(part)[codes] for part in zip(*split, strict=True))
        return cls(cells, forms, fields, clock)

    def take(self, rows: np.ndarray) -> Dates:
        """The rows that an index array or mask picks."""
        return Dates(self.cells.iloc[rows], self.forms[rows], self.fields[rows], self.clock[rows])

    def with_form(self, unsettled: str, form: str) -> Dates:
        """The dates, with those of a form that leaves a doubt taken as another."""
        return replace(self, forms=np.where(self.forms == unsettled, form, self.forms))

    @functools.cached_property
    def units(self) -> np.ndarray:
        """What each row names: D for a day or a moment, W, M, Q, H or Y; empty if it is no date."""
        units = np.where(self.forms == "?", "D", self.forms)
        year, number, _ = self.fields[self.forms == "#"].T
        weeks = len(set(number[number > 12])) > 1
        quarters = set(number) == {1, 2, 3, 4} and len(set(year)) > 1
        fiscal = len(set(year)) > 1 and np.all(number == (year + 1) % 100)
        units[self.forms == "#"] = "Y" if fiscal else "W" if weeks else "Q" if quarters else "M"
        return units

    def orders(self, place: Callable[[int], str]) -> list[str]:
        """The likely orders of dates such as 01/02/03. ``place`` names a row, for a message."""
        rows = np.flatnonzero(self.forms == "?")
        first, second, third = self.fields[rows].T
        if not len(rows) or third.max() <= 31 < first.max():
            return ["ymd"]
        day_first, month_first = (first > 12) & (second <= 12), (second > 12) & (first <= 12)
        if day_first.any() and month_first.any():
            one, other = (self.quote(rows[of.argmax()], place) for of in (day_first, month_first))
            raise ValueError(
                f"the date {one} has the day first, but {other} has the month first; write all "
                "dates one way, best as 2024-01-31"
            )
        days = self.take(self.forms == "D").times("ymd").astype("datetime64[D]")
        early = np.all(days - days.astype("datetime64[M]") < np.timedelta64(12, "D"))
        if early and len(np.unique(days)) > 5 and (day_first | month_first).all():
            raise ValueError(
                f"only dates after the 12th of a month, such as {self.quote(rows[0], place)}, are "
                "text, so a spreadsheet has probably swapped day and month in the others"
            )
        if month_first.any():
            return ["mdy"]
        # With two-digit years, 24/01/31 may also be year first: then its last field changes most.
        kinds = [len(np.unique(field)) for field in (first, second, third)]
        year_first = third.max() <= 31 and kinds[2] > max(kinds[:2])
        either = not day_first.any() and np.any(first != second)
        return ["dmy"] + ["mdy"] * bool(either) + ["ymd"] * bool(year_first)

    def ambiguity(self, orders: list[str], place: Callable[[int], str]) -> str:
        """A message that quotes a date on which the first two of ``orders`` differ."""
        example = self.quote(int(np.argmax(self.times(orders[0]) != self.times(orders[1]))), place)
        return f"the date {example} is ambiguous: it may be {' or '.join(orders)}; {ASK_FOR_ORDER}"

    def quote(self, row: int | np.intp, place: Callable[[int], str]) -> str:
        return f"{self.cells.iloc[row]!r} ({place(int(row))})"

    def times(self, order: str) -> np.ndarray:
        """The start of each row's day or period, and its clock; NaT if there is no such date."""
        if order not in DATE_ORDERS:
            raise ValueError(f"date_order must be one of {', '.join(DATE_ORDERS)}, not {order!r}")
        if (
            self.cells.dtype.kind == "M"
            and np.all(self.forms == "D")
            and not (self.fields != _EPOCH).any()
        ):
            return np.datetime64(0, "us") + self.clock
        fields, loose, units = self.fields.copy(), self.forms == "?", self.units
        fields[loose] = fields[loose][:, [order.index(letter) for letter in "ymd"]]
        year, part, day = fields.T
        year[year < 100] = _with_century(year[year < 100])
        years = (year - 1970).astype("datetime64[Y]")
        length = np.select([units == "Q", units == "H", units == "Y"], [3, 6, 0], 1)
        months = years + (part - 1) * length * np.timedelta64(1, "M")
        days = months + (day - 1) * np.timedelta64(1, "D")
        valid = (days.astype(months.dtype) == months) & (months.astype(years.dtype) == years)
        if (weekly := units == "W").any():
            # A week of ISO 8601 belongs to the year of its Thursday.
            first = years[weekly].astype(days.dtype)
            thursdays = np.busday_offset(first, part[weekly] - 1, "forward", "Thu")
            days[weekly] = thursdays - np.timedelta64(3, "D")
            valid[weekly] = thursdays.astype(years.dtype) == years[weekly]
        return np.where(valid & (units != ""), days + self.clock, np.datetime64("NaT", "us"))


def look_like_dates(cells: pd.Series) -> bool:
    """Whether most cells hold a day or a time with its year, in any spelling."""
    day, clock = r"\d\d?[-/.]\d\d?", r"\d:\d\d"
    year = r"\b(?:19|20)\d\d\b"
    pattern = rf".*(?:{year}[-/.]{day}|{day}[-/.]{year}|{year}.*{clock}|{clock}.*{year}).*"
    return bool(2 * matches(cells, pattern).sum() > len(cells))


def read_dates(cells: pd.Series) -> tuple[np.ndarray, str] | None:
    """The ``series_times`` of text that holds a date in every cell; otherwise ``None``."""
    if not len(cells) or np.any(Dates.of(cells[:1]).units == ""):
        return None
    dates = Dates.of(on_the_wall(cells))
    if np.any(dates.units == "") or np.any(dates.units != dates.units[0]):
        return None
    return series_times(dates, None, "row {} (from 0)".format)


def series_times(
    dates: Dates, order: str | None, place: Callable[[int], str]
) -> tuple[np.ndarray, str]:
    """The times of a series, and its period: Y, Q, M or W where the spelling shows one.

    Raises:
        ValueError: If a date does not exist, or the rows' order depends on how dates are read.
    """
    year, part, _ = dates.fields.T
    period = {"D": "", "H": "M"}.get(dates.units[0], str(dates.units[0]))
    changes = [np.count_nonzero(np.diff(field)) for field in (year, part)]
    if period == "M" and year.max() <= 31 and 0 < 2 * changes[1] < changes[0]:
        raise ValueError(f"the date {dates.quote(0, place)} seems to be a day without its year")
    times = dates.times(order or _series_order(dates, place))
    if np.isnat(times).any():
        raise ValueError(f"the date {dates.quote(np.isnat(times).argmax(), place)} does not exist")
    return times, period


def _series_order(dates: Dates, place: Callable[[int], str]) -> str:
    """Of the ways to read dates such as 01/02/03, the one that fills a calendar."""
    likely, loose = dates.orders(place), dates.forms == "?"
    possible = likely + ["ymd"] * bool(loose.any() and dates.fields[loose, 2].max() <= 31)
    if len(set(possible)) == 1:
        return likely[0]
    readings = {order: dates.times(order) for order in possible}
    fills = {order: _fill(times) for order, times in readings.items()}
    best = max(fills.values())
    rivals = [order for order in fills if 2 * fills[order] > best] if best >= 0.5 else likely
    rivals = [order for order in rivals if order in likely] or rivals
    if len(rivals) > 1:
        # A few first days of months are likelier than the first few days of January.
        rivals.sort(key=lambda order: np.any(readings[order] != readings[order].astype("M8[M]")))
        message = dates.ambiguity(rivals, place)
        if len({np.argsort(readings[order], kind="stable").tobytes() for order in rivals}) > 1:
            raise ValueError(message)
        warnings.warn(f"{message}; it was read as {rivals[0]}", stacklevel=2)
    return rivals[0]


def _fill(times: np.ndarray) -> float:
    """The share of an even grid that the times take up; nought if they lie on none."""
    steps = np.sort(np.diff(np.unique(times)).astype(float))
    if np.isnat(times).any() or not len(steps):
        return 0.0
    usual = steps[(len(steps) - 1) // 2]
    return float(usual / steps.mean()) * bool(np.mean(np.abs(steps / usual - 1) < 0.15) > 0.6)


def on_the_wall(cells: pd.Series) -> pd.Series:
    """Times without their zone if all show one time of day, so that summer time moves no day."""
    if cells.dtype.kind == "M":
        local = cells.dt.tz_localize(None)
        spans = (local[:200], local)
        return local if all((t - t.dt.normalize()).nunique() <= 1 for t in spans) else cells
    clocks = cells[:200].str.extract(r"(\d\d?:\d\d(?::\d\d)?)\s*(?:[A-Z]{1,4}|[+-]\d)")[0].dropna()
    if clocks.nunique() != 1:
        return cells
    shown = cells.str.contains(clock := clocks.iloc[0], regex=False)
    if (cells.str.contains(r"\d:\d\d") & ~shown).any():
        return cells
    zone = rf"\s*(?:[A-Z]{{3,4}})?(?:[+-][\d:]+)?$| (?:{'|'.join(_ZONES)})( \d{{4}})$"
    return cells.str.replace(f"{clock}(?:{zone})", rf"{clock}\1", regex=True)


def _with_century(years: np.ndarray) -> np.ndarray:
    """Two-digit years lie in 1950 to 2049, unless they run across that boundary."""
    seen = np.unique(years)
    if len(seen) == 100:
        raise ValueError("the two-digit years span a century or more; write them with four digits")
    if not len(seen):
        return years
    gaps = np.diff(seen, append=seen[0] + 100)
    at_boundary = np.searchsorted(seen, 50) - 1
    last = seen[at_boundary if gaps[at_boundary] > 10 else gaps.argmax()]
    return last + (2000 if last < 50 else 1900) - (last - years) % 100


def _split_off_clock(cells: pd.Series) -> tuple[pd.Series, np.ndarray]:
    import pyarrow
    import pyarrow.compute

    cells, pattern = in_plain_letters(cells), rf"(?:^|\D){TIME_OF_DAY}"
    if not cells.str.contains(r"\d[:hH]\d").any():
        dotted = r"^(\d+[-./]\d+[-./]\d+ \d\d?)\.([0-5]\d)(?:\.([0-5]\d))?$"  # as in Finland
        if not matches(cells, dotted).any():
            return cells, np.zeros(len(cells), dtype="timedelta64[us]")
        cells = cells.str.replace(dotted, r"\1:\2:\3", regex=True).str.removesuffix(":")
    found = pyarrow.compute.extract_regex(pyarrow.array(cells), pattern)

    def part(name: str, before: str = "0") -> pd.Series:
        text = pyarrow.compute.struct_field(found, name).to_pandas()
        return before + text.fillna("")

    hour, minute, second, zone_hour, zone_minute, fraction = (
        text.astype("float64[pyarrow]").to_numpy()
        for text in (*map(part, ("h", "m", "s", "zh", "zm")), part("f", "0."))
    )
    half = part("half", "").str.lower()
    valid = (hour + minute / 60 <= np.where(half == "", 24, 13)) & (np.maximum(minute, second) < 61)
    hour = np.where(half == "", hour, hour % 12 + 12 * (half == "p"))
    offset = np.where(part("sign", "") == "-", -60, 60) * (60 * zone_hour + zone_minute)
    named = 3600 * part("zone", "").str.upper().astype("category").map(_ZONES).astype(float)
    offset = np.where(part("sign", "") == "", named.fillna(0), offset)
    seconds = np.where(valid, 3600 * hour + 60 * minute + second + fraction - offset, np.nan)
    # pandas would go cell by cell for a pattern with named groups.
    days = pyarrow.compute.replace_substring_regex(pyarrow.array(cells), pattern, " ").to_pandas()
    return days, np.round(1e6 * seconds).astype("timedelta64[us]")


def _split_date(text: str) -> tuple[str, tuple[int, int, int]]:
    # pandas writes a week as its first and last days.
    text = re.sub(r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1", text)
    if (span := re.fullmatch(r"(\d{4})[-/](\d{4})", text)) and int(span[2]) == int(span[1]) + 1:
        text = span[1]
    plain = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.lower()))
    plain = _PROVISIONAL.sub("", plain.strip('="'))  # ="..." keeps a spreadsheet from converting
    words = (_WORDS.get(word, word) for word in re.findall(r"[0-9]+|[a-z]+|[^-/.,:'_ \[\]]", plain))
    joined = " ".join(filter(None, words))
    for form, layout in _LAYOUTS:
        if found := layout.fullmatch(joined):
            parts = found.groupdict()
            return form, (int(parts["y"]), int(parts.get("n", 1)), int(parts.get("d", 1)))
    return "", (1970, 1, 1)
