"""Guarantees for score-driven filters: stability, bounds on the error, and tuning by them."""

from scorefilt_jax.bounds.assumptions import Correct, Misspecified
from scorefilt_jax.bounds.certificates import Stability, empirical_rate, stability
from scorefilt_jax.bounds.errors import ErrorBound, mse
from scorefilt_jax.bounds.minimise import tune
from scorefilt_jax.bounds.moments import Estimate, estimate
from scorefilt_jax.bounds.simulation import simulated_mse

__all__ = [
    "Correct",
    "ErrorBound",
    "Estimate",
    "Misspecified",
    "Stability",
    "empirical_rate",
    "estimate",
    "mse",
    "simulated_mse",
    "stability",
    "tune",
]
