"""What follows a fit: forecasts, refits, the bootstrap, risk and diagnostics."""

from scorefilt_jax._core.protocol import Future
from scorefilt_jax.densities.prediction import DensityPrediction, GaussianPrediction, Prediction
from scorefilt_jax.forecasting.backtests import Backtest, Verdict, backtest
from scorefilt_jax.forecasting.comparison import compare
from scorefilt_jax.forecasting.forecasts import Forecast
from scorefilt_jax.forecasting.losses import (
    DieboldMariano,
    diebold_mariano,
    joint_loss,
    quantile_loss,
)
from scorefilt_jax.forecasting.many import Forecasts, forecast
from scorefilt_jax.forecasting.predictions import Predictive, predictive
from scorefilt_jax.forecasting.resampling import Bootstrap, bootstrap
from scorefilt_jax.forecasting.windows import Rolling, rolling

__all__ = [
    "Backtest",
    "Bootstrap",
    "DensityPrediction",
    "DieboldMariano",
    "Forecast",
    "Forecasts",
    "Future",
    "GaussianPrediction",
    "Prediction",
    "Predictive",
    "Rolling",
    "Verdict",
    "backtest",
    "bootstrap",
    "compare",
    "diebold_mariano",
    "forecast",
    "joint_loss",
    "predictive",
    "quantile_loss",
    "rolling",
]
