"""Fits to a sequence of overlapping windows, each helped by an earlier one and never a later."""

from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import numpy as np

from scorefilt_jax._backend import devices
from scorefilt_jax._core.status import Status
from scorefilt_jax._host.batch import CPU_LANES, Batch, member, rows_at_once
from scorefilt_jax.fitting.likelihood import Optimum, Settings, maximise


def in_sequence(batch: Batch, settings: Settings, stride: int) -> Optimum:
    """Search every ``stride``-th window in full, and let it lead those up to the next.

    A follower first tries steps with its leader's Hessian, then an ordinary search from the
    leader's optimum, and at last a full search. Covariances in the result are not to be used.
    """
    count, lengths = len(batch.series), batch.lengths
    leaders = np.arange(count) // stride * stride
    fitting = rows_at_once(*next(filter(None, batch.series))) // lengths.max()
    size = int(np.clip(fitting, 1, count))
    if devices.on_cpu():
        size = CPU_LANES * int(np.clip(count // 256, 1, 16))
    size = -(-size // devices.count()) * devices.count()

    def search(series: list[Any], chosen: np.ndarray, starts: str, borrow: bool = False) -> Optimum:
        def run(models: Any, ys: np.ndarray, xs: Any) -> Optimum:
            return maximise(models[0], ys, xs, replace(settings, starts=starts), models[1])

        members: list[Any] = [None] * count
        for i in np.flatnonzero(chosen):
            members[i] = (
                (series[i][0], best.covariance[leaders[i]] if borrow else None),
                *series[i][1:],
            )
        return Batch(members, {}).apply(run, shape=(size, int(lengths.max())))

    def improve(series: list[Any], chosen: np.ndarray, starts: str, borrow: bool = False) -> None:
        if chosen.any():
            found = jax.tree.leaves(search(series, chosen, starts, borrow))
            for whole, part in zip(jax.tree.leaves(best), found, strict=True):
                if eqx.is_array(whole):
                    whole[chosen] = part[chosen]

    followers = (lengths > 0) & (lengths[leaders] > 0) & (leaders != np.arange(count))
    best = search(batch.series, (lengths > 0) & ~followers, "all")
    warm = followers & (best.status[leaders] == Status.CONVERGED)
    best.status[followers] = Status.NO_FINITE_START
    started, models = list(batch.series), {}
    for index in np.flatnonzero(warm):
        model, y, x = batch.series[index]  # type: ignore[misc]
        # Only parameters carry over: a window keeps the mean of its own regressors.
        if (pair := (id(model), leaders[index])) not in models:
            models[pair] = model.with_parameters(member(best.model, pair[1]).parameters())
        started[index] = (models[pair], y, x)

    # At a bound or a corner, the leader's Hessian does not describe the likelihood.
    smooth = not member(best.model, 0).kinked
    improve(started, warm & best.identified[leaders].all(axis=1) & smooth, "model", borrow=True)
    left = warm & (best.status != Status.CONVERGED)
    improve(started, left, "model")
    new_bound = left & np.any(best.identified < best.identified[leaders], axis=1)
    improve(batch.series, followers & (best.status != Status.CONVERGED) | new_bound, "all")
    return best
