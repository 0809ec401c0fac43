"""Implicit updates that take a fixed, small number of operations. None is differentiated."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import loop


def _rough_log(x: Array) -> Array:
    """log x to within 0.03, read off the bits of x: a library call would dominate the step."""
    layout = jnp.finfo(x.dtype)
    bits = jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{layout.bits}")).astype(x.dtype)
    return bits * (math.log(2) / 2**layout.nmant) - math.log(2) * (layout.maxexp - 1.043)


def _rough_log_omega(z: Array) -> Array:
    """The root of u + eᵘ = z, to within 0.1."""
    log_z = _rough_log(z)
    low = jnp.clip(z + 3.3, 0.0, 4.3)
    return jnp.where(z > 1, log_z - log_z / (z + 1), z - low**2 * (0.0445 + 0.0022 * low))


def _fourth_order_step(value: Array, slope: Array, second: Array, third: Array) -> Array:
    """Householder's correction towards the root, from the first three derivatives."""
    inverse = 1 / slope
    newton, bend, twist = value * inverse, second * inverse, third * inverse
    return newton * (1 - newton * bend / 2) / (1 - newton * bend + newton**2 * twist / 6)


def log_wright_omega(z: Array) -> Array:
    """The root of u + eᵘ = z, to rounding error, for any finite z."""
    u = _rough_log_omega(z)
    for _ in range(2):
        grown = jnp.exp(u)
        u -= _fourth_order_step(u + grown - z, 1 + grown, grown, grown)
    return u


def exponential_score_root(
    prediction: Array,
    rate: Array,
    constant: Array | float,
    log_size: Array | float,
    power: Array | float,
) -> Array:
    """Solve x = prediction + rate · (constant − sign(power) · exp(log_size + power · x))."""
    shifted = prediction + rate * constant
    offset = jnp.log(rate * jnp.abs(power)) + log_size
    root = (log_wright_omega(offset + power * shifted) - offset) / power
    return jnp.where(offset == -jnp.inf, shifted, root)


def logistic_score_root(
    prediction: Array,
    rate: Array,
    constant: Array | float,
    size: Array | float,
    centre: Array | float,
    power: Array | float = 1.0,
) -> Array:
    """Solve x = prediction + rate · (constant − size · logistic(power · (x − centre))).

    ``size`` and ``power`` are positive; ``centre`` may be infinite.
    """
    shifted = prediction + rate * constant
    weight = rate * size * power
    z = power * (shifted - centre)
    # With w = power (x − centre) the equation is w + weight · logistic(w) = z. Its symmetry
    # moves the root to w ≤ 0, where logistic(w) is within a factor √2 of eʷ/√2.
    mirrored = z > weight / 2
    z = jnp.where(mirrored, weight - z, z)
    offset = jnp.log(weight / math.sqrt(2))
    w = jnp.minimum(_rough_log_omega(z + offset) - offset, 0.0)
    for _ in range(2):
        grown = jnp.exp(w)
        rest = 1 / (1 + grown)
        level = grown * rest
        slope = weight * level * rest
        w -= _fourth_order_step(
            w + weight * level - z,
            1 + slope,
            slope * (rest - level),
            slope * (1 - 6 * level * rest),
        )
    saturated = shifted - jnp.where(mirrored, rate * size, 0.0)
    root = centre + jnp.where(mirrored, -w, w) / power
    return jnp.where(jnp.isinf(centre) | (weight == 0), saturated, root)


def student_t_location(y: Array, prediction: Array, rate: Array, scale: Array, df: Array) -> Array:
    """The global maximum of the implicit objective, which can have two peaks.

    The update moves a share w of the way to y, where w is a root of a cubic that is concave
    below 2/3 and convex above. Newton's method from 0 and from 1 therefore approaches each peak
    from one side, and the better of the two is kept.
    """
    spread = df * scale**2
    error, gain = (y - prediction) ** 2 / spread, rate * (df + 1) / spread
    lower, upper = jnp.array([0, 2 / 3], error.dtype), jnp.array([2 / 3, 1], error.dtype)
    towards = jnp.array([1, -1], error.dtype)

    def newton(state: tuple[Array, Array]) -> tuple[Array, Array]:
        share = state[0]
        cubic = error * share * (1 - share) ** 2 + share - gain * (1 - share)
        slope = error * (1 - share) * (1 - 3 * share) + 1 + gain
        step = jnp.where(slope > 0, jnp.maximum(-towards * cubic / slope, 0.0), 0.0)
        moved = jnp.clip(share + towards * step, lower, upper)
        return moved, jnp.all(jnp.abs(moved - share) <= 4 * jnp.finfo(moved.dtype).eps * moved)

    first = (jnp.array([0, 1], error.dtype), jnp.asarray(False))
    share = loop.iterate(newton, lambda state: state[1], first, 40)[0]
    cost = gain * jnp.log1p(error * (1 - share) ** 2) + error * share**2
    return prediction + jnp.where(cost[0] <= cost[1], share[0], share[1]) * (y - prediction)
