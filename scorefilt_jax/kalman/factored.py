"""A filter's state that keeps what is known of its unknown start apart, as a triangular system.

The first rows barely tell a slow season from a trend, or one smooth regressor from another. The
variances that they leave are so large that a covariance matrix would lose all its digits. So the
columns of ``kalman.columns`` are carried on, and each row is rotated into the least squares problem
for δ, as in a square-root information filter.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend.jaxprs import varying
from scorefilt_jax._core import linalg
from scorefilt_jax._core.linalg import diagonal, product, total
from scorefilt_jax._core.special import LOG_TWO_PI
from scorefilt_jax.kalman import columns
from scorefilt_jax.kalman.structure import Structure
from scorefilt_jax.kalman.system import Matrices, System, observed_part


class FactoredState(NamedTuple):
    """Like a ``State``, with the same ``mean``, ``covariance`` and ``diffuse``.

    Given δ, the state is N(means @ (1, δ), core). The rows so far add |root @ (1, δ)|² to the
    deviance, and ``root[:, 1:]`` is upper triangular, with a row of zeros for each open direction.
    """

    mean: Array
    core: Array
    means: Array
    root: Array

    @classmethod
    def first(cls, system: System) -> Self:
        means, core = columns.start(system)
        return cls(
            means[:, 0],
            core,
            means,
            jnp.zeros_like(means, shape=(means.shape[1] - 1, means.shape[1])),
        )

    def _directions(self) -> tuple[Array, Array]:
        """A root of the covariance that δ adds, but for the columns that are still open."""
        triangle = self.root[:, 1:]
        is_open = diagonal(triangle) == 0
        return linalg.solve_lower(triangle.T + jnp.diag(is_open), self.means[:, 1:].T).T, is_open

    @property
    def covariance(self) -> Array:
        directions, is_open = self._directions()
        settled = jnp.where(is_open, 0.0, directions)
        return self.core + product(settled, settled.T)

    @property
    def diffuse(self) -> Array:
        directions, is_open = self._directions()
        return jnp.where(is_open, directions, 0.0)

    def inflated(self, factor: Array) -> Self:
        return self._replace(core=self.core * factor, root=self.root * jax.lax.rsqrt(factor))

    def predict(self, matrices: Matrices, structure: Structure) -> Self:
        means, core = columns.predict(self.means, self.core, matrices, structure)
        mean = structure.move(matrices.transition, self.mean[:, None])[:, 0] + matrices.state_offset
        return self._replace(mean=mean, core=core, means=means)

    def observe(self, matrices: Matrices, structure: Structure) -> tuple[Array, Array, Array]:
        """The fields of a ``Forecast``."""
        observation, seen = matrices.observation, structure.signal.of

        def eliminate(
            rows: tuple[Array, Array], given: tuple[Array, Array]
        ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
            (loadings, terms), (row, place) = rows, given
            pivot, (entry, size) = total(row * place), (product(a, place[:, None]) for a in rows)
            weights = jnp.where(pivot == 0, 0.0, entry / jnp.where(pivot == 0, 1.0, pivot))
            following = loadings - weights * row, terms + jnp.abs(weights * row)
            return following, (weights[:, 0], (pivot == 0) & is_real(entry, size)[:, 0])

        loadings = seen(self.means, observation), seen(jnp.abs(self.means), jnp.abs(observation))
        (rest, _), (weights, is_open) = jax.lax.scan(eliminate, loadings, self._rows())
        covariance = seen(seen(self.core, observation).T, observation) + product(weights.T, weights)
        return (
            rest[:, 0] + matrices.observation_offset,
            covariance + matrices.observation_covariance,
            jnp.any(is_open, axis=0),
        )

    def update(self, y: Array, matrices: Matrices, structure: Structure) -> tuple[Self, Array]:
        """The filtered state, and the log density of the row."""
        given = observed_part(y, matrices)
        row = columns.update(self.means, self.core, given, structure, joseph=True)
        sizes = product(
            jnp.abs(row.whiten), structure.signal.of(jnp.abs(self.means), jnp.abs(given[1]))
        )
        state, deviances = self._replace(means=row.means, core=row.covariance), []
        for errors, terms in zip(row.white_errors, sizes, strict=True):
            (rest, _), (root, growth) = jax.lax.scan(_rotate, (errors, terms), state._rows())
            state = state._replace(root=root)
            deviances.append(rest[0] ** 2 + 2 * total(growth))
        deviance = jnp.stack(deviances) - 2 * jnp.log(diagonal(row.whiten)) + LOG_TWO_PI
        return state._solved(), -total(jnp.where(jnp.isnan(y), 0.0, deviance)) / 2

    def _rows(self) -> tuple[Array, Array]:
        """Those of the root, each with a mark at its pivot."""
        return self.root, jnp.eye(self.root.shape[1], dtype=self.root.dtype)[1:]

    def _solved(self) -> Self:
        def substitute(known: Array, given: tuple[Array, Array]) -> tuple[Array, None]:
            pivot = total(given[0] * given[1])
            return known - given[1] * total(given[0] * known) / jnp.where(
                pivot == 0, 1.0, pivot
            ), None

        first = varying(jnp.eye(1, self.root.shape[1], dtype=self.root.dtype)[0])
        mix = jax.lax.scan(substitute, first, self._rows(), reverse=True)[0]
        return self._replace(mean=product(self.means, mix[:, None])[:, 0])


def _rotate(
    rest: tuple[Array, Array], given: tuple[Array, Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """One of Givens' rotations: the new row of the root, and the log of its pivot's growth."""
    (errors, terms), (row, place) = rest, given
    pivot, entry, size = (total(values * place) for values in (row, errors, terms))
    is_idle = (pivot == 0) & ~is_real(entry, size)
    length = jnp.sqrt(jnp.where(is_idle, 1.0, pivot**2 + entry**2))
    cosine, sine = jnp.where(is_idle, 1.0, pivot / length), jnp.where(is_idle, 0.0, entry / length)
    left = (cosine * errors - sine * row) * (1 - place), cosine * terms + jnp.abs(sine * row)
    return left, (cosine * row + sine * errors, jnp.log(length / jnp.where(pivot == 0, 1.0, pivot)))


def is_real(values: Array, terms: Array) -> Array:
    """Where a sum is more than the rounding error of its ``terms``."""
    return jnp.abs(values) > jnp.finfo(values.dtype).eps ** 0.7 * terms
