"""Fit a movement model to every animal, and say where each was at any time."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from scorefilt_jax import robust
from scorefilt_jax._core.status import ConvergenceWarning, Status
from scorefilt_jax._host import driver, verbs
from scorefilt_jax._host.batch import Batch, take
from scorefilt_jax.kalman import CTCRW, DCRW
from scorefilt_jax.robust.result import without_errors
from scorefilt_jax.tracks.animal import Animal, gaps
from scorefilt_jax.tracks.estimator import Estimate, TrackFit

# The parts of the error are padded to this many, so that most files find their code compiled.
FEWEST_PARTS = 8
# So high that no row is flagged: the robust estimator then gives the classical fit.
NO_FLAGS = 1e12

Positions = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Smoothed:
    """One animal's fit.

    Attributes:
        fit: The fit in the plane.
        places: The row of the fit that holds each of the animal's fixes, or -1 if none does.
        at: The positions (k, 2) and their covariances (k, 2, 2) at times within the track.
    """

    fit: robust.RobustFit
    places: np.ndarray
    at: Callable[[np.ndarray], Positions]


def in_continuous_time(
    animals: list[Animal], is_robust: bool, progress: bool
) -> list[Smoothed | str]:
    """The CTCRW fit of each animal, or why it has none."""
    names = sorted({name for animal in animals for name in animal.parts})
    names += [""] * (FEWEST_PARTS - len(names))
    ys, xs = zip(*((animal.y, animal.inputs(names)) for animal in animals), strict=True)
    batch = Batch.of(verbs.prepare, CTCRW(), ys, xs)
    job = TrackFit(np.asarray(is_robust), np.array(names) != "unknown")
    found = driver.run_many(job, batch.series, progress=progress)
    return [
        batch.errors.get(index) or _continuous_result(animal, names, found, index)
        for index, animal in enumerate(animals)
    ]


def _continuous_result(
    animal: Animal, names: list[str], found: Estimate, index: int
) -> Smoothed | str:
    status, n = Status(int(found.status[index])), len(animal.y)
    if status != Status.CONVERGED:
        return status.message
    model = take(found.model, index)
    own = [names.index(name) for name in sorted(animal.parts)]
    factors = np.asarray(model.observation_variance)[own]
    outliers, mobility, states, covariance = (rows[index, :n] for rows in found[1:5])
    model = model.with_parameters({"observation_variance": factors})
    fit = robust.RobustFit(
        **without_errors(model, animal.y),
        model=model,
        outliers=outliers,
        shifts=np.where(outliers[:, None], animal.y - states[:, :2], 0.0),
        breaks=np.zeros(n, dtype=bool),
        state_shifts=np.zeros((n, 4)),
        fitted=states[:, :2],
        fitted_covariance=covariance[:, :2, :2],
        smoothed=states,
        covariance=covariance,
        log_likelihood=float(found.log_likelihood[index]),
        status=status,
        method="track",
        y=animal.y,
        x=animal.inputs(sorted(animal.parts)) | {"mobility": mobility},
    ).presented()
    return Smoothed(fit, np.arange(n), lambda times: _between_fixes(animal, fit, times))


def _between_fixes(animal: Animal, fit: robust.RobustFit, times: np.ndarray) -> Positions:
    """Smooth again with a missing row at each time, under the mobility of the step it lies in."""
    n = len(animal.y)
    order = np.argsort(np.concatenate([animal.time, times]), kind="stable")
    following = np.minimum(np.searchsorted(animal.time, times, side="right"), n - 1)
    source = np.concatenate([np.arange(n), following])[order]
    y = np.where(((order >= n) | fit.outliers[source])[:, None], np.nan, animal.y[source])
    factors = np.asarray(fit.model.observation_variance)
    errors = fit.x["known_error"] + np.einsum("k,nkij->nij", factors, fit.x["error"])
    x = {
        "gap": gaps(np.concatenate([animal.time, times])[order]),
        "mobility": fit.x["mobility"][source],
        "error": errors[source],
    }
    model = fit.model.with_parameters({"observation_variance": 1.0})
    result = jax.device_get(verbs.smooth(model, y, x))
    rows = np.argsort(order)[n:]
    return result.fitted[rows], result.fitted_covariance[rows]


def on_a_grid(
    animals: list[Animal], step: np.timedelta64, is_robust: bool, progress: bool
) -> list[Smoothed | str]:
    """The DCRW fit of each animal, to the most precise fix nearest each multiple of ``step``."""
    places = [_places(animal, step) for animal in animals]
    ys = [np.full((rows.max() + 1, 2), np.nan) for rows in places]
    for y, rows, animal in zip(ys, places, animals, strict=True):
        y[rows[rows >= 0]] = animal.y[rows >= 0]
    options: dict[str, Any] = {} if is_robust else {"penalty": NO_FLAGS, "breaks": False}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        # The caller reports both by the animal's name.
        warnings.simplefilter("ignore", robust.DoubtWarning)
        fits = robust.fit_many(DCRW(), ys, progress=progress, **options)

    def result(index: int) -> Smoothed:
        fit, first = fits[index], _slots(animals[index].time[:1], step)

        def at(times: np.ndarray) -> Positions:
            rows = _slots(times, step) - first
            return fit.fitted[rows], fit.fitted_covariance[rows]

        return Smoothed(fit, places[index], at)

    return [result(i) if fits.converged[i] else fits[i].message for i in range(len(animals))]


def _slots(times: np.ndarray, step: np.timedelta64) -> np.ndarray:
    return (times - np.datetime64(0, "us") + step / 2) // step


def _places(animal: Animal, step: np.timedelta64) -> np.ndarray:
    slots = _slots(animal.time, step)
    variances = np.trace(animal.known + sum(animal.parts.values()), axis1=1, axis2=2)
    # Rounding keeps the projection's distortion from choosing among fixes of one class.
    order = np.lexsort((np.round(np.log(variances), 1), slots))
    best = order[np.unique(slots[order], return_index=True)[1]]
    places = np.full(len(slots), -1)
    places[best] = slots[best] - slots[0]
    return places
