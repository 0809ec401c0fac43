"""One forward and one backward pass, which give the likelihood, its gradient and the smoother.

The diffuse start follows de Jong: the filter carries a column of means for each unknown
direction δ beside the ordinary one. After the forward pass δ is N(δ̂, W Wᵀ), and the columns are
mixed into one for δ̂ and one for each column of W. A sum of outer products over the columns is
then an expectation over δ, so nothing in either loop has to decide when the start is over.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from scorefilt_jax._core import linalg, loop
from scorefilt_jax.kalman.algebra import diagonal, inverse_root, product, sandwich
from scorefilt_jax.kalman.steps import LOG_TWO_PI
from scorefilt_jax.kalman.system import Matrices, System, observed_part


class Updated(NamedTuple):
    """What the forward pass keeps of a row. ``whiten`` is C⁻¹, where C Cᵀ = Z P Zᵀ + H."""

    means: Array
    covariance: Array
    whiten: Array
    white_cross: Array
    white_errors: Array


class Smoothed(NamedTuple):
    """What all the data say of each row.

    ``error_score`` and ``error_precision`` are the gradient and curvature of the log-likelihood
    in a shift of the row's observation (the disturbance smoother's u and D). ``state_score``
    and ``state_precision`` are the same for a shift of its predicted state (r and N).
    """

    mean: Array
    covariance: Array
    error_score: Array
    error_precision: Array
    state_score: Array
    state_precision: Array


class Sweep(NamedTuple):
    """The results of both passes. Under ``jit``, those that go unused are not computed."""

    log_likelihood: Array
    system_gradient: System
    rows: Smoothed
    identified: Array
    row_deviances: Array


def compiled(function: Callable[..., Any], system: System) -> Callable[..., Any]:
    """``function`` as one call, unless the system is large enough to use BLAS and LAPACK."""
    small = max(system.n_states, system.n_series, 1 + system.diffuse.shape[1]) <= linalg.SMALL
    return loop.one_call(function) if small else function


def _first_column(vector: Array, like: Array) -> Array:
    return jnp.where(jnp.arange(like.shape[1]) == 0, vector[:, None], 0.0)


def _start(system: System) -> tuple[Array, Array]:
    diffuse = system.diffuse
    # Any variance along a diffuse direction leaves the results as they are. Without one, a
    # first row that has no observation noise would have no variance at all.
    transition, _, noise = system.at(0)[:3]
    reach = diagonal(sandwich(diffuse.T, noise + sandwich(transition, noise)))
    exact = jnp.any(diagonal(system.observation_covariance) == 0)
    spread = jax.lax.stop_gradient(jnp.where(exact, reach, 0.0))
    covariance = system.initial_covariance + product(diffuse * spread, diffuse.T)
    return jnp.concatenate([system.initial_mean[:, None], diffuse], axis=1), covariance


def update_columns(means: Array, covariance: Array, y: Array, matrices: Matrices) -> Updated:
    target, observation, noise = observed_part(y, matrices)
    cross = product(observation, covariance)
    factor = linalg.cholesky(product(cross, observation.T) + noise)
    whiten = linalg.solve_lower(factor, jnp.eye(len(y), dtype=factor.dtype))
    white_cross = product(whiten, cross)
    white_errors = product(whiten, _first_column(target, means) - product(observation, means))
    return Updated(
        means + product(white_cross.T, white_errors),
        covariance - product(white_cross.T, white_cross),
        whiten,
        white_cross,
        white_errors,
    )


def predict_columns(updated: Updated, matrices: Matrices) -> tuple[Array, Array]:
    transition, offset, noise = matrices[:3]
    return (
        product(transition, updated.means) + _first_column(offset, updated.means),
        linalg.symmetrise(sandwich(transition, updated.covariance) + noise),
    )


def _forward(system: System, y: Array, start: tuple[Array, Array]) -> Updated:
    def step(state: tuple[Array, Array], row: tuple[Array, dict]) -> tuple[Any, Updated]:
        matrices = system.matrices(row[1])
        updated = update_columns(*state, row[0], matrices)
        return predict_columns(updated, matrices), updated

    return loop.scan(step, start, (y, system.per_row()))[1]


def _settle_start(updated: Updated, y: Array) -> tuple[Array, Array, Array]:
    """Each row's share of -2 log-likelihood, the columns' mix, and whether δ is identified."""
    errors = updated.white_errors.reshape(y.size, -1)
    mix, identified = jnp.ones((1, 1), errors.dtype), jnp.asarray(True)
    log_determinant = jnp.zeros((), errors.dtype)
    if errors.shape[1] > 1:
        moments = errors[:, 1:].T @ errors
        root, log_determinant = inverse_root(moments[:, 1:])
        estimate = -product(root.T, product(root, moments[:, 0]))
        top = jnp.eye(1, errors.shape[1], dtype=errors.dtype)
        mix = jnp.concatenate([top, jnp.concatenate([estimate[:, None], root.T], axis=1)])
        identified = jnp.all(diagonal(root) > 0)
    # Squaring the residuals at δ̂ avoids subtracting two huge sums when the data are far from 0.
    terms = (errors @ mix[:, 0]).reshape(y.shape) ** 2 - 2 * jnp.log(diagonal(updated.whiten))
    deviances = jnp.sum(jnp.where(jnp.isnan(y), 0.0, terms + LOG_TWO_PI), axis=1)
    return deviances + jnp.where(jnp.arange(len(y)) == 0, log_determinant, 0.0), mix, identified


def step_back(
    ahead: tuple[Array, Array], updated: Updated, y: Array, matrices: Matrices, mix: Array
) -> tuple[tuple[Array, Array], Matrices, Smoothed]:
    """From (r, N) of the next row to those of this one, its gradients and its smoothed values."""
    scores, precision = ahead
    transition, covariance = matrices.transition, updated.covariance
    observation = observed_part(y, matrices)[1]
    pulled = product(transition.T, scores)
    half = product(precision, transition)
    curvature = product(transition.T, half)
    means = product(updated.means, mix) + product(covariance, pulled)

    white = product(updated.white_errors, mix) - product(updated.white_cross, pulled)
    errors = product(updated.whiten.T, white)
    gain = product(updated.whiten.T, updated.white_cross)
    gain_curvature = product(gain, curvature)
    error_precision = product(updated.whiten.T, updated.whiten) + product(gain_curvature, gain.T)

    white_observation = product(updated.whiten, observation)
    kept = jnp.eye(len(transition), dtype=gain.dtype) - product(observation.T, gain)
    own_scores = pulled + product(observation.T, errors)
    own_precision = product(white_observation.T, white_observation) + sandwich(kept, curvature)

    seen = ~jnp.isnan(y)
    error_precision = jnp.where(seen[:, None] & seen, error_precision, 0.0)
    gradient = Matrices(
        transition=product(scores, means.T) - product(half, covariance),
        state_offset=scores[:, 0],
        state_covariance=(product(scores, scores.T) - precision) / 2,
        observation=product(errors, means.T) - gain + product(gain_curvature, covariance),
        observation_offset=errors[:, 0],
        observation_covariance=(product(errors, errors.T) - error_precision) / 2,
    )
    smoothed = Smoothed(
        means[:, 0],
        covariance - sandwich(covariance, curvature) + _start_spread(means),
        errors[:, 0],
        error_precision - _start_spread(errors),
        own_scores[:, 0],
        own_precision - _start_spread(own_scores),
    )
    return (own_scores, own_precision), gradient, smoothed


def _start_spread(columns: Array) -> Array:
    return product(columns[:, 1:], columns[:, 1:].T)


def _backward(system: System, y: Array, updated: Updated, mix: Array) -> tuple[Any, dict, Smoothed]:
    def step(carry: Any, row: tuple[Updated, Array, dict]) -> tuple[Any, Any]:
        ahead, totals = carry
        own, gradient, smoothed = step_back(ahead, row[0], row[1], system.matrices(row[2]), mix)
        totals = {name: total + getattr(gradient, name) for name, total in totals.items()}
        return (own, totals), ({name: getattr(gradient, name) for name in row[2]}, smoothed)

    last = jnp.zeros_like(updated.means[0]), jnp.zeros_like(updated.covariance[0])
    constant = [name for name in Matrices._fields if name not in system.varying]
    zeros = {name: jnp.zeros_like(getattr(system, name)) for name in constant}
    (first, totals), (varying, smoothed) = loop.scan(
        step, (last, zeros), (updated, y, system.per_row()), reverse=True
    )
    return first, totals | varying, smoothed


def sweep(system: System, y: Array) -> Sweep:
    """Run both passes over ``y`` (n, p), for a system in the form of ``looking_ahead``."""
    updated = compiled(_forward, system)(system, y, _start(system))
    deviances, mix, identified = _settle_start(updated, y)
    (scores, precision), gradients, smoothed = compiled(_backward, system)(system, y, updated, mix)
    gradient = system.replace(
        initial_mean=scores[:, 0],
        initial_covariance=(product(scores, scores.T) - precision) / 2,
        diffuse=product(scores, mix[1:].T),
        **gradients,
    )
    return Sweep(-jnp.sum(deviances) / 2, gradient, smoothed, identified, deviances)


@jax.jit
def _value_and_gradient(system: System, y: Array) -> tuple[Array, tuple[System, Array]]:
    result = sweep(system, y)
    return result.log_likelihood, (result.system_gradient, -result.rows.error_score)


@jax.custom_jvp
def log_likelihood(system: System, y: Array) -> Array:
    """The diffuse log-likelihood. Its gradient is the backward pass, not automatic."""
    updated = compiled(_forward, system)(system, y, _start(system))
    return -jnp.sum(_settle_start(updated, y)[0]) / 2


def _log_likelihood_jvp(primals: tuple[System, Array], tangents: Any) -> tuple[Array, Array]:
    value, gradients = _value_and_gradient(*primals)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(tangents), strict=True)
    moves = (jnp.sum(slope * move) for slope, move in pairs if not isinstance(move, SymbolicZero))
    return value, sum(moves, jnp.zeros_like(value))


log_likelihood.defjvp(_log_likelihood_jvp, symbolic_zeros=True)
