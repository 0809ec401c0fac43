"""Error bounds beside simulated errors, and the Bellman filter's bands."""

from typing import Any

import numpy as np

from scorefilt_jax import bounds
from scorefilt_jax.bounds import contraction
from scorefilt_jax.bounds.assumptions import Known
from scorefilt_jax.plots.figure import COLOURS, DATA, ESTIMATE, Figure, new_figure
from scorefilt_jax.score import ScoreFilter

_PATHS, _STEPS, _RATES = 2000, 100, 25


def error_bound(model: ScoreFilter, known: Known, *, key: Any = 0) -> Figure:
    """The bound and the simulated mean squared error, against time and against the learning rate.

    Args:
        model: A ``ScoreFilter`` that ``bounds.mse`` covers.
        known: ``bounds.Correct`` or ``bounds.Misspecified``.
        key: A random key or a seed for ``bounds.simulated_mse``.

    Raises:
        ValueError: If no learning rate near the model's has a finite bound.
    """
    bound, own = bounds.mse(model, known), np.asarray(model.learning_rate)
    if bound.stability.obstacle:
        raise ValueError(f"there is nothing to draw; {bound.reason}")
    if not own.any():
        raise ValueError("the learning rate is 0, so there is no range of rates to draw")
    factors = np.geomspace(1 / 30, 30, _RATES)
    models = [model.with_parameters({"learning_rate": factor * own}) for factor in factors]
    limits = np.array([bounds.mse(other, known).asymptotic for other in models])
    if not np.isfinite(limits).any():
        raise ValueError(f"there is nothing to draw; {bound.reason}")
    paths = np.array(
        [bounds.simulated_mse(m, known, _STEPS, paths=_PATHS, key=key) for m in models]
    )

    figure, (by_time, by_rate) = new_figure(1, 2, size=(10, 3.8))
    steps, path = np.arange(1, _STEPS + 1), paths[_RATES // 2]
    by_time.plot(steps, bound.filtered(steps), color=ESTIMATE, label="bound")
    by_time.plot(steps, path, ".", markersize=4, color=COLOURS[1], label="simulated")
    if np.isfinite(bound.asymptotic):
        by_time.axhline(bound.asymptotic, color=DATA, linestyle=":", label="long-run bound")
    by_time.set(xlabel="row", ylabel="mean squared error of the filtered state", ylim=(0, None))

    largest = np.linalg.eigvalsh(own)[-1] if own.ndim == 2 else own.max()
    settled = paths[:, -_STEPS // 4 :].mean(axis=1)
    by_rate.loglog(largest * factors, limits, color=ESTIMATE, label="long-run bound")
    label = f"simulated, rows {_STEPS - _STEPS // 4 + 1} to {_STEPS}"
    by_rate.loglog(largest * factors, settled, ".", color=COLOURS[1], label=label)
    by_rate.axvline(largest, color=DATA, linestyle="--", label="this model")
    # An unstable filter's error would flatten everything else.
    lowest = np.nanmin([*settled, *limits])
    by_rate.set_ylim(lowest / 1.5, 1.5 * min(limits[np.isfinite(limits)].max(), 30 * limits.min()))
    by_rate.set_xlabel("learning rate" + " (largest eigenvalue)" * (own.ndim > 0))
    by_time.legend(frameon=False)
    by_rate.legend(edgecolor="none", framealpha=1)
    update = "Implicit" if contraction.is_implicit(model) else "Explicit"
    moments = ", estimated moments" * known.estimated
    figure.suptitle(f"{update} update, {type(known).__name__.lower()} dynamics{moments}")
    return figure


def state_band(result: Any, level: float = 0.95, truth: Any = None) -> Figure:
    """A Bellman filter's or smoother's estimate of each coordinate of the state, with its band.

    Args:
        result: From ``filter`` or ``smooth`` with a ``bellman.BellmanFilter``.
        level: The probability that the band holds the state at any one row.
        truth: The true states, if they are known.
    """
    stage = "smoothed" if hasattr(result, "smoothed") else "filtered"
    estimate = getattr(result, stage)
    times = np.asarray(getattr(estimate, "index", np.arange(len(estimate))))
    centre, lower, upper = (
        np.reshape(np.asarray(a), (len(times), -1)) for a in (estimate, *result.band(level))
    )
    figure, panels = new_figure(centre.shape[1], sharex=True)
    for k, panel in enumerate(panels):
        band: Any = {
            "color": ESTIMATE,
            "alpha": 0.2,
            "linewidth": 0,
            "label": f"{100 * level:g}% band",
        }
        panel.fill_between(times, lower[:, k], upper[:, k], **band)
        if truth is not None:
            states = np.reshape(np.asarray(truth), centre.shape)[:, k]
            panel.plot(times, states, color=COLOURS[1], linewidth=1, label="true state")
        panel.plot(times, centre[:, k], color=ESTIMATE, label=stage)
        panel.set_ylabel("state" if len(panels) == 1 else f"state[{k}]")
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    return figure
