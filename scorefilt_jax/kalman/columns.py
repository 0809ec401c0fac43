"""One row of the forward and of the backward pass, with several columns of means.

The diffuse start follows de Jong: the filter carries a column of means for each unknown
direction δ beside the ordinary one. After the forward pass δ is N(δ̂, W Wᵀ), and the columns are
mixed into one for δ̂ and one for each column of W. A sum of outer products over the columns is
then an expectation over δ, so nothing in either loop has to decide when the start is over.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.linalg import matmul, sandwich
from scorefilt_jax.kalman.system import Matrices, observed_part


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


def in_first_column(vector: Array, like: Array) -> Array:
    return jnp.where(jnp.arange(like.shape[1]) == 0, vector[:, None], 0.0)


def update(means: Array, covariance: Array, y: Array, matrices: Matrices) -> Updated:
    target, observation, noise = observed_part(y, matrices)
    cross = matmul(observation, covariance)
    factor = linalg.cholesky(matmul(cross, observation.T) + noise)
    whiten = linalg.solve_lower(factor, jnp.eye(len(y), dtype=factor.dtype))
    white_cross = matmul(whiten, cross)
    white_errors = matmul(whiten, in_first_column(target, means) - matmul(observation, means))
    return Updated(
        means + matmul(white_cross.T, white_errors),
        covariance - matmul(white_cross.T, white_cross),
        whiten,
        white_cross,
        white_errors,
    )


def predict(means: Array, covariance: Array, matrices: Matrices) -> tuple[Array, Array]:
    transition, offset, noise = matrices[:3]
    return (
        matmul(transition, means) + in_first_column(offset, means),
        linalg.symmetrise(sandwich(transition, covariance) + noise),
    )


def step_back(
    ahead: tuple[Array, Array], updated: Updated, y: Array, matrices: Matrices, mix: Array
) -> tuple[tuple[Array, Array], Matrices, Smoothed]:
    """From (r, N) of the next row to those of this one, its gradients and its smoothed values."""
    scores, precision = ahead
    transition, covariance = matrices.transition, updated.covariance
    observation = observed_part(y, matrices)[1]
    pulled = matmul(transition.T, scores)
    half = matmul(precision, transition)
    curvature = matmul(transition.T, half)
    means = matmul(updated.means, mix) + matmul(covariance, pulled)

    white = matmul(updated.white_errors, mix) - matmul(updated.white_cross, pulled)
    errors = matmul(updated.whiten.T, white)
    gain = matmul(updated.whiten.T, updated.white_cross)
    gain_curvature = matmul(gain, curvature)
    error_precision = matmul(updated.whiten.T, updated.whiten) + matmul(gain_curvature, gain.T)

    white_observation = matmul(updated.whiten, observation)
    kept = jnp.eye(len(transition), dtype=gain.dtype) - matmul(observation.T, gain)
    own_scores = pulled + matmul(observation.T, errors)
    own_precision = matmul(white_observation.T, white_observation) + sandwich(kept, curvature)

    seen = ~jnp.isnan(y)
    error_precision = jnp.where(seen[:, None] & seen, error_precision, 0.0)
    gradient = Matrices(
        transition=matmul(scores, means.T) - matmul(half, covariance),
        state_offset=scores[:, 0],
        state_covariance=(matmul(scores, scores.T) - precision) / 2,
        observation=matmul(errors, means.T) - gain + matmul(gain_curvature, covariance),
        observation_offset=errors[:, 0],
        observation_covariance=(matmul(errors, errors.T) - error_precision) / 2,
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
    return matmul(columns[:, 1:], columns[:, 1:].T)
