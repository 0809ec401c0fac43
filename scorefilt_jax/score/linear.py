"""Exact forecasts of a score filter whose only moving parameter is a Gaussian mean."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax._backend import loop
from scorefilt_jax._core.linalg import diagonal, sandwich
from scorefilt_jax._core.protocol import Future, Inputs
from scorefilt_jax.densities import MultivariateNormal, Normal
from scorefilt_jax.densities.marginals import Marginals
from scorefilt_jax.densities.panel import prediction
from scorefilt_jax.score import means, recursion
from scorefilt_jax.score.design import density_of
from scorefilt_jax.score.rates import KalmanRate, RateRule

if TYPE_CHECKING:
    from scorefilt_jax.score.model import ScoreFilter

Moments = tuple[Array, Array]


def future(model: "ScoreFilter", state: recursion.State, rows: Inputs) -> Future:
    kind = LinearFuture if is_linear(model) else means.future_type(model, rows)
    return kind(model, state, rows)


def is_linear(model: "ScoreFilter") -> bool:
    density, rate = model.density, model.learning_rate
    return (
        type(density) in (Normal, MultivariateNormal)
        and density.varying == ("mean",)
        and density.has_default_links
        and model.update.driver is None
        and (type(rate) is KalmanRate or not isinstance(rate, RateRule))
    )


class LinearFuture(means.MartingaleFuture):
    """The state is linear in the surprises, so its mean and covariance follow recursions."""

    def known(self, count: int, length: Array | None) -> Marginals:
        model, (start, unravel) = self.model, ravel_pytree(self.state)

        def step(moments: Moments, row: tuple[Array, Inputs]) -> tuple[Moments, Marginals]:
            (vector, spread), x = moments, row[1]
            density = density_of(model, x)

            def signal(vector: Array) -> Array:
                return jnp.ravel(recursion.predict(model, unravel(vector), x)[2])

            def advance(vector: Array, surprise: Array) -> Array:
                y = (signal(vector) + surprise).reshape(density.row_shape)
                return ravel_pytree(model.step(unravel(vector), y, x)[0])[0]

            is_joint = isinstance(density, MultivariateNormal)
            noise = density.covariance if is_joint else jnp.diag(jnp.atleast_1d(density.variance))
            zero = jnp.zeros(len(noise), vector.dtype)
            transition, gain = jax.jacfwd(advance, (0, 1))(vector, zero)
            following = advance(vector, zero), sandwich(transition, spread) + sandwich(gain, noise)
            variance = diagonal(sandwich(jax.jacrev(signal)(vector), spread) + noise)
            # The correlations change too, but no marginal depends on them.
            wider = density.with_values({"variance": variance.reshape(density.row_shape)})
            mean = signal(vector).reshape(density.state_shape)
            return following, prediction(wider, mean).marginals()

        moments = start, jnp.zeros((len(start), len(start)), start.dtype)
        return loop.scan(step, moments, (jnp.arange(count), self.rows), count=length)[1]
