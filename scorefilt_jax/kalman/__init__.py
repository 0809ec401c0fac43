"""The Kalman filter and smoother, and linear Gaussian models to run them on."""

from scorefilt_jax.kalman.arma import ARMA
from scorefilt_jax.kalman.components import Level, Regressors, Trend
from scorefilt_jax.kalman.ctcrw import CTCRW
from scorefilt_jax.kalman.custom import LinearGaussian
from scorefilt_jax.kalman.dcrw import DCRW
from scorefilt_jax.kalman.factored import FactoredState
from scorefilt_jax.kalman.model import StateSpaceModel
from scorefilt_jax.kalman.parallel import parallel_in_time
from scorefilt_jax.kalman.ready import (
    Autoregression,
    LocalLevel,
    LocalLinearTrend,
    Regression,
    Seasonal,
)
from scorefilt_jax.kalman.results import Band, Components, Filtered, Smoothed
from scorefilt_jax.kalman.seasons import Cycle, Season
from scorefilt_jax.kalman.steps import (
    Forecast,
    State,
    Step,
    initial_state,
    observe,
    predict,
    update,
)
from scorefilt_jax.kalman.structural import Structural
from scorefilt_jax.kalman.system import Matrices, System

__all__ = [
    "ARMA",
    "CTCRW",
    "DCRW",
    "Autoregression",
    "Band",
    "Components",
    "Cycle",
    "FactoredState",
    "Filtered",
    "Forecast",
    "Level",
    "LinearGaussian",
    "LocalLevel",
    "LocalLinearTrend",
    "Matrices",
    "Regression",
    "Regressors",
    "Season",
    "Seasonal",
    "Smoothed",
    "State",
    "StateSpaceModel",
    "Step",
    "Structural",
    "System",
    "Trend",
    "initial_state",
    "observe",
    "parallel_in_time",
    "predict",
    "update",
]
