"""Observation densities for score-driven filters."""

from scorefilt_jax.densities import supports
from scorefilt_jax.densities.base import Density, Parameter
from scorefilt_jax.densities.counts import Bernoulli, NegativeBinomial, Poisson
from scorefilt_jax.densities.custom import Custom
from scorefilt_jax.densities.elliptical import MultivariateNormal, MultivariateStudentT
from scorefilt_jax.densities.positive import Exponential, Gamma, Weibull
from scorefilt_jax.densities.real import Normal, StudentT

BY_NAME: dict[str, type[Density]] = {
    "normal": Normal,
    "student-t": StudentT,
    "poisson": Poisson,
    "negative-binomial": NegativeBinomial,
    "bernoulli": Bernoulli,
    "exponential": Exponential,
    "gamma": Gamma,
    "weibull": Weibull,
}

__all__ = [
    "BY_NAME",
    "Bernoulli",
    "Custom",
    "Density",
    "Exponential",
    "Gamma",
    "MultivariateNormal",
    "MultivariateStudentT",
    "NegativeBinomial",
    "Normal",
    "Parameter",
    "Poisson",
    "StudentT",
    "Weibull",
    "supports",
]
