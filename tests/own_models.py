"""Models as a user would write them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

import scorefilt_jax as sf
from scorefilt_jax._core.model import Simulation, parameter


class Row(NamedTuple):
    predicted: jax.Array
    filtered: jax.Array
    log_density: jax.Array


class Smoothing(sf.Model):
    """Exponential smoothing, known only by the protocol."""

    gain: jax.Array = parameter(sf.constraints.Interval(), default=0.4)
    variance: jax.Array = parameter(sf.constraints.Positive(), default=2.0)

    def init(self, x=None):
        return jnp.zeros(())

    def predictive(self, level, x=None):
        return sf.forecasting.GaussianPrediction(level, self.variance)

    def step(self, level, y, x=None):
        error = jnp.where(jnp.isnan(y), 0.0, y - level)
        log_density = jnp.where(jnp.isnan(y), 0.0, norm.logpdf(error, 0, self.variance**0.5))
        following = level + self.gain * error
        return following, Row(level, following, log_density)


class Whole(NamedTuple):
    predicted: jax.Array
    filtered: jax.Array
    log_densities: jax.Array
    log_likelihood: jax.Array


class Constant(sf.Model):
    """A constant mean, without the protocol."""

    mean: jax.Array = parameter(sf.constraints.Real(), default=0.0)

    def filter(self, y, x=None):
        terms = jnp.where(jnp.isnan(y), 0.0, norm.logpdf(jnp.nan_to_num(y), self.mean))
        means = jnp.full(len(y), self.mean)
        return Whole(means, means, terms, terms.sum())

    def simulate(self, n, key, x=None):
        return Simulation(self.mean + jax.random.normal(key, (n,)), jnp.full(n, self.mean))
