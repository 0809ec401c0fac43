"""Differentiable score-driven filters and outlier-robust state-space estimation."""

import importlib
import os
from typing import Any

import jax

# In float32 JAX truncates large coordinates silently, and inside a caller's jit nothing shows it.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

__version__ = "0.1.0"

# Names load on first use, so that a fit does not wait for pandas, Optax or matplotlib.
_SUBPACKAGES = (
    "bellman",
    "bounds",
    "densities",
    "experiments",
    "forecasting",
    "io",
    "kalman",
    "plots",
    "robust",
    "solvers",
    "tracks",
)
_HOMES = {
    "Model": "_core.model",
    "filter": "_host.verbs",
    "simulate": "_host.verbs",
    "smooth": "_host.verbs",
    "log_likelihood": "_host.verbs",
    "Explicit": "score",
    "Implicit": "score",
    "ScoreFilter": "score",
    "KalmanRate": "score",
    "NetworkRate": "score",
    "RateRule": "score",
    "ConvergenceWarning": "_core.status",
    "Status": "_core.status",
    "Fit": "fitting",
    "fit": "fitting",
    "fit_many": "fitting",
    "filter_many": "fitting",
    "tune": "fitting.tuning",
    "forecast": "forecasting",
    "load": "io.saved",
    "resume": "io.saved",
    "save": "io.saved",
}

__all__ = [*_SUBPACKAGES, *_HOMES, "constraints", "losses"]


def __getattr__(name: str) -> Any:
    if name == "constraints":
        return importlib.import_module(f"{__name__}._core.constraints")
    if name == "losses":
        return importlib.import_module(f"{__name__}.fitting.losses")
    if name in _SUBPACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
