"""The rows after a series under a linear Gaussian model."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import loop
from scorefilt_jax._core.linalg import matmul
from scorefilt_jax._core.protocol import Draw, Future
from scorefilt_jax.densities.marginals import Marginals
from scorefilt_jax.densities.prediction import GaussianPrediction, gaussian_draw
from scorefilt_jax.kalman import steps
from scorefilt_jax.kalman.system import System


def prediction_of(forecast: steps.Forecast) -> GaussianPrediction:
    """One series has rows that are single numbers, as it does in a simulation."""
    mean = forecast.mean[0] if len(forecast.mean) == 1 else forecast.mean
    return GaussianPrediction(mean, forecast.covariance, jnp.any(forecast.diffuse))


class GaussianFuture(Future):
    """Every step is known. A path draws the hidden state, so it carries no covariance.

    ``rows`` holds the matrices of ``system`` that vary, for the rows ahead.
    """

    system: System

    FEEDS_BACK: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # A forecast holds a future for each draw of the parameters, so none keeps the past rows.
        self.system = self.system.changed(**self.rows)

    def known(self, count: int, length: Array | None) -> Marginals:
        def step(
            state: steps.AnyState, row: tuple[Array, dict]
        ) -> tuple[steps.AnyState, Marginals]:
            matrices, structure = self.system.matrices(row[1]), self.system.structure
            state = steps.predict(state, matrices, structure)
            return state, prediction_of(steps.observe(state, matrices, structure)).marginals()

        return loop.scan(step, self.state, (jnp.arange(count), self.rows), count=length)[1]

    def start(self, key: Array) -> Array:
        return gaussian_draw(key, self.state.mean, self.state.covariance)

    def advance(
        self, state: Array, key: Array, row: dict[str, Array]
    ) -> tuple[Array, GaussianPrediction, Draw]:
        matrices, (state_key, row_key) = self.system.matrices(row), jax.random.split(key)
        structure = self.system.structure
        normals = jax.random.normal(state_key, (len(structure.shaken),), state.dtype)
        state = structure.move(matrices.transition, state[:, None])[:, 0] + matrices.state_offset
        state += structure.shocks(matrices.state_covariance, normals)
        signal = matmul(matrices.observation, state) + matrices.observation_offset
        noise = matrices.observation_covariance
        prediction = prediction_of(steps.Forecast(signal, noise, jnp.asarray(False)))
        return state, prediction, prediction.draw(row_key)
