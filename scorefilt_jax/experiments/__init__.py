"""Monte Carlo experiments over a grid of settings, on any number of devices and hosts."""

from scorefilt_jax.experiments import dcrw, local_level, poisson, regression
from scorefilt_jax.experiments.hosts import connect
from scorefilt_jax.experiments.results import Results
from scorefilt_jax.experiments.runner import load, run

__all__ = ["Results", "connect", "dcrw", "load", "local_level", "poisson", "regression", "run"]
