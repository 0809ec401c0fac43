"""The inverse of a matrix for every row of a series, in a quarter of the time that LAPACK takes.

The matrices are positive definite, with a diagonal near 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend.derivative import call_with_derivative
from scorefilt_jax._core import linalg


class Inverse(NamedTuple):
    """The inverse of a matrix, and the log determinant of the matrix itself."""

    matrix: Array
    log_determinant: Array


def _swept(matrix: Array) -> Inverse:
    """By the sweep operator. With 1 taken from the pivot, each sweep is a single outer product."""
    size = len(matrix)

    def pivot_row(matrix: Array, j: Array | int) -> tuple[Array, Array]:
        row = jax.lax.dynamic_index_in_dim(matrix, j, keepdims=False)
        return (row - (np.arange(size) == j)) * jax.lax.rsqrt(row[j]), row[j]

    def sweep(j: Array, carried: tuple[Array, ...]) -> tuple[Array, ...]:
        # The row comes from the turn before, so that the matrix can be changed in place.
        matrix, total, row, pivot = carried
        matrix -= row[:, None] * row
        return matrix, total + jnp.log(pivot), *pivot_row(matrix, jnp.minimum(j + 1, size - 1))

    first = matrix, jnp.zeros((), matrix.dtype), *pivot_row(matrix, 0)
    matrix, total, *_ = jax.lax.fori_loop(0, size, sweep, first)
    return Inverse(2 * jnp.eye(size, dtype=matrix.dtype) - matrix, total)


def inverted(matrix: Array) -> Inverse:
    def derivative(_: Array, found: Inverse, move: Array) -> Inverse:
        return Inverse(-linalg.sandwich(found.matrix, move), jnp.sum(found.matrix * move))

    return call_with_derivative(_swept, derivative, matrix)


def determinant_and_distance(matrix: Array, vector: Array) -> tuple[Array, Array]:
    """log |matrix| and vectorᵀ matrix⁻¹ vector, whose gradient takes no product of matrices."""

    def derivative(given: tuple[Array, ...], solution: Array, moves: tuple[Array, ...]) -> Array:
        push = jnp.zeros_like(solution) if moves[1] is None else moves[1]
        if moves[2] is not None:
            push -= linalg.matmul(moves[2], solution)
        return linalg.matmul(given[0], push)

    inverse, log_determinant = inverted(matrix)
    given = inverse, vector, matrix
    solution = call_with_derivative(lambda given: linalg.matmul(*given[:2]), derivative, given)
    return log_determinant, jnp.sum(vector * solution)
