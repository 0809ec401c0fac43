"""Contaminated series with a known truth, on which the robust estimators are scored."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

PERSISTENCE, STATE_VARIANCE, OBSERVATION_VARIANCE = 0.8, 0.1, 0.4


@dataclass(frozen=True)
class Case:
    y: np.ndarray
    signal: np.ndarray
    outliers: np.ndarray

    def shifted(self, rows: Any, shift: Any) -> "Case":
        y, outliers = self.y.copy(), self.outliers.copy()
        y[rows] += shift
        outliers[rows] = True
        return Case(y, self.signal, outliers)

    def moved(self, path: np.ndarray) -> "Case":
        return Case(self.y + path, self.signal + path, self.outliers)

    def without(self, missing: Any) -> "Case":
        y = np.where(missing, np.nan, self.y)
        return replace(self, y=y, outliers=self.outliers & ~np.isnan(y).all(axis=1))

    def error(self, fitted: Any) -> float:
        """The root mean square distance from the true signal, over all rows."""
        return float(np.sqrt(np.mean(np.sum((fitted - self.signal) ** 2, axis=1))))


def _directions(rng: np.random.Generator, count: int, width: int = 2) -> np.ndarray:
    draws = rng.normal(size=(count, width))
    return draws / np.linalg.norm(draws, axis=1, keepdims=True)


def _observed(rng: np.random.Generator, signal: np.ndarray) -> Case:
    noise = rng.normal(scale=OBSERVATION_VARIANCE**0.5, size=signal.shape)
    return Case(signal + noise, signal, np.zeros(len(signal), bool))


def _walk(pushes: np.ndarray) -> np.ndarray:
    steps = pushes.copy()
    for t in range(1, len(steps)):
        steps[t] += PERSISTENCE * steps[t - 1]
    return steps.cumsum(axis=0)


def _rows(rng: np.random.Generator, n: int, share: float) -> np.ndarray:
    return 1 + rng.choice(n - 1, round(share * n), replace=False)


def _scatter(rng: np.random.Generator, case: Case, share: float = 0.1, length: float = 5) -> Case:
    rows = _rows(rng, len(case.y), share)
    return case.shifted(rows, length * _directions(rng, len(rows), case.y.shape[1]))


def track(rng: np.random.Generator, share: float = 0.1, length: float = 5, n: int = 200) -> Case:
    signal = _walk(rng.normal(scale=STATE_VARIANCE**0.5, size=(n, 2)))
    return _scatter(rng, _observed(rng, signal), share, length)


def cluster(rng: np.random.Generator) -> Case:
    case, rows = track(rng, 0), _rows(rng, 200, 0.1)
    return case.shifted(rows, rng.normal(20, 2, size=(len(rows), 2)) - case.y[rows])


def turn(rng: np.random.Generator, share: float) -> Case:
    push = (np.arange(200) == 100)[:, None] * 5 * _directions(rng, 1)
    return track(rng, share).moved(_walk(push))


def jump(rng: np.random.Generator) -> Case:
    return track(rng).moved((np.arange(200) >= 100)[:, None] * 15 * _directions(rng, 1))


def runs(rng: np.random.Generator) -> Case:
    case = track(rng, 0)
    for first in np.arange(0, 200, 50) + rng.integers(5, 40, 4):
        case = case.shifted(slice(first, first + 5), 8 * _directions(rng, 1))
    return case


def gap(rng: np.random.Generator) -> Case:
    return track(rng, 0.08).without((np.arange(200) // 40 == 2)[:, None])


def partly_missing(rng: np.random.Generator) -> Case:
    missing = np.zeros((200, 2), bool)
    missing[_rows(rng, 200, 0.3), rng.integers(2, size=60)] = True
    return track(rng, length=8).without(missing)


def level(rng: np.random.Generator, width: int, shared: bool = False, period: int = 0) -> Case:
    """Random-walk levels, with a slowly changing seasonal pattern if there is a period."""
    shape = (200, 1 if shared else width)
    signal = rng.normal(scale=STATE_VARIANCE**0.5, size=shape).cumsum(axis=0)
    if period:
        season = rng.normal(scale=0.1, size=shape)
        season[: period - 1] = rng.normal(scale=3, size=(period - 1, shape[1]))
        for t in range(period - 1, 200):
            season[t] -= season[t - period + 1 : t].sum(axis=0)
        signal += season
    return _scatter(rng, _observed(rng, np.broadcast_to(signal, (200, width))))


Design = Callable[[np.random.Generator], Case]

TRACKS: dict[str, Design] = {
    "clean": lambda rng: track(rng, 0),
    "base: 10% shifted by 5": track,
    "20% outliers": lambda rng: track(rng, 0.2),
    "30% outliers": lambda rng: track(rng, 0.3),
    "10% in a cluster": cluster,
    "sharp turn": lambda rng: turn(rng, 0.1),
    "sharp turn, no outliers": lambda rng: turn(rng, 0),
    "first row shifted by 20": lambda rng: track(rng).shifted([0], 20 * _directions(rng, 1)),
    "four runs of 5": runs,
    "one outlier of 1000": lambda rng: track(rng).shifted([77], 1000 * _directions(rng, 1)),
    "40-row gap": gap,
    "30% partly missing": partly_missing,
    "jump of 15": jump,
    "base, n = 50": lambda rng: track(rng, n=50),
    "base, n = 2000": lambda rng: track(rng, n=2000),
}
