"""State-space estimation that finds outliers and breaks while it fits."""

from scorefilt_jax.robust import simulators
from scorefilt_jax.robust.doubts import Doubt, DoubtWarning
from scorefilt_jax.robust.fitting import fit, fit_many
from scorefilt_jax.robust.huber import huber_objective, trimmed_objective
from scorefilt_jax.robust.objectives import objective
from scorefilt_jax.robust.online import OnlineFilter, OnlineFiltered
from scorefilt_jax.robust.penalised import estimate
from scorefilt_jax.robust.result import Path, RobustFit, RobustFits
from scorefilt_jax.robust.rules import (
    FastUpdating,
    InverseMultiquadric,
    Mahalanobis,
    NoiseThreshold,
    Threshold,
)
from scorefilt_jax.robust.settings import Settings

__all__ = [
    "Doubt",
    "DoubtWarning",
    "FastUpdating",
    "InverseMultiquadric",
    "Mahalanobis",
    "NoiseThreshold",
    "OnlineFilter",
    "OnlineFiltered",
    "Path",
    "RobustFit",
    "RobustFits",
    "Settings",
    "Threshold",
    "estimate",
    "fit",
    "fit_many",
    "huber_objective",
    "objective",
    "simulators",
    "trimmed_objective",
]
