"""The likelihood of a series whose observation noise has two components.

After each row the filter keeps the exact mean and covariance of the state, and drops the rest.
Every forecast is a proper density, so the likelihoods of different mixtures can be compared.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from scorefilt_jax._backend import loop
from scorefilt_jax._core import linalg
from scorefilt_jax._core.linalg import diagonal, matmul, sandwich, total
from scorefilt_jax.kalman import columns
from scorefilt_jax.kalman.system import System

# Keeps the direction of a zero error, and of a ring with no radius, defined.
TINY = 1e-4


class Series(NamedTuple):
    """Rows (n, p) and their observation matrices (n, p, m), in units of a fit's noise.

    ``seen`` (n, p) is 1 or 0. ``system`` gives the state equation, in the form of
    ``looking_ahead``; ``breaks`` (n, m, m) and a multiple of ``spare`` (m, m) add to its noise.
    """

    y: Array
    observation: Array
    seen: Array
    system: System
    breaks: Array
    spare: Array
    length: Array | None = None


class Mixture(NamedTuple):
    """Two components of noise, with log ``weights`` (2,), means (2, p) and covariances (2, p, p).

    The second is also shifted by a fixed length in a random direction, which adds the covariance
    ``ring``. ``movement`` (2,) holds the factors on the system's state noise and on the spare one.
    """

    weights: Array
    means: Array
    covariances: Array
    ring: Array
    movement: Array


@functools.cache
def _ring_polynomial(p: int) -> list[float]:
    t = np.linspace(0.002, 0.999, 200)
    pull, order = p / t - p, p / 2 - 1
    exact = np.log(special.ive(order, pull)) + special.gammaln(p / 2) - order * np.log(pull / 2)
    return np.polyfit(t, exact - (p - 1) / 2 * np.log(t), 8).tolist()


def ring_term(pull: Array, p: int) -> Array:
    """log E exp(pull u₁), for u uniform on the unit sphere in p dimensions: a Bessel function."""
    t = p / (p + pull)
    smooth: Any = 0.0
    for coefficient in _ring_polynomial(p):
        smooth = smooth * t + coefficient
    return pull + (p - 1) / 2 * jnp.log(t) + smooth


def _component(error: Array, covariance: Array, ring: Array | None) -> tuple[Array, Array, Array]:
    """The log density of an error, and minus its gradient and Hessian."""
    p = len(error)
    curvature = identity = jnp.eye(p, dtype=error.dtype)
    whiten = linalg.solve_lower(linalg.cholesky(covariance), identity)
    white = matmul(whiten, error)
    square = total(white**2) + TINY
    density = total(jnp.log(diagonal(whiten))) - square / 2
    if ring is not None:
        radius = total(diagonal(sandwich(whiten, ring))) + TINY
        pull = jnp.sqrt(radius * square)
        term, slope = jax.jvp(lambda pull: ring_term(pull, p), (pull,), (jnp.ones_like(pull),))
        # The variances of the shift's direction, given the error: across it and along it.
        across = jnp.clip(slope / pull, 0, 1 / p)
        along = jnp.maximum(1 - (across * pull) ** 2 - (p - 1) * across, 0)
        density += term - radius / 2
        curvature = (1 - radius * across) * identity
        curvature += radius * (across - along) / square * white[:, None] * white
        white *= 1 - radius * across
    return density, matmul(whiten.T, white), sandwich(whiten.T, curvature)


def run(series: Series, mixture: Mixture) -> tuple[Array, Array]:
    """The deviance up to a constant, and each row's log odds (n,) for the second component."""
    system, p = series.system, series.y.shape[1]

    def step(carry: Any, row: Any) -> tuple[Any, Array]:
        mean, covariance, deviance = carry
        y, observation, seen, jump, varying = row
        cross, width, both = matmul(observation, covariance), total(seen), seen[:, None] * seen
        spread = matmul(cross, observation.T) + (1 - seen) * jnp.eye(p, dtype=y.dtype)
        errors = y - matmul(observation, mean) - seen * mixture.means
        # Part of a ring is no ring, so a partly missing row takes it as Gaussian.
        ring = jnp.where(width == p, mixture.ring, 0.0)
        wide = mixture.covariances[1] + mixture.ring - ring
        first = _component(errors[0], spread + both * mixture.covariances[0], None)
        second = _component(errors[1], spread + both * wide, ring)

        base = first[0] + mixture.weights[0]
        log_odds = second[0] + mixture.weights[1] - base
        odds = jnp.exp(-jnp.abs(log_odds))
        chance = jnp.where(log_odds > 0, 1, odds) / (1 + odds)
        density = base + jnp.maximum(log_odds, 0) + jnp.log(1 + odds)
        gap = second[1] - first[1]
        curvature = first[2] + chance * (second[2] - first[2] - (1 - chance) * gap[:, None] * gap)

        matrices = system.matrices(varying)
        noise = mixture.movement[0] * matrices.state_covariance + mixture.movement[1] * series.spare
        means, covariance = columns.predict(
            (mean + matmul(cross.T, first[1] + chance * gap))[:, None],
            covariance - sandwich(cross.T, curvature),
            matrices._replace(state_covariance=noise + jump),
        )
        return (means[:, 0], covariance, deviance - jnp.where(width > 0, 2 * density, 0)), log_odds

    first = system.initial_mean, system.initial_covariance, jnp.zeros((), series.y.dtype)
    rows = series.y, series.observation, series.seen, series.breaks, system.per_row()
    last, log_odds = loop.scan(step, first, rows, count=series.length)
    return last[2], log_odds
