"""One forward and one backward pass, which give the likelihood, its gradient and the smoother."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from scorefilt_jax._backend import loop
from scorefilt_jax._core.arrays import extent
from scorefilt_jax._core.linalg import diagonal, inverse_root, matmul, sandwich
from scorefilt_jax._core.special import LOG_TWO_PI
from scorefilt_jax.kalman import columns, parallel
from scorefilt_jax.kalman.columns import Smoothed, Updated
from scorefilt_jax.kalman.system import Matrices, System


class Sweep(NamedTuple):
    """The results of both passes. Under ``jit``, those that go unused are not computed."""

    log_likelihood: Array
    system_gradient: System
    rows: Smoothed
    identified: Array
    row_deviances: Array


def _start(system: System) -> tuple[Array, Array]:
    diffuse = system.diffuse
    # Any variance along a diffuse direction leaves the results as they are. Without one, a
    # first row with little or no observation noise would lose every digit.
    transition, _, noise = system.at(0)[:3]
    reach = diagonal(sandwich(diffuse.T, noise + sandwich(transition, noise)))
    covariance = system.initial_covariance + matmul(
        diffuse * jax.lax.stop_gradient(reach), diffuse.T
    )
    return jnp.concatenate([system.initial_mean[:, None], diffuse], axis=1), covariance


def _forward(system: System, y: Array, length: Array | None) -> Updated:
    def step(state: tuple[Array, Array], row: tuple[Array, dict]) -> tuple[Any, Updated]:
        matrices = system.matrices(row[1])
        updated = columns.update(*state, row[0], matrices)
        return columns.predict(updated.means, updated.covariance, matrices), updated

    return loop.scan(step, _start(system), (y, system.per_row()), count=length)[1]


def _settle_start(updated: Updated, y: Array) -> tuple[Array, Array, Array]:
    """Each row's share of -2 log-likelihood, the columns' mix, and whether δ is identified."""
    errors = updated.white_errors.reshape(y.size, -1)
    mix, identified = jnp.ones((1, 1), errors.dtype), jnp.asarray(True)
    log_determinant = jnp.zeros((), errors.dtype)
    if errors.shape[1] > 1:
        moments = errors[:, 1:].T @ errors
        root, log_determinant = inverse_root(moments[:, 1:])
        estimate = -matmul(root.T, matmul(root, moments[:, 0]))
        top = jnp.eye(1, errors.shape[1], dtype=errors.dtype)
        mix = jnp.concatenate([top, jnp.concatenate([estimate[:, None], root.T], axis=1)])
        identified = jnp.all(diagonal(root) > 0)
    # Squaring the residuals at δ̂ avoids subtracting two huge sums when the data are far from 0.
    scales = jnp.where(jnp.isnan(y), 1.0, diagonal(updated.whiten))
    terms = (errors @ mix[:, 0]).reshape(y.shape) ** 2 - 2 * jnp.log(scales)
    deviances = jnp.sum(jnp.where(jnp.isnan(y), 0.0, terms + LOG_TWO_PI), axis=1)
    return deviances + jnp.where(jnp.arange(len(y)) == 0, log_determinant, 0.0), mix, identified


def _backward(
    system: System, y: Array, updated: Updated, mix: Array, length: Array | None
) -> tuple[Any, dict, Smoothed]:
    def step(carry: Any, row: tuple[Updated, Array, dict]) -> tuple[Any, Any]:
        ahead, totals = carry
        own, gradient, smoothed = columns.step_back(
            ahead, row[0], row[1], system.matrices(row[2]), mix
        )
        totals = {name: total + getattr(gradient, name) for name, total in totals.items()}
        return (own, totals), ({name: getattr(gradient, name) for name in row[2]}, smoothed)

    last = jnp.zeros_like(updated.means[0]), jnp.zeros_like(updated.covariance[0])
    constant = [name for name in Matrices._fields if name not in system.varying]
    zeros = {name: jnp.zeros_like(getattr(system, name)) for name in constant}
    (first, totals), (varying, smoothed) = loop.scan(
        step, (last, zeros), (updated, y, system.per_row()), reverse=True, count=length
    )
    return first, totals | varying, smoothed


def _filtered(system: System, y: Array, length: Array | None) -> Updated:
    if parallel.is_chosen(len(y)):
        return parallel.forward(system, y, _start(system))
    return _forward(system, y, length)


def sweep(system: System, y: Array, length: Array | None = None) -> Sweep:
    """Run both passes over ``y`` (n, p), for a system in the form of ``looking_ahead``.

    The rows from ``length`` on must be missing, and their results mean nothing.
    """
    updated = _filtered(system, y, length)
    deviances, mix, identified = _settle_start(updated, y)
    backward = (
        parallel.backward if parallel.is_chosen(len(y)) else partial(_backward, length=length)
    )
    (scores, precision), gradients, smoothed = backward(system, y, updated, mix)
    gradient = system.replace(
        initial_mean=scores[:, 0],
        initial_covariance=(matmul(scores, scores.T) - precision) / 2,
        diffuse=matmul(scores, mix[1:].T),
        **gradients,
    )
    return Sweep(-jnp.sum(deviances) / 2, gradient, smoothed, identified, deviances)


@jax.jit
def _value_and_gradient(system: System, y: Array) -> tuple[Array, tuple[System, Array]]:
    result = sweep(system, y, extent(y))
    return result.log_likelihood, (result.system_gradient, -result.rows.error_score)


@jax.custom_jvp
def log_likelihood(system: System, y: Array) -> Array:
    """The diffuse log-likelihood. Its gradient is the backward pass, not automatic."""
    updated = _filtered(system, y, extent(y))
    return -jnp.sum(_settle_start(updated, y)[0]) / 2


def _log_likelihood_jvp(primals: tuple[System, Array], tangents: Any) -> tuple[Array, Array]:
    value, gradients = _value_and_gradient(*primals)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(tangents), strict=True)
    moves = (jnp.sum(slope * move) for slope, move in pairs if not isinstance(move, SymbolicZero))
    return value, sum(moves, jnp.zeros_like(value))


log_likelihood.defjvp(_log_likelihood_jvp, symbolic_zeros=True)
