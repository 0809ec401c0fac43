"""A test for outliers so many that a Gaussian fit takes them for its noise.

It fits noise of two components twice: freely, and held to shapes that ordinary noise can have.
Only if the free fit is far better are the rows of its wider component suspects.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core import linalg, loop
from scorefilt_jax.kalman import passes
from scorefilt_jax.kalman.algebra import diagonal, inverse_root, product
from scorefilt_jax.kalman.starts import previous_observed
from scorefilt_jax.kalman.system import observed_part
from scorefilt_jax.robust import mixture
from scorefilt_jax.robust.evidence import Point, Problem, break_covariance, is_rounded, without_rows
from scorefilt_jax.robust.mixture import Mixture, Series

# The most that one component's variance may exceed the other's: freely, and in ordinary noise.
CONTRAST, ORDINARY_CONTRAST = 1000.0, 10.0
# The same for the distance between their means, over the sum of their standard deviations.
SEPARATION, ORDINARY_SEPARATION = 12.0, 1.6
THINNEST_RING = 100.0
# Of two components whose variances are closer than this, the one with more rows is the good one.
ALIKE = 4.0
# The free fit must win by this much deviance, and by this much more for each value.
MARGIN, MARGIN_PER_VALUE = 12.0, 0.005
NEARLY_HALF, DISAGREEMENT = 0.45, 0.15
CANDIDATES, FEWEST_ROUNDS, ROUNDS, DIRECTIONS = 24, 2, 12, 64
# A mixture is a place in a unit cube. This one is the Gaussian fit itself.
GAUSSIAN = 0.5, 0.0, 0.0, 0.5, 3**-0.5, 0.0


class Trial(NamedTuple):
    """A mixture, its deviance, and each row's log odds for its second component."""

    deviance: Array
    place: Array
    sideways: Array
    log_odds: Array


def _in_noise_units(problem: Problem, point: Point, start: Array, spread: Array) -> Series:
    to_model = problem.coordinates.to_model
    system = to_model(point.vector).system(problem.x).looking_ahead()
    spare = to_model(start).system(problem.x).state_covariance
    y = without_rows(problem.y, point.events.outliers)

    def whitened(y: Array, row: dict) -> tuple[Array, Array]:
        target, observation, noise = observed_part(y, system.matrices(row))
        root = inverse_root(noise)[0]
        return product(root, target), product(root, observation)

    return Series(
        *jax.vmap(whitened)(y, system.per_row()),
        (~jnp.isnan(y)).astype(y.dtype),
        system.replace(initial_mean=point.means[0], initial_covariance=2 * spread),
        jnp.roll(break_covariance(problem.directions, point.events.sizes), -1, axis=0),
        spare.reshape(-1, *spread.shape).mean(axis=0),
    )


def _shape(residuals: Array, seen: Array) -> tuple[Array, Array]:
    """The residuals' correlation, and a standard deviation along their least Gaussian direction."""
    moments = residuals.T @ residuals
    scale = jax.lax.rsqrt(diagonal(moments))
    correlation = moments * scale[:, None] * scale
    if len(scale) == 1:
        return correlation, correlation[0]
    root = inverse_root(correlation)[0]
    whole = jnp.prod(seen, axis=1)
    white = whole[:, None] * (residuals * scale) @ root.T
    directions = white[jnp.nonzero(whole, size=DIRECTIONS)[0]]
    along = white @ directions.T
    second, third, fourth = (jnp.sum(along**k, axis=0) / jnp.sum(whole) for k in (2, 3, 4))
    # Kurtosis less squared skewness is 3 for a Gaussian, and 1 for two points.
    oddness = jnp.abs(jnp.log((fourth / second**2 - third**2 / second**3) / 3))
    best = directions[jnp.argmax(jnp.where(oddness > 0, oddness, 0.0))]
    return correlation, correlation @ root.T @ best * jax.lax.rsqrt(best @ best)


def _contrast(place: Array, sideways: Array) -> Array:
    """The second component's variance over the first's."""
    return CONTRAST ** jnp.where(sideways, 2 * place[1] - 1, place[1])


def _share(place: Array) -> Array:
    return 0.04 + 0.92 * place[0]


def _made_ordinary(place: Array, sideways: Array) -> Array:
    """The nearest mixture that ordinary noise could have."""
    reach = math.log(ORDINARY_CONTRAST, CONTRAST)
    low, high = jnp.where(sideways, jnp.array([1 - reach, 1 + reach]) / 2, jnp.array([0, reach]))
    place = place.at[1].set(jnp.clip(place[1], low, high))
    # A flat top takes a ring, with plenty of rows inside it.
    thinness = jnp.log(4 + 10 * _share(place)) / (place[1] * math.log(CONTRAST))
    separation = math.log(1 + ORDINARY_SEPARATION, 1 + SEPARATION)
    return place.at[2].min(jnp.where(sideways, separation, thinness))


def _mixture(place: Array, sideways: Array, shape: tuple[Array, Array]) -> Mixture:
    """The components share a centre, or lie ``sideways`` and differ along one direction only."""
    share, contrast = _share(place), _contrast(place, sideways)
    thinness = jnp.minimum(contrast, THINNEST_RING) ** place[2]
    scatter = jnp.where(sideways, contrast, contrast / thinness)
    apart = jnp.where(sideways, ((1 + SEPARATION) ** place[2] - 1) * (1 + jnp.sqrt(contrast)), 0.0)
    whole = share + (1 - share) * (contrast + share * apart**2)
    unit = 2 ** (2 * place[3] - 1) / whole

    correlation, direction = shape
    varying = jnp.where(sideways, direction[:, None] * direction, correlation)
    return Mixture(
        jnp.log(jnp.stack([share, 1 - share])),
        (share - jnp.array([1, 0]))[:, None] * apart * jnp.sqrt(unit) * direction,
        correlation - varying + jnp.stack([unit, unit * scatter])[:, None, None] * varying,
        unit * (contrast - scatter) * correlation,
        3 * jnp.stack([place[4] ** 2, unit * jnp.minimum(contrast, 1) * place[5] ** 3]),
    )


def _contest(series: Series, shape: tuple[Array, Array], margin: Array) -> tuple[Trial, Array]:
    """The best free mixture, and the deviance of the best ordinary one of its kind.

    The cross-entropy method searches the centred kind, the sideways kind, then the ordinary. Its
    draws are fixed. A search stops early once it is unlikely to change the verdict.
    """
    dtype = series.y.dtype
    run = passes.compiled(mixture.run, series.system)
    draws = np.random.default_rng(0).normal(size=(ROUNDS, CANDIDATES // 2, len(GAUSSIAN)))
    draws = jnp.asarray(np.concatenate([draws, -draws], axis=1), dtype)
    elite = np.maximum(np.log((CANDIDATES / 4 + 0.5) / np.arange(1, CANDIDATES + 1)), 0)
    elite = jnp.asarray(elite / elite.sum(), dtype)
    gaussian = jnp.asarray(GAUSSIAN, dtype)
    middle, worst = jnp.full_like(gaussian, 0.5), jnp.asarray(jnp.inf, dtype)
    nothing = Trial(worst, gaussian, jnp.asarray(False), series.seen[:, 0])

    def search(carry: tuple[Trial, Array], task: Array) -> tuple[Any, None]:
        free, plain = carry
        ordinary = task == 2
        sideways = jnp.where(ordinary, free.sideways, task == 1)

        def improve(state: Any) -> Any:
            turn, best, plain, centre, width = state
            places = jnp.clip(centre + width * draws[turn], 0, 1)
            opening = (task == 0) & (turn == 0)
            places = jnp.where(opening & (jnp.arange(CANDIDATES) == 0)[:, None], gaussian, places)
            held = jax.vmap(_made_ordinary, (0, None))(places, sideways)
            places = jnp.where(ordinary, held, places)
            mixtures = jax.vmap(_mixture, (0, None, None))(places, sideways, shape)
            deviances, log_odds = loop.each(lambda one: run(series, one), mixtures)
            deviances = jnp.where(jnp.isfinite(deviances), deviances, jnp.inf)
            weights = elite[jnp.sum(deviances[:, None] > deviances, axis=1)]
            weights /= jnp.sum(weights)
            top = jnp.argmin(deviances)
            trial = Trial(deviances[top], places[top], sideways, log_odds[top])
            return (
                turn + 1,
                loop.select(trial.deviance < best.deviance, trial, best),
                jnp.where(opening, deviances[0], plain),
                weights @ places,
                jnp.sqrt(0.3 * width**2 + 0.6 * weights @ (places - centre) ** 2),
            )

        def goes_on(state: Any) -> Array:
            turn, best, plain = state[:3]
            hope = margin * jnp.minimum((turn - FEWEST_ROUNDS) / 4, 1)
            promising = (turn < FEWEST_ROUNDS) | (best.deviance < plain - hope)
            undecided = jnp.minimum(best.deviance, plain) > free.deviance + margin
            return (turn < ROUNDS) & jnp.where(ordinary, undecided, promising)

        centre = jnp.where(ordinary, _made_ordinary(free.place, sideways), middle)
        first = 0, nothing, plain, centre, jnp.where(ordinary, 0.4, 0.7) * middle
        _, best, plain, _, _ = jax.lax.while_loop(goes_on, improve, first)
        better = ~ordinary & (best.deviance < free.deviance)
        plain = jnp.where(ordinary, jnp.minimum(plain, best.deviance), plain)
        return (loop.select(better, best, free), plain), None

    return jax.lax.scan(search, (nothing, worst), jnp.arange(3))[0]


def _is_periodic(residuals: Array, seen: Array) -> Array:
    """Whether the residuals repeat at some lag, as a season that the model lacks makes them."""
    n = len(residuals)
    spectra = jnp.fft.rfft(jnp.stack([residuals, seen]), 2 * n, axis=1)
    sums, pairs = jnp.fft.irfft(spectra.real**2 + spectra.imag**2, axis=1)[:, : n // 2 + 1]
    # The sum at a lag, in units of the variance, against both its size and its sampling error.
    needed = jnp.maximum(0.5 * pairs, 4 * jnp.sqrt(jnp.maximum(pairs, 1)))
    return jnp.any((sums * pairs[0] > needed * sums[0])[2:])


def suspects(problem: Problem, point: Point, start: Array, spread: Array) -> Array:
    """The rows (n,) that a Gaussian fit flagged or mistook for noise; none if it mistook none.

    Args:
        problem: The series.
        point: The fit, with only gross outliers flagged.
        start: Free parameters whose state noise can stand in if the fit's has vanished.
        spread: The fit's covariance of the first state.
    """
    series = _in_noise_units(problem, point, start, spread)
    residuals = series.y - jax.vmap(linalg.matmul)(series.observation, point.means)
    margin = MARGIN + MARGIN_PER_VALUE * jnp.sum(series.seen)
    shape = _shape(residuals, series.seen)
    free, ordinary = _contest(series, shape, margin)

    used = jnp.any(series.seen > 0, axis=1)
    second = used & (free.log_odds > 0)
    # A variance that is small beside the whole is poorly known.
    covariances = _mixture(free.place, free.sideways, shape).covariances
    along = linalg.solve_definite(*shape)
    variances = jnp.einsum("i,kij,j->k", along, covariances, along) + 0.05
    contrast = variances[1] / variances[0]
    alike = free.sideways & (contrast < ALIKE) & (contrast > 1 / ALIKE)
    swapped = jnp.where(alike, 2 * jnp.sum(second) > jnp.sum(used), free.sideways & (contrast < 1))
    good = used & (second == swapped)
    # Rows that fit closely by holding one exact value are rounded or stuck, not accurate.
    kept = without_rows(problem.y, ~good)
    tied = 2 * jnp.sum(kept == previous_observed(kept)) > jnp.sum(~jnp.isnan(kept))
    explained = tied | jnp.any(is_rounded(problem.y)) | _is_periodic(residuals, series.seen)
    found = (ordinary > free.deviance + margin) & ~explained
    return found & ~good & (problem.widths > 0)


def is_outvoted(problem: Problem, suspects: Array, outliers: Array) -> Array:
    """Whether half the rows are suspects, or nearly half are and a fit's flags disagree."""
    count, n = jnp.sum(suspects), problem.n_observed
    disagree = jnp.sum(suspects != outliers) > DISAGREEMENT * count
    return (count >= NEARLY_HALF * n) & (disagree | (2 * jnp.sum(suspects | outliers) >= n))
