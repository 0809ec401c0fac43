"""Which times are absent from the calendar that a series keeps.

Times are handled as whole numbers of ticks, in NumPy, so that ordinary dates cost next to nothing.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

YEAR = 365.2425  # days
# Numbers in this range are years, even without a name that says so.
YEARS = 1600, 2100
# A gap may miss a whole number of steps by this share of a step, as month ends and readings do.
TOLERANCE = 0.25
# Times keep a calendar if at least this share of it is there. Any dates lie on the calendar of
# days, but whole weeks or months are no accident, so half as much will do for those.
DENSITY = 0.4
# The odds against chance at which absences that recur count as a closure.
CLOSURE_ODDS = 1000
_THURSDAY = 3  # The weekday of 1970-01-01, counted from Monday.
# Numbers in this range of seconds, from 1990 to 2100, count from 1970 in one of these units.
_EPOCHS, _EPOCH_UNITS = (6.3e8, 4.1e9), {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}


class Uneven(ValueError):
    """The times do not suit the model, because of the gap that follows this ``row``."""

    def __init__(self, reason: str, row: int | np.integer) -> None:
        super().__init__(reason)
        self.row = int(row)


class Distant(Uneven):
    """A gap is too long to be believed."""


class _Lattice(NamedTuple):
    """The number of steps in each gap, and the most by which any misses it."""

    step: float
    counts: np.ndarray
    error: float


def absent_numbers(times: np.ndarray, periods: Sequence[float]) -> np.ndarray:
    """The absent ones among increasing numbers, such as years, or counts of days or seconds."""
    gaps = np.diff(times)
    if len(gaps) < 2 or gaps.min() == gaps.max():
        return times[:0]
    for unit, scale in _EPOCH_UNITS.items():
        if _EPOCHS[0] < times[0] / scale and times[-1] / scale < _EPOCHS[1] and gaps.min() >= 1:
            dates = absent_dates(times.astype(np.int64).view(f"datetime64[{unit}]"), periods)
            return dates.view(np.int64).astype(times.dtype)
    if _is_code(times, gaps):
        return times[:0]
    lattice = _lattice(gaps, None)
    if lattice is None or np.mean(lattice.counts == 1) < DENSITY:
        return _as_events(times, gaps, periods)
    _refuse_stray(gaps)
    if lattice.step == 1 and _closes(days := times.astype(np.int64), 7):
        dates = absent_dates(days.view("datetime64[D]").astype("datetime64[s]"), periods)
        return dates.astype("datetime64[D]").view(np.int64).astype(times.dtype)
    rows, steps = _inserted(lattice.counts)
    found = times[rows] + steps * (gaps / lattice.counts)[rows]
    return found.round(0 if times.dtype.kind != "f" else 10).astype(times.dtype)


def _is_code(times: np.ndarray, gaps: np.ndarray) -> bool:
    """Whether the last digits wrap round, as in 202452, 202501 or in 1871.12, 1872.01."""
    leaps = gaps >= 3.5 * np.median(gaps)
    for base in (1, 10, 100):
        carries = np.diff(times // base) > 0
        needed = 1 if YEARS[0] <= times[0] // base <= YEARS[1] else 2
        if needed <= carries.sum() < len(gaps) / 2 and leaps[carries].all():
            return True
    return False


def absent_dates(
    times: np.ndarray, periods: Sequence[float], zoned: "pd.DatetimeIndex | None" = None
) -> np.ndarray:
    """The absent ones among increasing dates, which are in UTC if they are also ``zoned``.

    Raises:
        Uneven: If a model with these ``periods`` cannot use the dates, or one is far off.
    """
    if len(times) < 3:
        return times[:0]
    ticks, day = times.view(np.int64), _ticks_in_day(times.dtype)
    if int(ticks[-1]) - int(ticks[0]) > 2**62:  # Centuries of nanoseconds would overflow.
        zoned = None if zoned is None else zoned.as_unit("us")
        return absent_dates(times.astype("datetime64[us]"), periods, zoned).astype(times.dtype)
    gaps = np.diff(ticks)
    shortest, longest = gaps.min(), gaps.max()
    if shortest == longest:
        return times[:0]
    wall = ticks if zoned is None else zoned.tz_localize(None).to_numpy().view(np.int64)
    closes = shortest < 3.5 * day and _closes_weekly(wall // day, shortest < 1.5 * day)
    if longest > 31 * day:
        _refuse_stray(gaps)
    if closes and not periods:
        return times[:0]

    lattice, clock = _lattice(gaps, day), ticks
    if zoned is not None and (lattice is None or (lattice.error and np.ptp(ticks % day))):
        local = _lattice(np.diff(wall), day)
        if local and (lattice is None or local.error < lattice.error or local.step >= day):
            lattice, clock = local, wall
    if lattice is not None and lattice.step <= day and not day % lattice.step:
        step = int(lattice.step)
        slots = np.rint((wall - wall[0]) / step).astype(np.int64)
        wall = wall[0] + slots * step
        cell = step * -(-(day // 1440) // step)  # A minute or more, to keep the counts few.
        closes = closes or (not day % cell and _closes((wall - wall[0]) // cell, day // cell))
    if closes and not periods:
        return times[:0]

    least = DENSITY / 2 if lattice is not None and lattice.step > 6.5 * day else DENSITY
    if lattice is not None and not closes and np.mean(lattice.counts == 1) >= least:
        found = _on_lattice(clock, lattice, times.dtype, periods)
    elif not periods or (sessions := _Sessions.of(wall, day)) is None:
        return _as_events(times, gaps, periods)
    elif lattice is not None and sessions.needs_all(periods, lattice.step):
        found = _on_lattice(clock, lattice, times.dtype, periods)
    else:
        found, clock = sessions.absent(periods), wall
    dates = found.view(times.dtype)
    if zoned is not None and clock is not ticks:
        local_dates = type(zoned)(dates).tz_localize(zoned.tz, True, "shift_forward")
        dates = np.setdiff1d(local_dates.tz_convert(None).to_numpy(times.dtype), times)
    return dates


def _ticks_in_day(dtype: np.dtype) -> int:
    return int(np.datetime64("1970-01-02").astype(dtype).view(np.int64))


def _as_events(times: np.ndarray, gaps: np.ndarray, periods: Sequence[float]) -> np.ndarray:
    if not periods:
        return times[:0]
    steps = gaps / np.sort(gaps)[(len(gaps) - 1) // 2]
    odd = np.abs(steps - np.maximum(steps.round(), 1)) > TOLERANCE
    raise Uneven("the times are irregular", odd.argmax() if odd.any() else steps.argmax())


def _refuse_stray(gaps: np.ndarray) -> None:
    """A mistyped year leaves a row or two alone at one end of a series that is otherwise even."""
    row = int(gaps.argmax())
    if min(row, len(gaps) - 1 - row) < 2 and len(gaps) > 10:
        others, usual = np.delete(gaps, row), np.median(gaps)
        is_even = np.mean(np.abs(others - usual) <= TOLERANCE * usual) >= DENSITY
        if is_even and gaps[row] > max(1000 * usual, 20.0 * others.max()):
            raise Distant(f"a gap is {gaps[row] / usual:,.0f} times the usual one", row)


def _lattice(gaps: np.ndarray, day: int | None) -> _Lattice | None:
    """The step of which every gap is a multiple, if there is one."""
    if gaps.min() <= 0:
        return None
    single = gaps[gaps < 1.7 * gaps.min()]
    mean = float(single.mean())
    steps = [float(np.median(single)), mean]
    if day is not None and not (single.min() == single.max() and not np.any(gaps % single[0])):
        month, parts = day * YEAR / 12, round(day / mean)
        rounded = [month * round(mean / month), day / parts if parts else day * round(mean / day)]
        steps = [step for step in rounded if abs(step - mean) < 0.1 * step] + steps
    for step in steps:
        counts = np.maximum(np.rint(gaps / step), 1)
        if (error := np.abs(gaps / step - counts).max()) <= TOLERANCE:
            return _Lattice(step, counts.astype(np.int64), error)
    return None


def _inserted(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each absent time, the row before it and the number of steps from that row."""
    _refuse_many(counts.sum(dtype=float) - len(counts), counts)
    rows = np.repeat(np.arange(len(counts)), counts - 1)
    return rows, np.arange(len(rows)) - np.searchsorted(rows, rows) + 1


def _refuse_many(absent: float, gaps: np.ndarray) -> None:
    if absent > 10 * len(gaps) + 1000:
        raise Distant(f"{absent:,.0f} times are absent among {len(gaps) + 1:,} rows", gaps.argmax())


def _on_lattice(
    ticks: np.ndarray, lattice: _Lattice, dtype: np.dtype, periods: Sequence[float]
) -> np.ndarray:
    rows, steps = _inserted(lattice.counts)
    if not len(rows):
        return ticks[:0]
    day, dates = _ticks_in_day(dtype), ticks.view(dtype)
    months = lattice.step / (day * YEAR / 12)
    if abs(months - round(months)) < 1e-9 * months:
        found = _months_later(dates, rows, steps * round(months))
        # A season of five rows suits a series that is only ever kept from May to September.
        kept = np.unique(_month_of_year(dates))
        wanted = np.isin(_month_of_year(found), kept) | (len(kept) not in periods)
        return found[wanted].view(np.int64)
    found = (ticks[rows] + np.rint(steps * lattice.step).astype(np.int64)).view(dtype)
    # And one of 365 days suits a series whose leap days were taken out.
    if 365 * day / lattice.step in periods and not _is_leap_day(dates).any():
        found = found[~_is_leap_day(found)]
    return found.view(np.int64)


def _month_of_year(dates: np.ndarray) -> np.ndarray:
    return dates.astype("datetime64[M]").view(np.int64) % 12


def _is_leap_day(dates: np.ndarray) -> np.ndarray:
    days = dates.astype("datetime64[D]") - dates.astype("datetime64[M]")
    return (_month_of_year(dates) == 1) & (days.view(np.int64) == 28)


def _months_later(dates: np.ndarray, rows: np.ndarray, months: np.ndarray) -> np.ndarray:
    """Dates some months after those of ``rows``, at the series' usual place in the month."""
    import pandas as pd

    stamps = pd.DatetimeIndex(dates)
    firsts = dates[rows].astype("datetime64[M]") + months.astype("timedelta64[M]")
    later = pd.DatetimeIndex(firsts.astype(dates.dtype))
    if (anchor := month_anchor(stamps)) is not None:
        later = later + anchor(0)
    else:
        is_fixed = np.all(stamps.day == np.minimum(stamps.day.max(), stamps.days_in_month))
        days = np.minimum(stamps.day.max() if is_fixed else stamps.day[rows], later.days_in_month)
        later = later + pd.to_timedelta(days - 1, "D")
    return (later + (stamps - stamps.normalize())[rows]).to_numpy(dates.dtype)


def month_anchor(dates: "pd.DatetimeIndex") -> "type[pd.offsets.BaseOffset] | None":
    """The kind of offset for dates that all start or end a month, or its business days."""
    from pandas import offsets

    if np.all(dates.day == dates.days_in_month):
        return offsets.MonthEnd
    if np.all(dates.day == 1):
        return offsets.MonthBegin
    if dates.day.nunique() > 1 and np.all(dates.day_of_week < 5):
        if np.all(dates.days_in_month - dates.day < 5):
            return offsets.BMonthEnd
        if np.all(dates.day <= 5):
            return offsets.BMonthBegin
    return None


def _distinct(cells: np.ndarray) -> np.ndarray:
    """Of numbers in order."""
    fresh = cells[1:] != cells[:-1]
    return cells if fresh.all() else cells[np.append(True, fresh)]


def _closes_weekly(days: np.ndarray, is_daily: bool) -> bool:
    """Whether some weekdays are left out. A single weekend is enough to tell."""
    days = _distinct(days) + _THURSDAY
    weekdays = days % 7
    if is_daily and weekdays.max() < 5:
        over_weekend = (weekdays[1:] < weekdays[:-1]) & (np.diff(days) < 6)
        if over_weekend.any():
            return True
    return _closes(days, 7)


def _closes(cells: np.ndarray, cycle: int) -> bool:
    """Whether some places in a cycle are empty too regularly for rows that go missing by chance.

    The test is a likelihood ratio, less a penalty for having picked those places.
    """
    cells = _distinct(cells)
    turns, rest = divmod(int(cells[-1] - cells[0]) + 1, cycle)
    if not turns:
        return False
    present = np.bincount((cells - cells[0]) % cycle, minlength=cycle)
    possible = turns + (np.arange(cycle) < rest)
    shares = present / possible
    closed = (shares <= shares.max() / 4) & (possible > 1)
    if not (count := int(closed.sum())):
        return False

    def fit(among: np.ndarray | slice) -> float:
        seen, total = int(present[among].sum()), int(possible[among].sum())
        return sum(part * math.log(part / total) for part in (seen, total - seen) if part)

    choices = math.lgamma(cycle + 1) - math.lgamma(count + 1) - math.lgamma(cycle - count + 1)
    return fit(closed) + fit(~closed) - fit(slice(None)) > choices + math.log(CLOSURE_ODDS)


class _Sessions(NamedTuple):
    """Rows at the usual ``times`` of day on the usual ``weekdays``, by the clock on the wall."""

    wall: np.ndarray
    day: int
    weekdays: np.ndarray
    times: np.ndarray

    @classmethod
    def of(cls, wall: np.ndarray, day: int) -> "_Sessions | None":
        def usual(values: np.ndarray) -> np.ndarray:
            found, counts = np.unique(values, return_counts=True)
            return found[counts > counts.max() / 4]

        days = _distinct(wall // day) + _THURSDAY
        weekdays, times = usual(days % 7), usual(wall % day)
        is_open = np.isin(np.arange(days[0], days[-1] + 1) % 7, weekdays)
        # Half as dense again as a plain calendar, since any scattered rows have some usual times.
        is_dense = len(wall) >= 1.5 * DENSITY * is_open.sum() * len(times)
        recurs = len(days) > 1 and len(weekdays) * len(times) < len(wall) * 7
        is_plain = len(weekdays) == 7 and len(times) == 1
        return cls(wall, day, weekdays, times) if is_dense and recurs and not is_plain else None

    def _matches(self, periods: Sequence[float]) -> int:
        return _count_natural(periods, len(self.times), len(self.times) * len(self.weekdays))

    def needs_all(self, periods: Sequence[float], step: float) -> bool:
        """Whether the seasons count the closed times too, as 7 days and 24 hours do."""
        daily = self.day / step
        return _count_natural(periods, daily, 7 * daily) > self._matches(periods)

    def absent(self, periods: Sequence[float]) -> np.ndarray:
        """The holidays and lost rows, if a season is a day, a week or a year of these sessions."""
        wall, day = self.wall, self.day
        if not self._matches(periods):
            self._refuse_slipping(periods)
            return wall[:0]
        usual = np.isin((wall // day + _THURSDAY) % 7, self.weekdays)
        usual &= np.isin(wall % day, self.times) & np.append(True, np.diff(wall) > 0)
        if not usual.all():
            before = max(int(usual.argmin()) - 1, 0)
            raise Uneven("a row lies outside the usual days and hours", before)
        days = np.arange(wall[0] // day, wall[-1] // day + 1)
        days = days[np.isin((days + _THURSDAY) % 7, self.weekdays)]
        every = np.add.outer(days * day, self.times).ravel()
        return np.setdiff1d(every[(every > wall[0]) & (every < wall[-1])], wall, True)

    def _refuse_slipping(self, periods: Sequence[float]) -> None:
        """Rows may count as consecutive, unless a season is most days' or weeks' worth of them."""
        days = self.wall // self.day + _THURSDAY
        for name, spans in (("days", days), ("weeks", days // 7)):
            _, firsts, counts = np.unique(spans, return_index=True, return_counts=True)
            firsts, counts = firsts[1:-1], counts[1:-1]
            if len(counts) and (usual := np.median(counts)) in periods and np.any(counts != usual):
                reason = f"the {name} differ in their number of rows and in their times"
                raise Uneven(reason, firsts[np.argmax(counts != usual)])


def _count_natural(periods: Sequence[float], daily: float, weekly: float) -> int:
    """How many periods are a day, up to four weeks, a month or a year. 21 and 252 trading days
    are none of these, though they are multiples of 7."""
    yearly = weekly * YEAR / 7
    return sum(
        period in (daily, weekly, 2 * weekly, 4 * weekly)
        or any(abs(period / rows - 1) < 0.005 for rows in (yearly / 12, yearly))
        for period in periods
    )
