"""Changes to the set of outliers and breaks: small ones with known gains, and large ones to try."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core.linalg import inverse_root, matmul, total
from scorefilt_jax.robust.criterion import Prices
from scorefilt_jax.robust.evidence import Events, Point, Problem
from scorefilt_jax.robust.scales import Shocks

# Changes this many rows apart barely affect each other's gain.
INDEPENDENT = 4
# After this many rows on which two solutions agree, their filters agree too.
FORGOTTEN = 10
# A spike's squared distance is this many times the geometric mean of those so many rows around.
SPIKE, AROUND = 40.0, 7
# Fewer rows than this always hold some that line up.
FEWEST_KEPT = 25
SMALLEST_GAIN = 1e-3
SMALLEST_RESIZING_GAIN = 0.2


def _window(values: Array, before: int, after: int) -> Array:
    """The largest value from ``before`` rows above each row to ``after`` rows below it."""
    others = values.ndim - 1
    return jax.lax.reduce_window(
        values,
        False if values.dtype == bool else -jnp.inf,
        jax.lax.bitwise_or if values.dtype == bool else jax.lax.max,
        (before + after + 1, *(1,) * others),
        (1,) * values.ndim,
        ((before, after), *((0, 0),) * others),
    )


def _neighbours(values: Array, reach: int) -> tuple[Array, Array]:
    """The largest of the ``reach`` values above each row, and of those below it."""
    return _window(values, reach, -1), _window(values, -1, reach)


def _peaks(gains: Array, reach: int) -> Array:
    above, below = _neighbours(gains, reach)
    return (gains > above) & (gains >= below)


class _Shift(NamedTuple):
    """The data estimate a break's shift as η = N⁻¹r, with covariance C = N⁻¹ - size.

    A break of covariance sC has the deviance ηᵀC⁻¹η / (1 + s) + q log(1 + s), which is least at
    1 + s = ηᵀC⁻¹η / q.
    """

    spread: Array  # C
    distance: Array  # ηᵀC⁻¹η
    inflation: Array  # the best 1 + s
    deviance: Array  # at the present size

    @classmethod
    def of(cls, score: Array, precision: Array, size: Array) -> "_Shift":
        eps = jnp.finfo(score.dtype).eps
        root, log_precision = inverse_root(precision)
        white = matmul(root, score)
        # A huge break leaves only rounding error of C, so it shrinks in several moves.
        spread = matmul(root.T, root) - (1 - eps**0.4) * size
        spread_root, log_spread = inverse_root(spread)
        distance = total(matmul(spread_root, matmul(root.T, white)) ** 2)
        inflation = jnp.clip(distance / len(score), 1.0, eps**-0.75)
        return cls(spread, distance, inflation, total(white**2) - log_precision - log_spread)


def _break_move(score: Array, precision: Array, size: Array, price: Array) -> tuple[Array, Array]:
    """The gain of the best change to one break, and its covariance after that change."""
    spread, distance, inflation, now = _Shift.of(score, precision, size)
    now += jnp.where(size[0, 0] > 0, price, 0.0)
    best = distance / inflation + len(score) * jnp.log(inflation) + price + SMALLEST_RESIZING_GAIN
    return now - jnp.minimum(best, distance), jnp.where(best < distance, inflation - 1, 0) * spread


def best_sizes(point: Point) -> Array:
    """The covariance that suits each of the breaks that there are, given all the others."""
    sizes, present = point.events.sizes, point.events.breaks[..., None, None]
    # Elsewhere the precision may be singular, and its derivative NaN.
    precisions = jnp.where(present, point.precisions, jnp.eye(sizes.shape[-1], dtype=sizes.dtype))
    shifts = jax.vmap(jax.vmap(_Shift.of))(point.scores, precisions, sizes)
    growth = (shifts.inflation - 1)[..., None, None]
    return jnp.where(present & (growth > 0), growth * shifts.spread, sizes)


def flip(
    problem: Problem, point: Point, prices: Prices, allowed: Array, only_best: Array
) -> tuple[Events, Array]:
    """Make the changes that lower the objective most in their neighbourhood.

    ``allowed`` (n, 1 + kinds) says which flags and breaks may change. Returns the new events and
    which of those changed.
    """
    outliers, breaks = point.events.outliers, point.events.breaks
    excess = point.distances + point.spreads - prices.outliers
    each = jax.vmap(jax.vmap(_break_move, (0, 0, 0, None)), (0, 0, 0, None))
    break_gains, sizes = each(point.scores, point.precisions, point.events.sizes, prices.breaks)
    gains = jnp.concatenate([jnp.where(outliers, -excess, excess)[:, None], break_gains], axis=1)
    gains = jnp.where(allowed & (gains > SMALLEST_GAIN) & jnp.isfinite(gains), gains, 0.0)
    if problem.spacing > 1 and breaks.size:

        def among_rivals(values: Array) -> Array:
            return jnp.max(jnp.where(problem.rivals, values[:, None], 0.0), axis=2)

        # A break that is already there outranks any new one.
        claims = among_rivals(jnp.where(breaks, jnp.inf, gains[:, 1:]))
        above, below = _neighbours(claims, problem.spacing - 1)
        spaced = jnp.where((gains[:, 1:] > above) & (gains[:, 1:] >= below), gains[:, 1:], 0.0)
        gains = jnp.concatenate([gains[:, :1], jnp.where(breaks, gains[:, 1:], spaced)], axis=1)
    best = jnp.max(gains, axis=1)
    rows = jnp.where(
        only_best, jnp.arange(len(best)) == jnp.argmax(best), _peaks(best, INDEPENDENT)
    )
    changed = (rows & (best > 0))[:, None] & (
        jnp.arange(gains.shape[1]) == jnp.argmax(gains, axis=1)[:, None]
    )
    sizes = jnp.where(changed[:, 1:, None, None], sizes, point.events.sizes)
    return Events(outliers ^ changed[:, 0], sizes), changed


def edges(problem: Problem, point: Point, shocks: Shocks, price: Array) -> Array:
    """The steps (n,) into or out of a lively period that would be breaks on its quieter side."""
    scales, revealed = point.scales, shocks.revealed[:, 0]
    sizes = jnp.maximum(shocks.sizes[:, 0] * jnp.exp(-scales.quiet), 1.0)
    gains = revealed * (sizes - 1 - jnp.log(sizes))
    seen, reach = jnp.cumsum(problem.widths > 0), max(problem.spacing - 1, 1)
    # Near an end one side says nothing.
    judged = (seen > FORGOTTEN) & (seen <= problem.n_observed - FORGOTTEN) & ~point.events.outliers
    judged &= jnp.any(scales.logs[:, 0] != 0) & ~scales.is_erratic & (len(problem.directions) > 0)
    # A step that is below the root mean square of all changes nothing that matters.
    judged &= shocks.sizes[:, 0] > jnp.mean(jnp.exp(scales.logs[:, 0]), where=problem.widths > 0)
    broken = jnp.any(point.events.breaks, axis=1)
    claims = jnp.where(broken, jnp.inf, jnp.where(judged, gains, 0.0))
    return _peaks(claims, reach) & (claims > price) & ~broken


def trim(problem: Problem, point: Point, share: Array, least: Array) -> Events:
    """Flag the ``share`` of rows furthest from their predictions, if past ``least``; no breaks.

    A share under a half is raised to a fifth more rows than are flagged already.
    """
    judged = (point.distances > 0) & jnp.isfinite(point.spreads)
    distances = jnp.where(judged, point.distances / problem.widths, 0.0)
    n = problem.n_observed
    wanted = jnp.maximum(share * n, 1.2 * jnp.sum(point.events.outliers) * (share < 0.5))
    count = jnp.minimum(wanted, jnp.maximum(n - FEWEST_KEPT, 0.45 * n))
    kept = len(distances) - 1 - jnp.floor(count).astype(int)
    outliers = (distances > jnp.sort(distances)[kept]) & (point.distances > least)
    return Events(outliers, jnp.zeros_like(point.events.sizes))


def one_side(problem: Problem, residuals: Array) -> Events:
    """Flag the rows on the side to which the ``residuals`` (n, p) of a fit to all are skewed."""
    sizes = jnp.sqrt(jnp.mean(residuals**2, axis=0))
    residuals /= jnp.where(sizes > 0, sizes, 1.0)
    skew = jnp.sum(residuals * jnp.sum(residuals**2, axis=1, keepdims=True), axis=0)
    return problem.no_events()._replace(outliers=jnp.sum(residuals * skew, axis=1) > 0)


def despike(point: Point) -> Events:
    """Also flag each row that stands far out from the rows around it, whatever their scale."""
    judged = (point.distances > 0) & jnp.isfinite(point.spreads)
    logs = jnp.log(jnp.where(judged, point.distances, 1.0))
    sums, counts = (
        jax.lax.reduce_window(values, 0.0, jax.lax.add, (2 * AROUND + 1,), (1,), "SAME")
        for values in (logs, judged.astype(logs.dtype))
    )
    flagged = point.events.outliers
    peaks = _peaks(jnp.where(judged & ~flagged, logs, -jnp.inf), 2)
    spikes = peaks & (logs > sums / counts + jnp.log(SPIKE))
    return point.events._replace(outliers=flagged | spikes)


def _trouble(events: Events) -> Array:
    """Breaks, and flags with another close by: where a search is likely to have gone wrong."""
    close = jnp.logical_or(*_neighbours(events.outliers, 2))
    return (events.outliers & close) | jnp.any(events.breaks, axis=1)


def widen(problem: Problem, events: Events) -> Events:
    """Flag all around each troubled place, so that rows return from the outside inwards."""
    around = _window(_trouble(events), INDEPENDENT, INDEPENDENT) & (problem.widths > 0)
    return Events(events.outliers | around, jnp.zeros_like(events.sizes))


def clear(events: Events) -> Events:
    """Keep only the isolated flags, so that breaks have the first claim on the rest."""
    return Events(events.outliers & ~_trouble(events), jnp.zeros_like(events.sizes))


def cross(problem: Problem, ours: Events, theirs: Events, saving: Array) -> Events:
    """In each stretch where two solutions at the same parameters differ, take the better.

    ``saving`` (n,) is how much less each row costs in theirs. A long series has many hard places,
    and no single start gets them all right.
    """
    differ = (ours.outliers != theirs.outliers) | jnp.any(ours.breaks != theirs.breaks, axis=1)
    opens = differ & ~_neighbours(differ, max(FORGOTTEN, problem.spacing))[0]
    stretch = jnp.maximum(jnp.cumsum(opens), 1) - 1
    take = (jax.ops.segment_sum(saving, stretch, len(saving)) > SMALLEST_GAIN)[stretch]
    return Events(
        jnp.where(take, theirs.outliers, ours.outliers),
        jnp.where(take[:, None, None, None], theirs.sizes, ours.sizes),
    )
