"""BFGS as single steps, for callers that own the loop and change the objective along the way."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

LONGEST_STEP = 2.0


class Curvature(NamedTuple):
    """An estimate of the inverse Hessian, and the share of the full step to try next."""

    inverse: Array
    reach: Array


def begin(vector: Array, hessian: Array) -> Curvature:
    """Start from a guess at the size of the Hessian's diagonal."""
    return Curvature(jnp.eye(len(vector), dtype=vector.dtype) / hessian, jnp.ones((), vector.dtype))


def expected_fall(curvature: Curvature, gradient: Array) -> Array:
    """How far the objective lies above its minimum, by the quadratic model."""
    return gradient @ curvature.inverse @ gradient / 2


def propose(curvature: Curvature, gradient: Array) -> Array:
    """The next step to try. No coordinate moves further than ``LONGEST_STEP``."""
    step = -curvature.inverse @ gradient
    longest = jnp.max(jnp.abs(step), initial=LONGEST_STEP)
    return curvature.reach * LONGEST_STEP / longest * step


def learn(curvature: Curvature, step: Array, before: Array, after: Array, fell: Array) -> Curvature:
    """Update from the gradients at the ends of a trial step, and whether the objective fell."""
    change = after - before
    bend = step @ change
    moved = curvature.inverse @ change
    updated = (
        curvature.inverse
        + (1 + change @ moved / bend) * jnp.outer(step, step) / bend
        - (jnp.outer(moved, step) + jnp.outer(step, moved)) / bend
    )
    usable = (bend > 0) & jnp.all(jnp.isfinite(updated))
    # Where the objective curves downwards there is no minimum to aim at, so stride further.
    inverse = jnp.where(usable, updated, 2 * curvature.inverse)
    return Curvature(
        jnp.where(fell, inverse, curvature.inverse), jnp.where(fell, 1.0, curvature.reach / 4)
    )
