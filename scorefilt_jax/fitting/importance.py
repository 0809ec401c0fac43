"""Adaptive importance sampling of a posterior, in free coordinates.

A fixed set of points is laid out around the estimate, by its covariance. Each is weighed by its
likelihood and prior. The points are then laid out again by their weighted mean and covariance
(Cappé and others, 2008). Nothing is random, and the result moves smoothly with the data.
"""

import functools
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple, Self

import jax
import numpy as np

from scorefilt_jax._backend import host
from scorefilt_jax._backend.host import Numbers, numbers
from scorefilt_jax._backend.jaxprs import is_tracing
from scorefilt_jax._core.trees import Tree
from scorefilt_jax.fitting.reference import Reference

# A free coordinate whose standard error is above this is too near a bound for it to mean anything.
_WIDEST = 2.0
# The search from a bound: how far it goes in a log, and the fewest parts into which it cuts that.
_REACH, _PARTS = 48.0, 48
# The scale of the points' logistic law, whose tails are heavier than a normal posterior's.
_LOGISTIC_SCALE = 0.62
# Weights are flattened until they are worth this share of the points: while adapting, and at last.
_ADAPTING_SHARE, _LAST_SHARE = 0.25, 0.1
# A weight below this share of an even one counts as none.
_NEGLIGIBLE = 1e-3

# From a row for each point to what the caller makes of them, and their log-likelihoods.
Evaluate = Callable[[Numbers], tuple[Tree, Numbers]]


class Start(NamedTuple):
    """An estimate and its covariance, which is zero for the coordinates that it says nothing of."""

    estimate: Numbers
    covariance: Numbers
    is_flat: Numbers
    prior: Reference

    @classmethod
    def of(cls, estimate: Numbers, covariance: Numbers, is_flat: Numbers, prior: Reference) -> Self:
        xp, variances = numbers(), covariance.diagonal()
        is_flat = is_flat | ~(variances > 0) | (~prior.is_real & (variances > _WIDEST**2))
        estimate = xp.where(is_flat, host.constant(estimate), estimate)
        return cls(estimate, xp.where(is_flat | is_flat[:, None], 0.0, covariance), is_flat, prior)


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def sample(evaluate: Evaluate[Tree], start: Start, count: int, rounds: int) -> tuple[Tree, Numbers]:
    """What ``evaluate`` makes of the last round's points, and their weights.

    Without rounds they are those of the normal approximation, and flat coordinates are held.
    """
    xp, size = numbers(), len(start.estimate)
    normals, units, log_chances = _unit_points(count, size)
    if not rounds:
        moves = normals @ _root(start.covariance + xp.diag(1.0 * start.is_flat)).T
        return evaluate(start.estimate + moves * ~start.is_flat)[0], xp.full(count, 1 / count)

    def weighed(mean: Numbers, covariance: Numbers, share: float) -> tuple[Tree, Numbers, Numbers]:
        points = mean + units @ _root(covariance).T
        made, logs = evaluate(points)
        logs = logs + start.prior.log_density(points, start.estimate) - log_chances
        return made, points, _tempered(logs, share * count)

    def adapted(_: int, moments: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
        points, weights = weighed(*moments, _ADAPTING_SHARE)[1:]
        mean = weights @ points
        spread = (points - mean).T * weights @ (points - mean)
        # Few points cannot show a covariance by themselves.
        trust = 1 / (1 + size * xp.sum(weights**2))
        return mean, trust * spread + (1 - trust) * moments[1]

    moves, deviations = host.constant(_off_bounds(evaluate, start, count))
    moments = start.estimate + moves, start.covariance + xp.diag(deviations**2)
    made, _, weights = weighed(*_repeated(adapted, moments, rounds - 1), _LAST_SHARE)
    weights = xp.where(weights > _NEGLIGIBLE / count, weights - _NEGLIGIBLE / count, 0.0)
    return made, weights / xp.sum(weights)


def _off_bounds(evaluate: Evaluate[Tree], start: Start, count: int) -> tuple[Numbers, Numbers]:
    """How far the posterior of each flat coordinate lies from its estimate, and its spread.

    A search finds where the log-likelihood has fallen by 1 on the way in from the bound. If it
    falls in proportion to a variance, the log of that lies lower by about 1 / rate, give or take as
    much, for the rate at which the prior rises.
    """
    xp, (estimate, _, is_flat, prior) = numbers(), host.constant(start)
    rates, size = prior.rise + prior.fall, len(estimate)
    sides = xp.where((prior.fall > 0) & (estimate > 0), -1.0, 1.0)
    widths = 1 / xp.where(rates > 0, rates, 1 / _WIDEST)
    reach = xp.where(prior.rise > 0, _REACH, widths + (prior.fall > 0) * xp.abs(estimate))
    order, passes = xp.argsort(~is_flat), 1 if count > _PARTS else 2

    def narrowed(turn: int, state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        (near, far, found, top), place = state, order[turn // passes]
        grid = near[place] + (far[place] - near[place]) * np.linspace(0, 1, count)
        moved = np.arange(size) == place
        logs = host.constant(evaluate(estimate + grid[:, None] * sides * moved)[1])
        top = xp.where(turn % passes == 0, logs[0], top)
        falls = xp.log(xp.clip(xp.where(xp.isfinite(logs), top - logs, np.inf), 1e-9, 1e9))
        end = xp.maximum(xp.argmax((falls > 0) | (np.arange(count) == count - 1)), 1)
        share = xp.where(falls[end] > 0, falls[end] / (falls[end] - falls[end - 1]), 0.0)
        new = grid[end - 1], grid[end], grid[end] - share * grid[1] + share * grid[0]
        return *(xp.where(moved, *pair) for pair in zip(new, (near, far, found), strict=True)), top

    first = 0 * reach, reach, 0 * reach, xp.zeros(())
    distances = _repeated(narrowed, first, passes * xp.sum(is_flat))[2]
    deviations = xp.minimum(distances, widths)
    return sides * (distances - deviations), deviations


def _repeated(step: Callable[[int, Tree], Tree], state: Tree, times: Numbers) -> Tree:
    if is_tracing():
        return jax.lax.fori_loop(0, times, step, state)
    for turn in range(times):
        state = step(turn, state)
    return state


def _tempered(logs: Numbers, least: float) -> Numbers:
    """Weights from their logs, raised to a power that leaves an effective ``least`` of them."""
    xp, powers = numbers(), 0.5 ** np.arange(12)
    is_finite = xp.isfinite(logs)
    top = host.constant(xp.max(xp.where(is_finite, logs, -np.inf)))
    weights = is_finite * xp.exp(powers[:, None] * xp.where(is_finite, logs - top, 0.0))
    weights = weights / xp.sum(weights, axis=1, keepdims=True)
    # A blend of two neighbouring powers moves smoothly with the data.
    effective = 1 / xp.sum(weights**2, axis=1)
    short = xp.clip((least - effective[:-1]) / xp.maximum(xp.diff(effective), 1e-6), 0, 1)
    return weights[0] + short @ xp.diff(weights, axis=0)


def _root(covariance: Numbers) -> Numbers:
    """A triangular factor, even of one that rounding or a sandwich has left singular."""
    xp, deviations = numbers(), covariance.diagonal() ** 0.5
    correlations = covariance / deviations / deviations[:, None]
    least = xp.linalg.eigvalsh(host.constant(correlations))[0]
    ridge = xp.maximum(xp.finfo(correlations.dtype).eps ** 0.5 - 2 * least, 0.0)
    return deviations[:, None] * xp.linalg.cholesky(correlations + ridge * np.eye(len(deviations)))


@functools.cache
def _unit_points(count: int, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A symmetric Latin hypercube: as normal points, as logistic ones, and their log density."""
    half = np.random.RandomState(0).normal(size=(count // 2, size))
    levels = (np.arange(count) + 0.5) / count
    quantiles = np.array(list(map(NormalDist().inv_cdf, levels)))
    for _ in range(8):
        # Iman and Conover's method takes the correlations out.
        left, _, right = np.linalg.svd(half, full_matrices=False)
        half = left @ right
        ranks = np.concatenate([half, -half]).argsort(axis=0).argsort(axis=0)
        half = quantiles[ranks[: count // 2]]
    levels = levels[ranks]
    logistic = _LOGISTIC_SCALE * np.log(levels / (1 - levels))
    return quantiles[ranks] / quantiles.std(), logistic, np.log(levels * (1 - levels)).sum(axis=1)
