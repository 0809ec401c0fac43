"""The Bellman filter and smoother: a Gaussian state behind any density, with uncertainty bands."""

from scorefilt_jax.bellman.model import BellmanFilter
from scorefilt_jax.bellman.results import Filtered, Smoothed, State, Step

__all__ = ["BellmanFilter", "Filtered", "Smoothed", "State", "Step"]
