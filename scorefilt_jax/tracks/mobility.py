"""Heavy-tailed movement: a factor on the variance of each step, learnt from the smoother."""

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax.kalman.passes import Smoothed

# Each step's variance is inverse gamma about that of its neighbours, so the step is Student's t
# with this many degrees of freedom; and the neighbours' is drawn towards the animal's own.
STEP_DEGREES = 8.0
BOUT_DEGREES = 2.0
# An animal at its most active takes steps that are exceeded once in fifty.
ACTIVE_QUANTILE = 0.98
# Chance keeps the active mobility of steady movement under 3, and every step's under 20.
STEADY_ACTIVE, STEADY_LARGEST = 4.0, 50.0
# A run of flagged fixes is a trip if this many of them lie close to the one before.
TRIP_LINKS = 4


def _neighbours(values: Array) -> Array:
    """The sum over two rows on either side."""
    padded = jnp.pad(values, 2)
    return padded[:-4] + padded[1:-3] + padded[3:-1] + padded[4:]


def reweigh(mobility: Array, noise: Array, smoothed: Smoothed) -> Array:
    """One step towards the most probable mobility (n,), given the state noise Q that it implies.

    With the smoother's r and N, the log-likelihood has the slope (rᵀQr − tr NQ) / 2 in the log
    of a step's mobility, and tr NQ counts how many dimensions of that step the fixes reveal.
    """
    score = smoothed.state_score
    moved = jnp.arange(len(mobility)) > 0
    squares = moved * mobility * jnp.sum(score[:, :, None] * noise * score[:, None], axis=(1, 2))
    revealed = moved * jnp.sum(smoothed.state_precision * noise, axis=(1, 2))
    squares, revealed = jnp.maximum(squares, 0.0), jnp.maximum(revealed, 0.0)
    bout = (BOUT_DEGREES + _neighbours(squares)) / (BOUT_DEGREES + _neighbours(revealed))
    return (STEP_DEGREES * bout + squares) / (STEP_DEGREES + revealed)


def active_level(mobility: Array, observed: Array) -> Array:
    """The mobility of the animal at its most active."""
    beyond = jnp.floor((1 - ACTIVE_QUANTILE) * jnp.sum(observed)).astype(int)
    return jnp.sort(jnp.where(observed, mobility, 0.0))[len(mobility) - 1 - beyond]


def is_steady(mobility: Array, active: Array) -> Array:
    """Whether Gaussian movement could have given this mobility."""
    return (active < STEADY_ACTIVE) & (jnp.max(mobility) < STEADY_LARGEST)


def trips(outliers: Array, shifts: Array) -> Array:
    """Flagged fixes that bear each other out, as those of a trip away from a nest do."""
    sizes = jnp.sum(shifts**2, axis=1)
    apart = jnp.sum((shifts - jnp.roll(shifts, 1, axis=0)) ** 2, axis=1)
    linked = outliers & jnp.roll(outliers, 1) & (4 * apart < jnp.maximum(sizes, jnp.roll(sizes, 1)))
    run = jnp.cumsum(~outliers)
    links = jax.ops.segment_sum(linked.astype(int), run, len(run) + 1)[run]
    return (links >= TRIP_LINKS) & (linked | jnp.roll(linked, -1))
