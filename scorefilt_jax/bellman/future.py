"""The rows after a series under a Bellman model."""

from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import loop
from scorefilt_jax._core import linalg
from scorefilt_jax._core.protocol import Draw, Future, Inputs
from scorefilt_jax.bellman import recursion
from scorefilt_jax.bellman.results import State
from scorefilt_jax.densities.marginals import Marginals
from scorefilt_jax.densities.prediction import DensityPrediction, gaussian_draw

if TYPE_CHECKING:
    from scorefilt_jax.bellman.model import BellmanFilter


class BellmanFuture(Future):
    """The state is Gaussian at every step. A path draws it, since the filter only approximates."""

    model: "BellmanFilter"

    FEEDS_BACK: ClassVar[bool] = False

    def known(self, count: int, length: Array | None) -> Marginals:
        def step(state: State, row: tuple[Array, Inputs]) -> tuple[State, Marginals]:
            state = recursion.predict(self.model, state)
            return state, recursion.prediction(self.model, *state, row[1]).marginals()

        return loop.scan(step, self.state, (jnp.arange(count), self.rows), count=length)[1]

    def start(self, key: Array) -> Array:
        return gaussian_draw(key, *self.state)

    def advance(
        self, state: Array, key: Array, row: Inputs
    ) -> tuple[Array, DensityPrediction, Draw]:
        state_key, row_key = jax.random.split(key)
        noise = linalg.as_matrix(self.model.state_covariance, state.size)
        state = gaussian_draw(state_key, recursion.revert(self.model, state), noise)
        prediction = recursion.prediction(self.model, state, None, row)
        return state, prediction, prediction.draw(row_key)
