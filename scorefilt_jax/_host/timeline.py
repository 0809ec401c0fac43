"""Rows in the order of their times, with a place for each time that is absent.

Pandas objects and files both come here with plain arrays of times.
"""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from scorefilt_jax._host import calendars

if TYPE_CHECKING:
    import pandas as pd

# The position of a row that was not given.
ABSENT = -1


class Wording(NamedTuple):
    """How a message speaks of the data, and of what its reader can do.

    Attributes:
        label: The time of a row, by its position as given.
        columns: The other columns, which may explain repeated times.
        split: How to fit the groups that the named columns make.
        regularise: How to put the times on a calendar.
        ignore: How to have the rows taken as they stand.
    """

    label: Callable[[int], str]
    columns: Callable[[], Mapping[Hashable, np.ndarray]]
    split: Callable[[Sequence[Hashable]], str]
    regularise: str
    ignore: str


def time_order(times: np.ndarray, wording: Wording) -> np.ndarray | None:
    """The rows from oldest to newest, or ``None`` if that is how they stand. None may repeat."""
    keys = times.view(np.int64) if times.dtype.kind in "mM" else times
    if np.all(keys[1:] > keys[:-1]):
        return None
    order = np.argsort(keys, kind="stable")
    again = order[1:][keys[order[1:]] == keys[order[:-1]]]
    if len(again):
        raise ValueError(_on_repeats(times, again, wording))
    return order


def _on_repeats(times: np.ndarray, again: np.ndarray, wording: Wording) -> str:
    fault = f"the time {wording.label(int(again.min()))} is repeated"
    fault += f", among {len(again):,} repeats" if len(again) > 1 else ""
    if names := _explaining(times, len(again), wording.columns()):
        columns = f"column{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}"
        return f"{fault}: there are several series, told apart by {columns}; {wording.split(names)}"
    if times.dtype.kind == "M" and _is_clock_change(times[again]):
        return f"{fault}, as when the clocks go back; give the times with their zone, or in UTC"
    return f"{fault}; drop or combine the repeats, or {wording.ignore}"


def _is_clock_change(repeats: np.ndarray) -> bool:
    days = repeats.astype("datetime64[D]")
    hours = (repeats - days) / np.timedelta64(1, "h")
    on_sundays = np.is_busday(days, weekmask="Sun").all()
    return bool(on_sundays and hours.min() >= 1 and hours.max() < 4)


def _explaining(
    times: np.ndarray, repeats: int, columns: Mapping[Hashable, np.ndarray]
) -> tuple[Hashable, ...]:
    """The column, or else the pair, whose few values split the rows into overlapping series."""
    import pandas as pd

    def coded(values: np.ndarray) -> np.ndarray:
        return pd.factorize(values, use_na_sentinel=False)[0]

    codes = {name: coded(values) for name, values in columns.items()}
    few = [name for name in codes if 0 < codes[name].max() < len(times) / 2]
    few = sorted(few, key=lambda name: codes[name].max())[:8]
    for names in itertools.chain(zip(few), itertools.combinations(few, 2)):
        groups = coded(codes[names[0]] * len(times) + codes[names[-1]])
        sizes = np.bincount(groups)
        overlap = 4 * repeats >= len(times) - sizes.max() and 2 * len(sizes) <= len(times)
        if overlap and coded(groups * len(times) + coded(times)).max() == len(times) - 1:
            return names
    return ()


def timeline(
    times: np.ndarray,
    periods: Sequence[float],
    wording: Wording,
    zoned: "pd.DatetimeIndex | None" = None,
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each row's position as given, or ``ABSENT``, and its time; ``None`` if nothing changes.

    Args:
        times: Dates, durations or numbers, none of them missing.
        periods: Those of the model's seasons and cycles.
        wording: For the messages.
        zoned: The same dates in their time zone, if they have one; ``times`` is then in UTC.
    """
    order = time_order(times, wording)
    rows = np.arange(len(times)) if order is None else order
    if order is not None:
        times, zoned = times[order], None if zoned is None else zoned[order]
    try:
        if times.dtype.kind == "M":
            absent = calendars.absent_dates(times, periods, zoned)
        elif times.dtype.kind == "m":
            origin = np.datetime64(0, "s")
            absent = calendars.absent_dates(origin + times, periods) - origin
        else:
            absent = calendars.absent_numbers(times, periods)
    except calendars.Uneven as fault:
        first, second = (wording.label(int(row)) for row in rows[fault.row : fault.row + 2])
        if isinstance(fault, calendars.Distant):
            raise ValueError(
                f"{fault}: {first} is followed by {second}. Mend that time if it is mistyped; "
                f"otherwise fit the parts separately, or {wording.ignore}"
            ) from None
        raise ValueError(
            f"a model with a season or cycle needs equally spaced rows, but {fault}: {first} is "
            f"followed by {second}; {wording.regularise}, or {wording.ignore}"
        ) from None
    if not len(absent):
        return None if order is None else (rows, times)
    places = np.searchsorted(times, absent)
    return np.insert(rows, places, ABSENT), np.insert(times, places, absent)


def latest(rows: np.ndarray) -> np.ndarray:
    """``rows`` with each absent one replaced by the last that was given before it."""
    return rows[np.maximum.accumulate(np.where(rows == ABSENT, 0, np.arange(len(rows))))]
