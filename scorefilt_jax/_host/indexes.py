"""The times that a pandas index stands for, and an index of its kind for other times."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from scorefilt_jax._host.calendars import YEARS
from scorefilt_jax._host.dates import ASK_FOR_ORDER, Dates, look_like_dates, read_dates
from scorefilt_jax._host.spelling import respelt
from scorefilt_jax._host.timeline import latest

_TIME_NAMES = re.compile(r"t|time|timestamp|period|date|years?|yr", re.I)
_CLOCK_NAMES = re.compile(r"hour|minute|second|time|period|interval|slot|session", re.I)
# Levels that make up a date, and the ranges that those after the year have.
_PARTS: dict[tuple[str, ...], list[tuple[tuple[int, int], ...]]] = {
    ("year", "quarter"): [((1, 4),)],
    ("year", "month"): [((1, 12),)],
    ("year", "week"): [],
    ("year", "month", "day"): [((1, 12), (1, 31))],
}
_ISO_LAYOUTS = {"D": "%Y-%m-%d %H:%M:%S", "W": "%G-W%V", "M": "%YM%m"}
_DIGITS = {"%Y%m": 100, "%Y%m%d": 10_000}


class Times(NamedTuple):
    """Dates, durations or numbers.

    Attributes:
        values: NaN or NaT where a label is missing; in UTC if they are also ``zoned``.
        zoned: The dates in their time zone, if they have one.
        guessed: Whether they are years only by their range, and so might be row numbers.
    """

    values: np.ndarray
    zoned: pd.DatetimeIndex | None = None
    guessed: bool = False


def times_of(index: pd.Index) -> Times | None:
    """``None`` for labels that are no times, such as row numbers."""
    if isinstance(index, pd.DatetimeIndex):
        if index.tz is None:
            return Times(index.to_numpy())
        return Times(index.tz_convert(None).to_numpy(), index)
    if isinstance(index, pd.PeriodIndex):
        return times_of(index.to_timestamp())
    if isinstance(index, pd.TimedeltaIndex):
        return Times(index.to_numpy())
    if isinstance(index, pd.MultiIndex):
        level = _time_level(index)
        return _of_parts(index) if level is None else times_of(index.get_level_values(level))
    if isinstance(index, pd.IntervalIndex):
        return times_of(index.left) if index.left.dtype.kind == "M" else None
    if isinstance(index, pd.CategoricalIndex):
        return times_of(pd.Index(np.asarray(index), name=index.name))
    if index.dtype.kind in "iuf":
        return _of_numbers(index)
    kind = pd.api.types.infer_dtype(index, skipna=True)
    if kind == "period":
        return times_of(pd.PeriodIndex(index))
    if kind in ("date", "datetime", "datetime64") or index.dtype.kind == "M":
        labels = index.to_numpy(object)
        if len(zones := {getattr(label, "tzinfo", None) for label in index.dropna()}) > 1:
            return None if None in zones else times_of(pd.to_datetime(labels, utc=True))
        return times_of(pd.DatetimeIndex(labels))
    return _of_text(index) if kind == "string" else None


def _of_numbers(index: pd.Index) -> Times | None:
    is_named = isinstance(index.name, str) and bool(_TIME_NAMES.fullmatch(index.name.strip()))
    low, high = index.min(), index.max()
    if pd.isna(low) or not (is_named or low >= YEARS[0]) or not np.isfinite([low, high]).all():
        return None
    whole = index.dtype.kind != "f" and not index.hasnans
    values = index.to_numpy(np.int64) if whole else index.to_numpy(float, na_value=np.nan)
    for layout, scale in _DIGITS.items():
        if YEARS[0] <= low // scale and high // scale <= YEARS[1] and np.all(values % 1 == 0):
            text = values.astype(np.int64).astype(str)
            if not (dates := pd.to_datetime(text, format=layout, errors="coerce")).hasnans:
                return Times(dates.to_numpy())
    return Times(values, guessed=not is_named) if is_named or high <= YEARS[1] else None


def _of_text(index: pd.Index) -> Times | None:
    cells = pd.Series(index.dropna(), dtype="str").str.strip()
    try:
        found = read_dates(cells)
    except ValueError as error:
        fault = str(error).removesuffix(f"; {ASK_FOR_ORDER}")
        raise ValueError(f"in the index, {fault}; convert it with pandas.to_datetime") from None
    if found is not None:
        times = np.full(len(index), "NaT", found[0].dtype)
        times[index.notna()] = found[0]
        return Times(times)
    # A few other labels among dates are slips, or the row of a total.
    if np.mean(Dates.of(cells[:: len(cells) // 20 + 1]).units != "") > 0.8:
        units = pd.Series(Dates.of(cells).units)
        raise ValueError(
            f"the index holds dates, but {cells[(units != units.mode()[0]).argmax()]!r} is not one "
            "like the others; mend or drop that row"
        )
    if look_like_dates(cells[:200]):
        warnings.warn(
            f"labels such as {cells[0]!r} cannot be read as dates, so the rows are taken as they "
            "stand; convert the index with pandas.to_datetime",
            stacklevel=2,
        )
    return None


def _time_level(index: pd.MultiIndex) -> int | None:
    """The one level of dates, unless another one divides the day."""
    dated = [k for k, level in enumerate(index.levels) if _is_dated(level)]
    divides = any(
        level.dtype.kind == "m"
        or level.inferred_type == "time"
        or _CLOCK_NAMES.search(str(level.name))
        for k, level in enumerate(index.levels)
        if k not in dated
    )
    return dated[0] if len(dated) == 1 and not divides else None


def _parts(index: pd.MultiIndex) -> tuple[str, ...]:
    """What the levels count, if they are years and their parts, as ``groupby`` leaves them."""
    if any(level.dtype.kind not in "iu" or not len(level) for level in index.levels):
        return ()
    names = tuple(str(name).lower() for name in index.names)
    years = index.levels[0]
    if len(set(names)) == 1 and YEARS[0] <= years.min() and years.max() <= YEARS[1]:
        # The fields of one column of dates all have its name, so only their ranges tell.
        ranges = tuple((level.min(), level.max()) for level in index.levels[1:])
        return next((parts for parts, ends in _PARTS.items() if ranges in ends), ())
    return names if names in _PARTS else ()


def _of_parts(index: pd.MultiIndex) -> Times | None:
    if not (parts := _parts(index)):
        return None
    year, *others = (index.get_level_values(k).astype("str") for k in range(index.nlevels))
    text = year + "-" + others[0] + "-" + others[1] if others[1:] else year + parts[1] + others[0]
    found = Dates.of(pd.Series(text, dtype="str").fillna("")).times("ymd")
    return None if np.isnat(found).any() else Times(found)


def _is_dated(level: pd.Index) -> bool:
    times = times_of(level) if len(level) else None
    return times is not None and times.values.dtype.kind == "M"


def labels_like(index: pd.Index, known: Times, others: np.ndarray) -> pd.Index | None:
    """Labels for other times, of the same kind as those of the ``known`` ones, if there are any."""
    if isinstance(index, pd.MultiIndex | pd.IntervalIndex):
        return None
    if others.dtype.kind != "M":
        return pd.Index(others, name=index.name)
    dates = pd.DatetimeIndex(others, name=index.name)
    if known.zoned is not None:
        dates = dates.tz_localize("UTC").tz_convert(known.zoned.tz)
    if index.inferred_type == "period":
        return dates.to_period(index[0].freq)
    if isinstance(index, pd.DatetimeIndex):
        return dates
    if isinstance(index[0], str) or index.dtype.kind in "iuf":
        written = index.astype("int64") if index.dtype.kind == "f" else index
        text = respelt(written.to_numpy(), known.values, others)
        kind = str if isinstance(index[0], str) else index.dtype
        return None if text is None else pd.Index(text, name=index.name).astype(kind)
    objects = dates.astype(object) if hasattr(index[0], "hour") else dates.date
    return pd.Index(objects, object, name=index.name)


def extended(index: pd.Index, known: Times, rows: np.ndarray, times: np.ndarray) -> pd.Index:
    """The labels of these ``rows`` of the index, with new ones where a row is negative."""
    absent = rows < 0
    if not absent.any():
        return index[rows]
    if isinstance(index, pd.IntervalIndex):
        starts = extended(index.left, known, rows, times)
        ends = index.right[latest(rows)].where(~absent, starts[np.roll(np.arange(len(rows)), -1)])
        return pd.IntervalIndex.from_arrays(starts, ends, index.closed, name=index.name)
    if isinstance(index, pd.MultiIndex) and (parts := _parts(index)) and _time_level(index) is None:
        dates = pd.DatetimeIndex(times)
        fields = dates.isocalendar() if "week" in parts else dates
        arrays = [np.asarray(getattr(fields, part), int) for part in parts]
        return pd.MultiIndex.from_arrays(arrays, names=index.names)
    if isinstance(index, pd.MultiIndex):
        levels = [index.get_level_values(k) for k in range(index.nlevels)]
        place, before = _time_level(index), latest(rows)
        return pd.MultiIndex.from_arrays(
            [
                extended(level, known, rows, times) if k == place else level[before]
                for k, level in enumerate(levels)
            ]
        )
    new = labels_like(index, known, times[absent])
    if new is None:
        # Words that cannot be spelt, such as foreign months, get ISO labels among them.
        unit = Dates.of(pd.Series(index[:1], dtype="str")).units[0]
        if not isinstance(index[0], str) or unit not in _ISO_LAYOUTS:
            return pd.DatetimeIndex(times, name=index.name)
        new = pd.DatetimeIndex(times[absent], name=index.name).strftime(_ISO_LAYOUTS[unit])
    return index.append(new)[np.where(absent, len(index) + np.cumsum(absent) - 1, rows)]
