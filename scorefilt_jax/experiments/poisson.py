"""Implicit against explicit filters on Poisson counts whose log mean is an autoregression.

The state has mean 0 and persistence 0.98, and starts from its stationary law. Of 5000 rows, the
second half is scored: the mean squared error is that of the filtered log mean. A run fails if
that error is 10 or more, or not finite.
"""

import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.status import ConvergenceWarning
from scorefilt_jax.bellman import BellmanFilter
from scorefilt_jax.densities import BY_NAME
from scorefilt_jax.densities.counts import draw_poisson
from scorefilt_jax.experiments.replicate import keys_of
from scorefilt_jax.experiments.results import Results
from scorefilt_jax.experiments.runner import run
from scorefilt_jax.fitting import fit_many
from scorefilt_jax.score import Explicit, Implicit, ScoreFilter

__all__ = ["fitted", "fixed", "paths"]

LENGTH, PERSISTENCE = 5000, 0.98
FAILING_MSE, LARGE_ERROR = 10.0, 10.0
SETTINGS = (
    {"state_sd": 0.15, "learning_rate": 0.12},
    {"state_sd": 0.30, "learning_rate": 0.25},
)
UPDATES = {
    "implicit": Implicit(),
    "implicit, scaling 0.5": Implicit(0.5),
    "explicit, scaling 0": Explicit(0),
    "explicit, scaling 0.5": Explicit(0.5),
    "explicit, scaling 1": Explicit(1),
}
RIVALS = tuple(name for name in UPDATES if name.startswith("explicit"))


def fixed(replications: int = 1000, **options: Any) -> Results:
    """Five filters at the true mean and persistence, with a given learning rate.

    Besides ``mse``, three measures say whether at any row the error was below −10
    (``overshoots_down``), above 10 (``overshoots_up``) or not finite (``overflows``).
    ``options`` go to ``run``.
    """
    traced = tuple(SETTINGS[0])
    return run(
        _fixed, SETTINGS, replications=replications, name="poisson", traced=traced, **options
    )


def fitted(replications: int = 64, **options: Any) -> Results:
    """Four filters, fitted by maximum likelihood to the first half of each series.

    A search that did not converge is scored where it stopped, and ``converged`` gives the share
    that did. ``options`` go to ``run``.
    """
    grid = {"state_sd": [setting["state_sd"] for setting in SETTINGS]}
    return run(
        _fitted, grid, replications=replications, name="poisson-fitted", batched=True, **options
    )


@jax.jit
def paths(
    seed: Any, replication: Any, state_sd: Any, learning_rate: Any
) -> tuple[Array, dict[str, Array]]:
    """The true log mean in one replication of ``fixed``, and each filter's estimate of it."""
    return _paths(keys_of(seed, jnp.atleast_1d(replication))[0], state_sd, learning_rate)


def _simulate(key: Array, state_sd: Any) -> tuple[Array, Array]:
    state_key, count_key = jax.random.split(key)
    model = BellmanFilter(BY_NAME["poisson"](), 0.0, PERSISTENCE, state_sd**2)
    states = model.simulate(LENGTH, state_key).states
    # One key for all the counts is four times as fast as the model's key for each row.
    return draw_poisson(count_key, jnp.exp(states)), states


def _paths(key: Array, state_sd: Any, learning_rate: Any) -> tuple[Array, dict[str, Array]]:
    y, truth = _simulate(key, state_sd)
    return truth, {
        name: ScoreFilter(BY_NAME["poisson"](), update, 0.0, PERSISTENCE, learning_rate)
        .filter(y)
        .filtered
        for name, update in UPDATES.items()
    }


def _score(errors: Array) -> dict[str, Array]:
    mse = jnp.mean(errors[LENGTH // 2 :] ** 2)
    return {
        "mse": jnp.where(mse < FAILING_MSE, mse, jnp.nan),
        "overshoots_down": jnp.any(errors < -LARGE_ERROR),
        "overshoots_up": jnp.any(errors > LARGE_ERROR),
        "overflows": ~jnp.all(jnp.isfinite(errors)),
    }


def _fixed(key: Array, state_sd: Array, learning_rate: Array) -> dict[str, Any]:
    truth, estimates = _paths(key, state_sd, learning_rate)
    return {name: _score(estimate - truth) for name, estimate in estimates.items()}


@Program
def _simulate_each(keys: Array, state_sd: np.ndarray) -> tuple[Array, Array]:
    return jax.vmap(_simulate, (0, None))(keys, state_sd)


@Program
def _mse_each(models: ScoreFilter, ys: Array, truths: Array) -> Array:
    def one(model: ScoreFilter, y: Array, truth: Array) -> Array:
        return _score(model.filter(y).filtered - truth)["mse"]

    return eqx.filter_vmap(one)(models, ys, truths)


def _fitted(keys: Array, state_sd: float) -> dict[str, Any]:
    """In batches, which are faster here than traced fits, and need no tracing in a later run."""
    ys, truths = jax.device_get(_simulate_each(keys, np.asarray(state_sd)))
    scores = {}
    for name in ("implicit", *RIVALS):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fits = fit_many(ScoreFilter(BY_NAME["poisson"](), UPDATES[name]), ys[:, : LENGTH // 2])
        scores[name] = {
            "mse": np.asarray(_mse_each(fits.model, ys, truths)),
            "learning_rate": fits.parameters["learning_rate"],
            "persistence": fits.parameters["persistence"],
            "converged": fits.converged,
        }
    return scores
