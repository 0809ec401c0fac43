"""The bounds on a filter's error against its simulated error, on the local level model.

The level is a random walk with variance 0.5 a step, seen through noise of variance 2. There the
bound for a correctly specified state is exact, at every learning rate and for both updates.
"""

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax import bounds
from scorefilt_jax.densities import BY_NAME
from scorefilt_jax.experiments.results import Results
from scorefilt_jax.experiments.runner import run
from scorefilt_jax.score import Explicit, Implicit, ScoreFilter

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["bound", "study", "table"]

STATE_VARIANCE, OBSERVATION_VARIANCE = 0.5, 2.0
LENGTH, WARM_UP = 1000, 200
UPDATES = {"implicit": Implicit(), "explicit": Explicit()}
# The explicit filter is unstable from twice the observation variance on.
LEARNING_RATES = {
    "implicit": (0.1, 0.2, 0.4, 0.8, 1.28, 2.0, 3.0, 5.0, 10.0, 20.0),
    "explicit": (0.1, 0.2, 0.4, 0.8, 1.28, 2.0, 3.0, 3.6),
}


def study(replications: int = 1000, **options: Any) -> Results:
    """The mean squared error over rows 201 to 1000, by update and learning rate.

    ``options`` go to ``run``.
    """
    grid = [{"update": name, "learning_rate": rates} for name, rates in LEARNING_RATES.items()]
    options |= {"name": "local-level", "traced": ["learning_rate"]}
    return run(_replicate, grid, replications=replications, **options)


def table(results: Results) -> "pd.DataFrame":
    """The study's table, with the long-run ``bound`` beside each simulated error, and the
    ``misspecified_bound``, which knows only the size of the level's steps."""
    rows = results.table()
    for column, correct in (("bound", True), ("misspecified_bound", False)):
        settings = zip(rows["update"], rows["learning_rate"], strict=True)
        rows[column] = [bound(update, rate, correct) for update, rate in settings]
    return rows


def bound(update: str, learning_rate: float, correct: bool = True) -> float:
    """The long-run bound on the mean squared error of one of the study's filters."""
    known = (bounds.Correct if correct else bounds.Misspecified)(STATE_VARIANCE)
    return float(bounds.mse(_filter(update, learning_rate), known).asymptotic)


def _filter(update: str, learning_rate: Any) -> ScoreFilter:
    density = BY_NAME["normal"](varying="mean", variance=OBSERVATION_VARIANCE)
    return ScoreFilter(density, UPDATES[update], 0.0, 1.0, learning_rate)


def _replicate(key: Array, update: str, learning_rate: Array) -> dict[str, Array]:
    steps, noise = jax.random.normal(key, (2, LENGTH))
    level = jnp.cumsum(steps) * STATE_VARIANCE**0.5
    y = level + noise * OBSERVATION_VARIANCE**0.5
    errors = _filter(update, learning_rate).filter(y).filtered - level
    return {"mse": jnp.mean(errors[WARM_UP:] ** 2)}
