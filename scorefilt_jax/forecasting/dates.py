"""The labels of the rows that follow a pandas index."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from dateutil.easter import easter
from pandas import offsets

from scorefilt_jax._core.model import Model
from scorefilt_jax._host import indexes
from scorefilt_jax._host.axis import TimeAxis
from scorefilt_jax._host.calendars import month_anchor
from scorefilt_jax._host.timeline import ABSENT, latest

_DAY = pd.Timedelta(days=1)
_ADVICE = "pass index to give your own"

Continuation = tuple[Any, str | None]


def future_index(index: pd.Index, horizon: int) -> Continuation:
    """The next ``horizon`` labels, and a note if they rest on a guess."""
    try:
        future, note = _continue(index, horizon)
    except (OverflowError, pd.errors.OutOfBoundsDatetime, pd.errors.OutOfBoundsTimedelta):
        return _steps(horizon, "would run past the last date that pandas can hold")
    return future.rename(future.name or index.name), note


def require_consecutive(model: Model, x: Any, past: pd.Index, future: pd.Index) -> None:
    """Refuse dates for the rows to forecast that skip times of the series' calendar."""
    both = pd.Series(0.0, past.append(future))
    try:
        axis = TimeAxis.of(model, both, x)
    except ValueError:  # The dates of events, or of a fit that took its rows as they stood.
        return
    if axis.rows is not None and axis.index is not None:
        skipped = axis.index[(axis.rows == ABSENT) & (latest(axis.rows) >= len(past) - 1)]
        if len(skipped):
            raise ValueError(
                f"future_x has no row for {str(skipped[0]).removesuffix(' 00:00:00')}, and every "
                "step from the end of y needs one"
            )


def _steps(horizon: int, reason: str) -> Continuation:
    note = f"The index {reason}, so the forecast is labelled by steps ahead; {_ADVICE}."
    return pd.RangeIndex(1, horizon + 1, name="step"), note


def _continue(index: Any, horizon: int) -> Continuation:
    if index.inferred_type in ("date", "datetime"):
        index = pd.to_datetime(index, utc=getattr(index[0], "tzinfo", None) is not None)
    dated = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex)
    if not dated and (times := indexes.times_of(index)) and times.values.dtype.kind == "M":
        future, note = _continue(pd.DatetimeIndex(times.values), horizon)
        if isinstance(future, pd.DatetimeIndex):
            spelt = indexes.labels_like(index, times, future.values)
            future = future if spelt is None else spelt
        return future, note
    if not dated and index.dtype.kind not in "iufm":
        return _steps(horizon, "holds neither dates nor numbers")
    if dated and index.is_monotonic_decreasing and index[0] > index[-1]:
        raise ValueError("the dates of y run from newest to oldest; sort it and fit again")
    if not index.is_monotonic_increasing:
        return _steps(horizon, "is not in order")
    ahead, index = np.arange(1, horizon + 1), index.unique()
    if isinstance(index, pd.PeriodIndex):
        if len(index) < 2 or np.all(np.diff(index.asi8) == getattr(index.freq, "n", 1)):
            return pd.period_range(index[-1], periods=horizon + 1)[1:], None
        future, note = _dates(index.to_timestamp(), horizon)
        return future.to_period(index.freq), note
    if isinstance(index, pd.DatetimeIndex) and (len(index) > 1 or index.freq):
        return _dates(index, horizon)
    if len(index) < 2:
        return _steps(horizon, "has a single value")
    step, note = _usual_step(index)
    return pd.Index(index[-1] + step * ahead), note


def _usual_step(index: pd.Index) -> tuple[Any, str | None]:
    gaps = (index[1:] - index[:-1]).sort_values()
    step = gaps[(len(gaps) - 1) // 2]
    if gaps[-1] - gaps[0] <= 1e-6 * step:
        return step, None
    return step, f"The index is uneven, so the forecast goes on in steps of {step}; {_ADVICE}."


def _dates(index: Any, horizon: int) -> Continuation:
    def every(offset: Any) -> pd.DatetimeIndex:
        return pd.date_range(index[-1] + offset, periods=horizon, freq=offset, unit=index.unit)

    clock = index.tz_localize(None)
    step, note = _usual_step(index)
    # pandas warns that a name will become an offset; either will do.
    with warnings.catch_warnings(action="ignore"):
        frequency = index.freq or (pd.infer_freq(index) if len(index) > 2 else None)
    if frequency is not None:
        return every(pd.tseries.frequencies.to_offset(frequency)), None
    months = np.diff(clock.year * 12 + clock.month)
    if step >= 27 * _DAY and months.min() > 0:
        count = int(np.sort(months)[(len(months) - 1) // 2])
        # A series that is only kept from May to September goes on in those months.
        kept = clock.month.value_counts()
        if len(kept) * count >= 12 or kept.min() < 2 or months.max() == count:
            return _months(index, count, horizon), None
        future = _months(index, count, 12 * (horizon // len(kept) + 1))
        return future[future.month.isin(kept.index)][:horizon], None
    if step < 4.5 * _DAY and note is not None and (sessions := _sessions(clock, step, horizon)):
        return sessions[0].tz_localize(index.tz, True, "shift_forward"), sessions[1]
    return every(offsets.Day(step.days) if step == step.days * _DAY else step), note


def _months(index: pd.DatetimeIndex, count: int, horizon: int) -> pd.DatetimeIndex:
    clock = index.tz_localize(None)
    if (anchor := month_anchor(clock)) is None:
        day = int(np.median(clock.day))
        ahead = (pd.DateOffset(months=count * (k + 1), day=day) for k in range(horizon))
        return pd.DatetimeIndex([index[-1] + offset for offset in ahead])
    # The last row may have been moved off its usual day by a holiday.
    start = (anchor(1).rollforward if clock[-1].day > 15 else anchor(1).rollback)(index[-1])
    return pd.date_range(start, periods=horizon + 1, freq=anchor(count), unit=index.unit)[1:]


def _sessions(clock: pd.DatetimeIndex, step: pd.Timedelta, horizon: int) -> Continuation | None:
    """Go on at the usual times of the usual weekdays, if the series has such."""
    clock = clock[clock > clock[-1] - 3660 * _DAY]
    days: Any = clock.normalize().unique()
    counts = (clock - clock.normalize()).value_counts()
    times = counts.index[counts > len(days) / 2].sort_values()
    if len(days) < 3 or len(times) * len(days) < len(clock) / 2:
        return None
    span: Any = pd.date_range(days[0], days[-1])
    present = pd.Series(span.isin(days)).groupby(span.day_of_week).mean()
    weekdays = present.index[present > present.max() / 4]
    if len(weekdays) == len(present) and len(times) * step >= _DAY:
        return None
    needed = 14 * (horizon // len(times) + 10) // len(weekdays)
    coming: Any = pd.date_range(days[-1], periods=needed, unit=clock.unit)
    span, coming = (dates[dates.day_of_week.isin(weekdays)] for dates in (span, coming))
    coming = coming[~_holidays(span, span.isin(days), coming)]
    future: Any = coming.repeat(len(times)) + np.tile(times, len(coming))
    names = ", ".join(dict.fromkeys(coming.sort_values(key=lambda d: d.day_of_week).strftime("%a")))
    note = (
        f"The dates have gaps, so the forecast goes on over their weekdays ({names}), and skips "
        f"only holidays on which the series always closed, three times or more; {_ADVICE}."
    )
    return future[future > clock[-1]][:horizon], note


def _holidays(past: Any, was_open: np.ndarray, coming: Any) -> np.ndarray:
    """Which coming days repeat a holiday: by date, by weekday of the month, or from Easter."""
    days = past.append(coming)
    sundays = {year: easter(year).timetuple().tm_yday for year in days.year.unique()}
    weekday = 1000 * days.month + 10 * days.day_of_week
    rules = (
        100 * days.month + days.day,
        weekday + (days.day - 1) // 7,
        weekday + (days.days_in_month - days.day) // 7,
        days.day_of_year - days.year.map(sundays),
    )
    closed = np.zeros(len(coming), bool)
    for rule in map(np.asarray, rules):
        history = pd.Series(was_open).groupby(rule[: len(past)]).agg(["any", "size"])
        always = history.index[~history["any"] & (history["size"] >= 3)]
        closed |= np.isin(rule[len(past) :], always)
    return closed
