"""Quantiles and means of simulated paths, which have the axes (paths, steps, columns)."""

import numpy as np


def quantile(paths: np.ndarray, probability: float) -> np.ndarray:
    """A path that has diverged to NaN counts against the interval, on both sides."""
    if probability == 0.5:
        return np.nanquantile(paths, 0.5, axis=0, method="inverted_cdf")
    worst = np.where(np.isnan(paths), np.copysign(np.inf, probability - 0.5), paths)
    return np.quantile(worst, probability, axis=0, method="inverted_cdf")


def refined(
    paths: np.ndarray, probability: float, rough: np.ndarray, reached: np.ndarray
) -> np.ndarray:
    """``quantile`` with less noise, given the probability that ``rough`` has ``reached``."""
    ranks = np.ceil(len(paths) * (2 * probability - np.nan_to_num(reached))).astype(int) - 1
    ranks = np.clip(ranks, 0, len(paths) - 1)[None]
    moved = np.take_along_axis(np.sort(paths, axis=0), ranks, axis=0)[0]
    return np.where(np.isfinite(paths).all(axis=0) & np.isfinite(reached), moved, rough)


def settles(paths: np.ndarray, from_zero: bool = False) -> np.ndarray:
    """Whether an average of the paths means anything, at each step and all before it.

    The largest deviation's share of their sum goes to zero exactly when the mean is finite. Here
    it must be below 2/√paths, which also keeps any one path from steering the average. Counts have
    a natural origin, so they are measured ``from_zero`` rather than from the median.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        sizes = np.abs(paths - (0 if from_zero else np.median(paths, axis=0)))
        largest = sizes.max(axis=0)
        calm = np.isfinite(largest) & (largest <= 2 * sizes.sum(axis=0) / np.sqrt(len(paths)))
    return np.logical_and.accumulate(calm, axis=0)


def average(paths: np.ndarray, from_zero: bool) -> tuple[np.ndarray, np.ndarray]:
    """The mean and its Monte Carlo standard error, or NaN where the paths do not settle."""
    calm = settles(paths, from_zero)
    # Measuring from one path keeps the mean of identical values exact.
    first = np.where(calm, paths[0], np.nan)
    deviations = paths - first
    return first + deviations.mean(axis=0), deviations.std(axis=0) / np.sqrt(len(paths))


def unwrapped(angles: np.ndarray, anchor: np.ndarray) -> np.ndarray:
    """The angles within half a turn of each step's mean direction, itself near ``anchor``."""
    centre = anchor + np.angle(np.mean(np.exp(1j * (angles - anchor)), axis=0))
    return centre + np.angle(np.exp(1j * (angles - centre)))
