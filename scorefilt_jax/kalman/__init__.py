"""The Kalman filter and smoother, and linear Gaussian models to run them on."""

from scorefilt_jax.kalman.autoregression import Autoregression
from scorefilt_jax.kalman.ctcrw import CTCRW
from scorefilt_jax.kalman.custom import LinearGaussian
from scorefilt_jax.kalman.model import Filtered, Smoothed, StateSpaceModel
from scorefilt_jax.kalman.parallel import parallel_in_time
from scorefilt_jax.kalman.ready import DCRW, LocalLevel
from scorefilt_jax.kalman.regression import Regression
from scorefilt_jax.kalman.steps import (
    Forecast,
    State,
    Step,
    initial_state,
    observe,
    predict,
    update,
)
from scorefilt_jax.kalman.structural import LocalLinearTrend, Seasonal
from scorefilt_jax.kalman.system import Matrices, System

__all__ = [
    "CTCRW",
    "DCRW",
    "Autoregression",
    "Filtered",
    "Forecast",
    "LinearGaussian",
    "LocalLevel",
    "LocalLinearTrend",
    "Matrices",
    "Regression",
    "Seasonal",
    "Smoothed",
    "State",
    "StateSpaceModel",
    "Step",
    "System",
    "initial_state",
    "observe",
    "parallel_in_time",
    "predict",
    "update",
]
