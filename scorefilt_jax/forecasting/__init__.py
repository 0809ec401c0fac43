"""What follows a fit: forecasts, refits, the bootstrap, risk and diagnostics."""

from scorefilt_jax.densities.prediction import DensityPrediction, GaussianPrediction, Prediction
from scorefilt_jax.forecasting.backtests import Backtest, Verdict, backtest
from scorefilt_jax.forecasting.comparison import compare
from scorefilt_jax.forecasting.forecasts import Forecast, forecast
from scorefilt_jax.forecasting.predictions import Predictive, predictive
from scorefilt_jax.forecasting.resampling import Bootstrap, bootstrap
from scorefilt_jax.forecasting.windows import Rolling, rolling

__all__ = [
    "Backtest",
    "Bootstrap",
    "DensityPrediction",
    "Forecast",
    "GaussianPrediction",
    "Prediction",
    "Predictive",
    "Rolling",
    "Verdict",
    "backtest",
    "bootstrap",
    "compare",
    "forecast",
    "predictive",
    "rolling",
]
