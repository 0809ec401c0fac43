"""Small-matrix algebra that tolerates singular covariances."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import linalg


def product(left: Array, right: Array) -> Array:
    """``left @ right``, written out term by term while that is faster than BLAS.

    A sum along an axis would not do: under a wide ``vmap`` XLA hands it to a library, which a
    loop compiled as one call cannot reach.
    """
    if not is_small(left, right) or not len(right):
        return left @ right
    return _small_product(left, right)


@functools.partial(jax.jit, inline=True)
def _small_product(left: Array, right: Array) -> Array:
    columns, rows = jnp.atleast_2d(left), right.reshape(len(right), -1)
    terms = (
        jax.lax.slice_in_dim(columns, k, k + 1, axis=1) * jax.lax.slice_in_dim(rows, k, k + 1)
        for k in range(len(rows))
    )
    return functools.reduce(operator.add, terms).reshape(left.shape[:-1] + right.shape[1:])


def total(vector: Array) -> Array:
    return product(vector, jnp.ones_like(vector))


def sandwich(outer: Array, inner: Array) -> Array:
    """``outer @ inner @ outer.T``."""
    return product(product(outer, inner), outer.T)


def is_small(*arrays: Array) -> bool:
    return all(size <= linalg.SMALL for array in arrays for size in array.shape)


def decorrelate(covariance: Array) -> tuple[Array, Array]:
    """A unit lower triangular U and the variances d with ``U @ covariance @ U.T = diag(d)``.

    The covariance may be singular: a variance that is only rounding error comes back as zero.
    """
    size = len(covariance)
    floor = 64 * size * jnp.finfo(covariance.dtype).eps * linalg.diagonal(covariance)
    places = jnp.arange(size)

    def eliminate(j: int | Array, both: Array) -> Array:
        pivot = both[j, j]
        usable = pivot > floor[j]
        ratios = jnp.where(usable & (places > j), both[:, j] / jnp.where(usable, pivot, 1.0), 0.0)
        return both - ratios[:, None] * both[j]

    both = jnp.concatenate([covariance, jnp.eye(size, dtype=covariance.dtype)], axis=1)
    if size > linalg.SMALL:
        both = jax.lax.fori_loop(0, size - 1, eliminate, both)
    else:
        for j in range(size - 1):
            both = eliminate(j, both)
    variances = linalg.diagonal(both[:, :size])
    return both[:, size:], jnp.where(variances <= floor, 0.0, variances)


def inverse_root(covariance: Array) -> tuple[Array, Array]:
    """W with ``W.T @ W`` a generalised inverse, and the log of the nonzero variances' product."""
    unmix, variances = decorrelate(covariance)
    safe = jnp.where(variances == 0, 1.0, variances)
    weights = jnp.where(variances == 0, 0.0, jax.lax.rsqrt(safe))
    return unmix * weights[:, None], total(jnp.log(safe))
