"""Sums and integrals without a closed form, each in a fixed number of terms."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax.densities.base import Information

_ANGLES = 20
_SIDE = 48
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(_SIDE)
# Euler-Maclaurin: what the integral from a half-way point lacks, from three terms on each side.
_SEAM = np.array([-367, 4691, -52558, 52558, -4691, 367]) / 967680


def log_scaled_bessel(order: Any, argument: Array) -> Array:
    """log Iₙ(x) − r + n · asinh(n/x), where r² = n² + x², for whole n of either sign.

    That is Bessel's integral moved through its saddle point, where no terms cancel and the
    midpoint rule is exact to rounding error for every n and x.
    """
    radius = jnp.sqrt(order**2 + argument**2)
    reach = 2 * jnp.arcsin(jnp.sqrt(jnp.minimum(17 / jax.lax.stop_gradient(radius), 1.0)))
    angles = reach * (jnp.arange(_ANGLES, dtype=radius.dtype) + 0.5) / _ANGLES
    terms = jnp.exp(-2 * radius * jnp.sin(angles / 2) ** 2)
    terms *= jnp.cos(order * (jnp.sin(angles) - angles))
    return jnp.log(jnp.sum(terms) * reach / (_ANGLES * math.pi))


def lattice(lowest: Array, highest: Array) -> tuple[Array, Array]:
    """Nodes and weights to sum a smooth hump over the counts from ``lowest`` to ``highest``.

    The first counts are summed one by one, and any others are integrated over their square root.
    """
    lowest, highest = jax.lax.stop_gradient((lowest, highest))
    nodes, weights, seam = (jnp.asarray(a, lowest.dtype) for a in (_NODES, _WEIGHTS, _SEAM))
    first = jnp.sqrt(lowest + _SIDE - 0.5)
    half = (jnp.sqrt(jnp.maximum(highest, lowest + _SIDE)) - first) / 2
    roots = first + half * (nodes + 1)
    steps = jnp.arange(_SIDE + 3, dtype=lowest.dtype)
    singly = (steps < _SIDE) + jnp.pad(seam, (_SIDE - 3, 0))
    return jnp.append(lowest + steps, roots**2), jnp.append(singly, 2 * roots * half * weights)


def exponential_rule(dtype: Any) -> tuple[Array, Array]:
    """Nodes and weights for an expectation over a standard exponential variable."""
    spacing = 0.15
    grid = np.arange(-3.3, 3.8, spacing)
    nodes = np.exp(grid - np.exp(-grid))
    weights = spacing * (1 + np.exp(-grid)) * nodes * np.exp(-nodes)
    return jnp.asarray(nodes, dtype), jnp.asarray(weights, dtype)


def covariances(scores: dict[str, Array], weights: Array) -> Information:
    """The information, from each score at the nodes of a rule. Their means are taken out."""
    weights = weights / jnp.sum(weights)
    centred = {name: score - jnp.sum(weights * score) for name, score in scores.items()}
    return {(a, b): jnp.sum(weights * centred[a] * centred[b]) for a in scores for b in scores}
