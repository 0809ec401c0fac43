"""One row of the forward and of the backward pass, with several columns of means.

The diffuse start follows de Jong: the filter carries a column of means for each unknown
direction δ beside the ordinary one. After the forward pass δ is N(δ̂, W Wᵀ), and the columns are
mixed into one for δ̂ and one for each column of W. A sum of outer products over the columns is
then an expectation over δ, so nothing in either loop has to decide when the start is over.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.linalg import product, total
from scorefilt_jax.kalman.structure import Structure, View, corner, rows_of
from scorefilt_jax.kalman.system import Matrices, Row, System, observed_part


class Updated(NamedTuple):
    """A row taken in. ``whiten`` is C⁻¹, where C Cᵀ = Z P Zᵀ + H; ``gain`` is (p, m)."""

    means: Array
    covariance: Array
    whiten: Array
    gain: Array
    white_errors: Array


class Kept(NamedTuple):
    """What the forward pass keeps of a row: only some views of its means and covariance."""

    whiten: Array
    gain: Array
    white_errors: Array
    views: dict[View, tuple[Array, Array]]

    @classmethod
    def of(cls, row: Updated, observation: Array, views: frozenset[View]) -> "Kept":
        seen = {v: (v.of(row.means, observation), v.of(row.covariance, observation)) for v in views}
        return cls(*row[2:], seen)


class Moments(NamedTuple):
    mean: Array
    covariance: Array


class Evidence(NamedTuple):
    """What all the data say of a row, and of the step that leads on from it.

    Attributes:
        error_score: The gradient of the log-likelihood in a shift of the row's observation (the
            disturbance smoother's u).
        error_precision: Its curvature in that shift (D).
        state_score: The gradient in a shift of the next state (r).
        break_precision: The curvature in that shift (N), among the states that may break.
        noise_traces: rᵀQr and tr NQ, where Q is the state noise without factors or jumps.
        views: The smoothed moments of each view.
    """

    error_score: Array
    error_precision: Array
    state_score: Array
    break_precision: Array
    noise_traces: Array
    views: dict[View, Moments]


def in_first_column(vector: Array, like: Array) -> Array:
    return jnp.where(jnp.arange(like.shape[1]) == 0, vector[:, None], 0.0)


def start(system: System) -> tuple[Array, Array]:
    """The columns of means at the first row, and their covariance."""
    diffuse, (transition, _, noise) = system.diffuse, system.at(0)[:3]
    # Any variance along a diffuse direction leaves the results as they are. Without one, a
    # first row with little or no observation noise would lose every digit.
    both = diffuse, system.structure.move(transition, diffuse, back=True)
    reach = sum(jnp.sum(side * linalg.matmul(noise, side), axis=0) for side in both)
    squares = jnp.sum(diffuse**2, axis=0)
    reach = jax.lax.stop_gradient(reach / jnp.where(squares > 0, squares, 1.0) ** 2)
    covariance = system.initial_covariance + linalg.matmul(diffuse * reach, diffuse.T)
    return jnp.concatenate([system.initial_mean[:, None], diffuse], axis=1), covariance


def update(
    means: Array,
    covariance: Array,
    row: tuple[Array, Array, Array],
    structure: Structure,
    joseph: bool = False,
) -> Updated:
    """The Gaussian update, by a ``row`` as ``observed_part`` gives it.

    Joseph's form is a sum of squares, which stays positive when the prior dwarfs the noise.
    """
    (target, observation, noise), observe = row, structure.signal.of
    cross = observe(covariance, observation)
    factor = linalg.cholesky(observe(cross.T, observation) + noise)
    whiten = linalg.solve_lower(factor, jnp.eye(len(target), dtype=factor.dtype))
    white_cross = product(whiten, cross)
    white_errors = product(whiten, in_first_column(target, means) - observe(means, observation))
    gain = product(whiten.T, white_cross)
    covariance -= product(white_cross.T, white_cross)
    if joseph:
        covariance += product(gain.T, product(noise, gain) - observe(covariance, observation)).T
    return Updated(
        means + product(white_cross.T, white_errors), covariance, whiten, gain, white_errors
    )


def predict(
    means: Array, covariance: Array, matrices: Matrices, structure: Structure
) -> tuple[Array, Array]:
    transition, offset, noise = matrices[:3]
    moved = structure.move(transition, structure.move(transition, covariance).T) + noise
    # Asymmetry from rounding grows only under an explosive transition, which has no structure.
    moved = linalg.symmetrise(moved) if structure.is_dense else moved
    return structure.move(transition, means) + in_first_column(offset, means), moved


def step_back(
    ahead: tuple[Array, Array], kept: Kept, y: Array, system: System, row: Row
) -> tuple[tuple[Array, Array], dict[str, Array], Evidence]:
    """From (r, N) of the next row to those of this one, its gradients and its ``Evidence``.

    The columns of ``kept`` are mixed. The gradients hold only the entries that may vary.
    """
    (scores, precision), structure, matrices = ahead, system.structure, system.matrices(row)
    transition, observation = matrices.transition, observed_part(y, matrices)[1]
    gain = structure.move(transition, kept.gain.T).T

    def pulled(columns: Array, own: Array | float) -> tuple[Array, Array]:
        """Lᵀ columns + Zᵀ own, where L = T - K Z; and own - Kᵀ columns."""
        rest = own - product(gain, columns)
        return structure.move(transition, columns, True) + product(observation.T, rest), rest

    inverse = product(kept.whiten.T, kept.whiten)
    own_scores, errors = pulled(scores, product(kept.whiten.T, kept.white_errors))
    # Taking L from each side in turn keeps the small N before a huge break accurate.
    half, lean = pulled(precision, 0.0)
    own_precision = pulled(half.T, product(inverse, observation))[0]
    seen = ~jnp.isnan(y)
    error_precision = jnp.where(seen[:, None] & seen, inverse - product(lean, gain.T), 0.0)
    error_precision -= _start_spread(errors)

    views, means, bent = {}, {}, {}
    for view, (filtered, cross) in kept.views.items():
        onward = structure.move(transition, cross.T)
        means[view], bent[view] = filtered + product(onward.T, scores), product(precision, onward)
        covariance = view.of(cross.T, matrices.observation) - product(onward.T, bent[view])
        views[view] = Moments(means[view][:, 0], covariance + _start_spread(means[view]))

    noise = jnp.stack(
        [
            structure.noise_products(scores[:, :1]),
            structure.noise_entries(precision) - structure.noise_products(scores[:, 1:]),
        ]
    )
    plain = system.plain_matrices(row)
    traces = product(noise, structure.noise_entries(plain.state_covariance)[:, None])[:, 0]
    shifts = rows_of(scores, structure.breakable)
    break_precision = corner(precision, structure.breakable) - _start_spread(shifts)
    error_slope = (errors[:, :1] * errors[:, 0] - error_precision) / 2
    moving, loaded = View(structure.moving), View(structure.loaded)
    gradients = {
        "transition": (product(scores, means[moving].T) - bent[moving]).T,
        "state_offset": scores[:, 0],
        "state_covariance": (noise[0] - noise[1]) / 2 * row.get("state_factor", 1.0),
        "observation": (product(errors, means[loaded].T) + product(gain, bent[loaded])).T
        - rows_of(kept.gain.T, structure.loaded),
        "observation_offset": errors[:, 0],
        "observation_covariance": error_slope * row.get("observation_factor", 1.0),
        "state_factor": (traces[0] - traces[1]) / 2,
        "observation_factor": total(jnp.ravel(error_slope * plain.observation_covariance)),
        "jumps": (shifts[:, :1] * shifts[:, 0] - break_precision) / 2,
    }
    evidence = Evidence(errors[:, 0], error_precision, scores[:, 0], break_precision, traces, views)
    return (own_scores, own_precision), gradients, evidence


def _start_spread(columns: Array) -> Array:
    return product(columns[:, 1:], columns[:, 1:].T)
