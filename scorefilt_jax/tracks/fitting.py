"""From a raw export to cleaned tracks."""

import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from scorefilt_jax._core.status import ConvergenceWarning
from scorefilt_jax.robust import DoubtWarning
from scorefilt_jax.tracks import factors, smoothing
from scorefilt_jax.tracks.animal import Animal, with_likely_devices
from scorefilt_jax.tracks.errors import Errors
from scorefilt_jax.tracks.fixes import Fixes
from scorefilt_jax.tracks.reading import read_export
from scorefilt_jax.tracks.result import Tracks
from scorefilt_jax.tracks.tables import tabulate

FEWEST_FIXES = 10
MAX_FIXES_OF_AN_ANIMAL = 1_000_000
MAX_REGULAR_POSITIONS = 2_000_000


def fit(
    data: Any,
    columns: Mapping[str, str | None] | None = None,
    *,
    robust: bool = True,
    model: Literal["ctcrw", "dcrw"] = "ctcrw",
    step: Any = None,
    top_speed: float | None = None,
    error_factors: factors.Choices = None,
    crs: str | int | None = None,
    date_order: str | None = None,
    time_unit: str | None = None,
    progress: bool = False,
    **reading: Any,
) -> Tracks:
    """Find the outliers in animal tracks, and smooth the tracks.

    Each animal is projected onto a plane of its own and gets its own movement; all share the
    factors on their stated errors. One that cannot be fitted does not affect the others.

    Args:
        data: A pandas DataFrame, or the path of a CSV, TSV, Parquet, xlsx or GPX file.
        columns: Column names by role, for those that are not recognised: ``id``, ``time``,
            ``clock``, ``lon``, ``lat``, ``quality``, ``semi_major``, ``semi_minor``,
            ``orientation``, ``error``, ``sd_east``, ``sd_north``, ``dop``, ``satellites``,
            ``sensor``, ``visible``, ``marked`` and ``keep``. ``None`` for a role sets a
            recognised column aside.
        robust: If false, make the classical fit: Gaussian movement, and no fix is flagged.
        model: ``"ctcrw"`` uses every fix at its own time and with its own error. ``"dcrw"``
            rounds times to ``step``, keeps a fix for each, and gives all the same error.
        step: A duration such as ``"6h"``, to get positions at its multiples as well.
        top_speed: The most that these animals can do, in km/h. A fix that is out of reach of both
            its neighbours is flagged. By default the speeds in the file set it.
        error_factors: Hold the factor on the stated errors at a number, or keep it between two; or
            a dict of those by source, such as ``{"class B": (0.5, 2)}``.
        crs: The coordinate system of the ``lon`` and ``lat`` columns, such as ``"EPSG:32633"``,
            if they are not WGS84 degrees. Results are in WGS84 degrees either way.
        date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, where the dates do not tell.
        time_unit: What a time column of numbers counts; see ``io.Table.times``.
        progress: Whether to show a progress bar.
        **reading: ``encoding``, ``decimal`` and ``sheet``, as in ``io.read_table``.

    Returns:
        A row for every row of ``data``, a summary of each animal, and the fits. A
        ``ConvergenceWarning`` reports animals that have no fit, and a ``DoubtWarning`` those
        whose fit is in doubt.

    Raises:
        ValueError: If the table cannot be understood, or no animal can be fitted.
    """
    if model not in ("ctcrw", "dcrw"):
        raise ValueError(f"model must be 'ctcrw' or 'dcrw', but it is {model!r}")
    step = None if step is None else _duration(step)
    if model == "dcrw" and step is None:
        raise ValueError("the DCRW needs a regular grid, so give a step such as 12h")
    if top_speed is not None and not 0 < top_speed < np.inf:
        raise ValueError(f"top_speed must be a positive number of km/h, but it is {top_speed!r}")
    if top_speed is not None and not robust:
        raise ValueError("the classical fit flags nothing, so it takes no top speed")
    if model == "dcrw" and error_factors is not None:
        raise ValueError("the DCRW does not use the stated errors, so it takes no error factors")
    fixes, errors, roles = read_export(data, columns, crs, date_order, time_unit, **reading)
    animals, failures = _group(fixes, errors)
    if step is not None:
        _check_grid(list(animals.values()), step)
    results: list[smoothing.Smoothed | str] = []
    if animals and model == "dcrw":
        results = smoothing.on_a_grid(list(animals.values()), step, robust, top_speed, progress)
    elif animals:
        results = smoothing.in_continuous_time(
            list(animals.values()), robust, top_speed, error_factors, progress
        )
    outcomes = dict(zip(animals, results, strict=True))
    failures |= {name: why for name, why in outcomes.items() if isinstance(why, str)}
    fitted = {
        name: (animals[name], found)
        for name, found in outcomes.items()
        if not isinstance(found, str)
    }
    if failures:
        name, why = next(iter(failures.items()))
        first = f"{name!r}: {why}" if name else why
        if not fitted:
            raise ValueError(f"no animal could be fitted; {first}")
        message = f"{len(failures)} of {len(failures) + len(fitted)} animals have no fit; {first}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    if doubted := [name for name, (_, found) in fitted.items() if found.doubt]:
        message = f"{len(doubted)} of {len(fitted)} animals' fits are in doubt; {doubted[0]!r}"
        words = f"{message} converged, but {fitted[doubted[0]][1].doubt}"
        warnings.warn(words, DoubtWarning, stacklevel=2)
    index = data.index if isinstance(data, pd.DataFrame) else None
    return tabulate(fixes, fitted, failures, step, roles, index)


def _duration(step: Any) -> np.timedelta64:
    try:
        text = step.strip().lower().replace("d", "D") if isinstance(step, str) else None
        duration = pd.Timedelta(text or step) if not str(step).replace(".", "").isdigit() else None
    except (ValueError, TypeError):
        duration = None
    if duration is None or not duration >= pd.Timedelta(milliseconds=1):
        raise ValueError(f"step must be a duration such as 30min, 6h or 1d, but it is {step!r}")
    return duration.to_timedelta64().astype("timedelta64[us]")


def _group(fixes: Fixes, errors: Errors) -> tuple[dict[str, Animal], dict[str, str]]:
    """The animals that can be fitted, and why each of the others cannot."""
    usable, failures, groups = {}, {}, fixes.rows_by_animal()
    for name, all_rows in groups.items():
        if name == "" and len(groups) > 1:
            continue
        rows = all_rows[fixes.unused[all_rows] == ""]
        if len(rows) < FEWEST_FIXES:
            failures[name] = f"{len(rows)} usable fixes are too few; it takes {FEWEST_FIXES}"
            if len(rows) < len(all_rows):
                reasons = pd.Series(fixes.unused[np.setdiff1d(all_rows, rows)])
                failures[name] += f" (others: {reasons.mode()[0]})"
        elif len(rows) > MAX_FIXES_OF_AN_ANIMAL:
            failures[name] = f"over {MAX_FIXES_OF_AN_ANIMAL:,} fixes; split the track"
        elif fixes.time[rows].min() == fixes.time[rows].max():
            failures[name] = "all fixes have the same time"
        elif np.ptp(fixes.lon[rows]) == 0 and np.ptp(fixes.lat[rows]) == 0:
            failures[name] = "all fixes have the same position"
        else:
            usable[name] = rows
    errors = with_likely_devices(fixes, errors, list(usable.values()))
    return {name: Animal.of(fixes, errors, rows) for name, rows in usable.items()}, failures


def _check_grid(animals: list[Animal], step: np.timedelta64) -> None:
    count = sum((animal.time[-1] - animal.time[0]) // step + 1 for animal in animals)
    if count > MAX_REGULAR_POSITIONS:
        raise ValueError(
            f"this step gives {count:,} positions, over the limit of {MAX_REGULAR_POSITIONS:,}; "
            "take a longer one"
        )
