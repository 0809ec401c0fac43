"""What an outlier and a break cost, in units of deviance.

The default criterion is -2 log of the joint probability of the data, of which rows are bad and
of where the breaks are, with a uniform prior on the rate of each.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from scorefilt_jax.robust.evidence import Events, Point, Problem, repeat_deviances

# A typical outlier lies this many standard deviations from its prediction.
TYPICAL_SHIFT = 7.0
# The likelihood pays for the size of a break; this pays for fitting that size.
BREAK_SIZE_COST = 2.0
# -2 log of the chance that a run of outliers goes on.
REPEAT_COST = 2.0


class Prices(NamedTuple):
    """The penalty (n,) for flagging each row, and the penalty for each break."""

    outliers: Array
    breaks: Array

    def of_rows(self, events: Events) -> Array:
        flags = jnp.where(events.outliers, self.outliers, 0.0)
        return flags + self.breaks * jnp.sum(events.breaks, axis=1)

    def objective(self, point: Point) -> Array:
        return point.deviance + jnp.sum(self.of_rows(point.events))


def outlier_cost(width: Array | int) -> Array:
    """The mean deviance of an outlier with ``width`` coordinates, over its reference log det 2πV.

    Its covariance is τ²V, with τ² = 1 + TYPICAL_SHIFT² / width, which gives width (1 + log τ²).
    """
    return width * (1 + jnp.log1p(TYPICAL_SHIFT**2 / jnp.maximum(width, 1)))


def row_reference(problem: Problem, spreads: Array) -> Array:
    """The c of each row's penalty λ² + c. A partly missing row pays for its observed part."""
    return spreads + outlier_cost(problem.widths) - outlier_cost(problem.y.shape[1])


def _counts(problem: Problem, events: Events) -> tuple[Array, Array]:
    dtype = problem.y.dtype
    return jnp.sum(events.outliers, dtype=dtype), jnp.sum(events.breaks, dtype=dtype)


def _naming_cost(chosen: Array, places: Array) -> Array:
    """Twice the log of the number of ways to choose, by Stirling's series."""
    sizes = jnp.stack([places, chosen, places - chosen, jnp.zeros_like(places)]) + 1
    factorials = (sizes - 0.5) * jnp.log(sizes) + 1 / (12 * sizes)
    return 2 * jnp.tensordot(jnp.array([1, -1, -1, 1], sizes.dtype), factorials, 1)


def _marginal_cost(chosen: Array, places: Array) -> Array:
    return 2 * jnp.log(jnp.maximum((places - chosen) / jnp.maximum(chosen, 1), 1.0))


def going_rates(problem: Problem, events: Events) -> tuple[Array, Array]:
    """The λ² and the price of a break at which the objective is tangent to the criterion."""
    flags, breaks = _counts(problem, events)
    n = problem.n_observed
    return (
        outlier_cost(problem.y.shape[1]) + _marginal_cost(flags, n),
        BREAK_SIZE_COST + _marginal_cost(breaks, n * len(problem.directions)),
    )


def run_savings(problem: Problem, point: Point, reference: Array) -> Array:
    """What each flagged row saves (n,) by repeating the shift above it; zero if that is no help.

    Without this, a run of outliers with one cause would look dearer than a break.
    """
    fresh = reference + outlier_cost(problem.y.shape[1])
    saving = fresh - repeat_deviances(problem, point) - REPEAT_COST
    return jnp.where(saving > 0, saving, 0.0)


class Charges(NamedTuple):
    """What each criterion adds to ``unit_free_deviance``.

    ``given`` is the default criterion with a given λ² for each flag. ``bic`` is Schwarz's,
    counting one parameter for each flagged row and each break.
    """

    default: Array
    given: Array
    bic: Array


def charges(problem: Problem, events: Events, savings: Array, penalty: Array) -> Charges:
    flags, breaks = _counts(problem, events)
    n = problem.n_observed
    # A row that continues a run needs no naming.
    named = jnp.stack([flags - jnp.sum(savings > 0), breaks])
    naming = _naming_cost(named, jnp.stack([n, n * len(problem.directions)]))
    common = breaks * BREAK_SIZE_COST + naming[1] - jnp.sum(savings)
    return Charges(
        common + flags * outlier_cost(problem.y.shape[1]) + naming[0],
        common + flags * penalty,
        (flags + breaks) * jnp.log(n),
    )


def unit_free_deviance(point: Point, reference: Array) -> Array:
    """The deviance, with each flagged row's reference in place of its own term."""
    return point.deviance + jnp.sum(jnp.where(point.events.outliers, reference, 0.0))


def is_crowded(problem: Problem, events: Events) -> Array:
    """Whether half the rows are flagged, so that good and bad can no longer be told apart."""
    return 2 * jnp.sum(events.outliers) >= problem.n_observed
