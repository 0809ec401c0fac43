"""The two ways to move a prediction towards an observation."""

import abc

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.module import Module
from scorefilt_jax.densities import Density


class Update(Module):
    """An update with learning rate H, scaled by the Fisher information to the power −scaling."""

    scaling: float = eqx.field(static=True, default=0.0, converter=float)
    driver: Density | None = None

    def __check_init__(self) -> None:
        if self.scaling not in (0, 0.5, 1):
            raise ValueError(f"scaling must be 0, 0.5 or 1, but it is {self.scaling}")
        if not isinstance(self.driver, Density | None):
            raise TypeError(f"driver must be a family such as Normal(), not {self.driver!r}")

    def driving(self, density: Density) -> Density:
        """The density whose score moves the state, when ``density`` scores the data."""
        return density if self.driver is None else self.driver.with_values(density.values)

    def first_order(self, density: Density, y: Array, prediction: Array, rate: Array) -> Array:
        """The scaled rate times the score at the prediction."""
        density = self.driving(density)
        natural = density.natural_score(y, density.at(prediction)) if self.scaling == 1 else None
        if natural is not None:
            return rate * natural
        return linalg.times(self._at(density, prediction, rate), density.score(y, prediction))

    def _at(self, density: Density, prediction: Array, rate: Array) -> Array:
        fisher = density.fisher(prediction) if self.scaling else None
        return rate if fisher is None else self.scaled(rate, fisher)

    def scaled(self, rate: Array, fisher: Array) -> Array:
        """The learning rate after scaling by the information at the prediction."""
        if fisher.ndim == 0:
            return rate / (fisher if self.scaling == 1 else jnp.sqrt(fisher))
        return self._scaled_matrix(linalg.as_matrix(rate, len(fisher)), fisher)

    @abc.abstractmethod
    def _scaled_matrix(self, rate: Array, fisher: Array) -> Array: ...

    @abc.abstractmethod
    def apply(
        self, density: Density, y: Array, prediction: Array, rate: Array, solution: Array | None
    ) -> tuple[Array, Array | None]:
        """The updated state, and the solution of any equation that was solved for it."""


class Implicit(Update):
    """filtered = predicted + H · score(y, filtered): the step never overshoots the observation.

    It maximises the log density less the squared distance from the prediction in the metric
    H⁻¹. With a vector state, scaling acts on both sides of H to keep it symmetric.

    Args:
        scaling: 0, 0.5 or 1; H is multiplied by the Fisher information to minus this power.
        driver: As for ``Explicit``.
    """

    def _scaled_matrix(self, rate: Array, fisher: Array) -> Array:
        side = linalg.inverse_square_root(fisher)
        if self.scaling == 0.5:
            side = linalg.inverse_square_root(linalg.inverse_definite(side))
        return linalg.matmul(linalg.matmul(side, rate), side)

    def apply(
        self, density: Density, y: Array, prediction: Array, rate: Array, solution: Array | None
    ) -> tuple[Array, Array | None]:
        density = self.driving(density)
        updated = density.implicit_update(
            y, prediction, self._at(density, prediction, rate), solution
        )
        return updated, updated


class Explicit(Update):
    """filtered = predicted + H · score(y, predicted): the usual GAS recursion.

    Args:
        scaling: 0, 0.5 or 1; H is multiplied by the Fisher information to minus this power.
        driver: A density with the same state, whose score is followed in place of the model's.
            It takes the model's static parameters where their names agree.
    """

    def _scaled_matrix(self, rate: Array, fisher: Array) -> Array:
        invert = linalg.inverse_definite if self.scaling == 1 else linalg.inverse_square_root
        return linalg.matmul(rate, invert(fisher))

    def apply(
        self, density: Density, y: Array, prediction: Array, rate: Array, solution: Array | None
    ) -> tuple[Array, Array | None]:
        return prediction + self.first_order(density, y, prediction, rate), None
