"""Tracking a moving least-squares and a moving logistic solution, over many learning rates.

Each of 50 coefficients is an autoregression with mean 0, persistence 0.99 and variance 1 / 50. A
step brings 100 observations with independent standard normal regressors, so their signals have
variance 1. The filters know the mean and persistence. Gaussian noise has variance 1.
"""

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax import bounds
from scorefilt_jax.densities import Bernoulli, Density, Normal
from scorefilt_jax.experiments.results import Results
from scorefilt_jax.experiments.runner import run
from scorefilt_jax.score import Explicit, Implicit, ScoreFilter

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["bound", "study", "table"]

COEFFICIENTS, OBSERVATIONS = 50, 100
LENGTH, WARM_UP = 250, 125
PERSISTENCE = 0.99
STATE_NOISE = (1 - PERSISTENCE**2) / COEFFICIENTS
# A filter that ignores the data has an error of 1.
FAILING_MSE = 1e6
PROBLEMS: dict[str, type[Density]] = {"least squares": Normal, "logistic": Bernoulli}
UPDATES = {"implicit": Implicit(), "explicit": Explicit()}
LEARNING_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0, 100.0)


def study(replications: int = 8, **options: object) -> Results:
    """The squared error, summed over the coefficients and averaged over steps 126 to 250.

    All replications share their regressors. A run fails if its error is a million or more.
    ``options`` go to ``run``.
    """
    grid = {"problem": list(PROBLEMS), "learning_rate": LEARNING_RATES}
    options |= {"name": "regression", "traced": ["learning_rate"]}
    return run(_replicate, grid, replications=replications, **options)  # type: ignore[arg-type]


def table(results: Results) -> "pd.DataFrame":
    """The study's table, with the long-run ``bound`` beside each simulated error."""
    rows = results.table()
    settings = zip(rows["problem"], rows["method"], rows["learning_rate"], strict=True)
    rows["bound"] = [bound(*setting) for setting in settings]
    return rows


@functools.cache
def bound(problem: str, update: str, learning_rate: float) -> float:
    """The long-run bound on the error of one of the study's filters; infinite if it has none."""
    model = _filter(problem, update, learning_rate)
    return float(bounds.mse(model, bounds.Correct(STATE_NOISE), x=_regressors()).asymptotic)


@functools.cache
def _regressors() -> np.ndarray:
    return np.random.RandomState(0).normal(size=(LENGTH, OBSERVATIONS, COEFFICIENTS))


def _filter(problem: str, update: str, learning_rate: Array | float) -> ScoreFilter:
    values = np.zeros(COEFFICIENTS), PERSISTENCE, learning_rate
    return ScoreFilter(PROBLEMS[problem](), UPDATES[update], *values, regressors="moving")


def _replicate(key: Array, problem: str, learning_rate: Array) -> dict[str, dict[str, Array]]:
    state_key, data_key = jax.random.split(key)
    shocks = jax.random.normal(state_key, (LENGTH + 1, COEFFICIENTS))
    _, truth = jax.lax.scan(
        lambda state, shock: (PERSISTENCE * state + STATE_NOISE**0.5 * shock,) * 2,
        shocks[0] / COEFFICIENTS**0.5,
        shocks[1:],
    )
    x = jnp.asarray(_regressors())
    signals = jnp.einsum("tnk,tk->tn", x, truth)
    keys = jax.random.split(data_key, signals.size)
    y = jax.vmap(PROBLEMS[problem]().sample)(keys, signals.ravel()).reshape(signals.shape)

    def error(update: str) -> dict[str, Array]:
        misses = _filter(problem, update, learning_rate).filter(y, x).filtered - truth
        mse = jnp.mean(jnp.sum(misses[WARM_UP:] ** 2, axis=1))
        return {"mse": jnp.where(mse < FAILING_MSE, mse, jnp.nan)}

    return {update: error(update) for update in UPDATES}
