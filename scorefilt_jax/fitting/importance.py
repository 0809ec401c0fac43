"""Adaptive importance sampling of a posterior, in free coordinates.

A fixed set of points is laid out around the estimate, by its covariance. Each is weighed by its
likelihood and prior. The points are then laid out again by their weighted mean and covariance
(Cappé and others, 2008). Nothing is random, and the result moves smoothly with the data.
"""

import functools
import math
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
# The widest, if no likelihood can rule a point out.
_UNWEIGHED = 1.0
# The search from a bound: the log at which it ends, beyond any units, and its fewest parts.
_HIGHEST, _PARTS = 80.0, 200
# The scale of the points' logistic law, whose tails are heavier than a normal posterior's.
_LOGISTIC_SCALE = 0.62
# Weights are flattened until they are worth this share of the points: while adapting, and at last.
_ADAPTING_SHARE, _LAST_SHARE = 0.25, 0.1
# A weight below this share of an even one counts as none.
_NEGLIGIBLE = 1e-3

# From a row for each point to their log-likelihoods.
Evaluate = Callable[[Numbers], Numbers]


class Start(NamedTuple):
    """An estimate and its covariance, which says little or nothing of a coordinate that is flat."""

    estimate: Numbers
    covariance: Numbers
    is_flat: Numbers
    prior: Reference

    @classmethod
    def of(cls, estimate: Numbers, covariance: Numbers, is_lost: Numbers, prior: Reference) -> Self:
        """The coordinates that have no standard error are ``is_lost``."""
        xp, variances = numbers(), covariance.diagonal()
        is_lost = is_lost | ~(variances > 0)
        is_flat = is_lost | (~prior.is_real & (variances > _WIDEST**2))
        estimate = xp.where(is_flat, host.constant(estimate), estimate)
        return cls(estimate, xp.where(is_lost | is_lost[:, None], 0.0, covariance), is_flat, prior)

    def within(self, deviation: float) -> Numbers:
        """The covariance, once a normal prior has kept every log and logit within about this."""
        xp, identity = numbers(), np.eye(len(self.estimate))
        scaled = self.covariance * ~self.prior.is_real / deviation**2
        covariance = xp.linalg.solve(identity + scaled, self.covariance)
        return (covariance + covariance.T) / 2


def normal(start: Start, count: int) -> Numbers:
    """Points of equal weight from the normal approximation, which holds any value at a bound."""
    xp, is_held = numbers(), start.covariance.diagonal() == 0
    root = _root(start.within(_UNWEIGHED) + xp.diag(1.0 * is_held))
    return start.estimate + _unit_points(count, len(root))[0] @ root.T * ~is_held


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def sample(evaluate: Evaluate, start: Start, count: int, rounds: int) -> tuple[Numbers, Numbers]:
    """The points that were evaluated last, and their weights."""
    xp, size = numbers(), len(start.estimate)
    units, log_chances = _unit_points(count, size)[1:]

    def adapted(turn: int, state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        mean, covariance = state[:2]
        points = mean + units @ _root(covariance).T
        logs = evaluate(points) + start.prior.log_density(points, start.estimate) - log_chances
        least = count * xp.where(turn < rounds - 1, _ADAPTING_SHARE, _LAST_SHARE)
        # Where points are few for so many parameters, their weights are mostly noise.
        weights = _tempered(logs, xp.maximum(least, min(size, 0.75 * count)))
        mean = weights @ points
        spread = (points - mean).T * weights @ (points - mean)
        # Few points cannot show a covariance by themselves.
        trust = 1 / (1 + size * xp.sum(weights**2))
        return mean, trust * spread + (1 - trust) * covariance, points, weights

    moves, deviations = host.constant(_off_bounds(evaluate, start, count))
    first = start.estimate + moves, start.within(_WIDEST) + xp.diag(deviations**2)
    points, weights = _repeated(adapted, (*first, xp.zeros(units.shape), xp.zeros(count)), rounds)[
        2:
    ]
    weights = xp.where(weights > _NEGLIGIBLE / count, weights - _NEGLIGIBLE / count, 0.0)
    return points, weights / xp.sum(weights)


def _off_bounds(evaluate: Evaluate, start: Start, count: int) -> tuple[Numbers, Numbers]:
    """How far the posterior of each flat coordinate lies from its estimate, and its spread.

    A search finds where the log-likelihood has fallen by 1 on the way in from the bound. If it
    falls in proportion to a variance, the log of that lies lower by about 1 / rate, give or take as
    much, for the rate at which the prior rises.
    """
    xp, (estimate, _, is_flat, prior) = numbers(), host.constant(start)
    rates, size = prior.rise + prior.fall, len(estimate)
    sides = xp.where((prior.fall > 0) & (estimate > 0), -1.0, 1.0)
    widths = 1 / xp.where(rates > 0, rates, 1 / _WIDEST)
    reach = widths + (rates > 0) * xp.abs(estimate) + (prior.rise > 0) * _HIGHEST
    order, passes = xp.argsort(~is_flat), math.ceil(math.log(_PARTS, count - 1))

    def narrowed(turn: int, state: tuple[Numbers, ...]) -> tuple[Numbers, ...]:
        (near, far, found, top), place = state, order[turn // passes]
        grid = near[place] + (far[place] - near[place]) * np.linspace(0, 1, count)
        moved = np.arange(size) == place
        logs = host.constant(evaluate(estimate + grid[:, None] * sides * moved))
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


def _tempered(logs: Numbers, least: Numbers) -> Numbers:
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
