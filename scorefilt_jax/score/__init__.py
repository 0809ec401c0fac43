"""Score-driven filters, implicit and explicit."""

from scorefilt_jax.score.model import ScoreFilter
from scorefilt_jax.score.rates import KalmanRate, NetworkRate, RateRule, Row
from scorefilt_jax.score.recursion import Filtered, State, Step
from scorefilt_jax.score.updates import Explicit, Implicit

__all__ = [
    "Explicit",
    "Filtered",
    "Implicit",
    "KalmanRate",
    "NetworkRate",
    "RateRule",
    "Row",
    "ScoreFilter",
    "State",
    "Step",
]
