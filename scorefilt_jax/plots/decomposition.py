"""A structural model taken apart, with a panel for each component."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from scorefilt_jax._host.inputs import as_rows
from scorefilt_jax._host.labels import Labels
from scorefilt_jax.fitting import Fit
from scorefilt_jax.kalman import Band
from scorefilt_jax.plots.figure import DATA, ESTIMATE, literal, time_axis
from scorefilt_jax.plots.robust import (
    BREAK,
    MOST_PANELS,
    caption,
    in_view,
    mark_outliers,
    panels_for,
)


def components(
    fit: Fit,
    times: Any = None,
    name: str | None = None,
    axes: Sequence[Axes] | None = None,
    level: float = 0.95,
) -> Any:
    """Draw the data with their signal, each component with its band, and what is left.

    A robust fit's outliers are circled, and each break is marked in the components that it moves.

    Args:
        fit: A fit or a robust fit of a structural model, to one series.
        times: The horizontal axis; by default the data's pandas index, or the row numbers.
        name: That of the series; by default, the data's own.
        axes: Axes to draw in, in place of a new figure: one for the data, each component and noise.
        level: The probability of the bands.
    """
    if not isinstance(fit, Fit) or fit.is_batch:
        raise TypeError("this figure needs one fit: the result of fit or robust.fit, or fits[i]")
    y, bands = as_rows(fit.y).reshape(len(fit.y), -1), _shown(fit)
    if y.shape[1] > 1 or not bands:
        raise ValueError(f"this figure is for a structural model of one series, not {fit!r}")
    times, fitted = time_axis(fit.y, times), np.reshape(fit.signal.mean, (-1, 1))
    outliers = np.asarray(getattr(fit, "outliers", np.zeros(len(y), bool)))
    has_noise = "observation_variance" in fit.parameters
    heights = [2.0] + [1.0] * (len(bands) + has_noise)
    size = 8, 0.8 + 1.15 * sum(heights)
    top, *others = panels_for(axes, len(heights), sharex=True, size=size, height_ratios=heights)
    middle, bottom = others[: len(bands)], others[-1]
    for panel, rows, centre in [(top, y, fitted), (bottom, y - fitted, 0 * fitted)][
        : 1 + has_noise
    ]:
        shown, beyond = in_view(rows, centre, outliers)
        panel.plot(times, shown, ".", color=DATA, markersize=3 if len(y) < 1000 else 1.5)
        panel.plot(times, centre, color=ESTIMATE, linewidth=0.9, label="smoothed")
        mark_outliers(panel, times, shown[:, 0], outliers, beyond)
    for panel, (key, band) in zip(middle, bands.items(), strict=True):
        panel.fill_between(times, *band.interval(level), color=ESTIMATE, alpha=0.25, lw=0)
        panel.plot(times, np.asarray(band.mean), color=ESTIMATE, linewidth=1.0)
        panel.set_ylabel(literal(key).replace("effect of ", "effect of\n", 1))
    breaks = getattr(fit, "component_breaks", {})
    marks = [(top, np.asarray(getattr(fit, "breaks", False)))]
    marks += [(panel, breaks.get(key, False)) for panel, key in zip(middle, bands, strict=True)]
    for panel, where in marks:
        if np.any(where):
            along = panel.get_xaxis_transform()
            panel.vlines(
                times[np.asarray(where)], 0, 1, BREAK, "dashed", label="breaks", transform=along
            )
    top.set_ylabel(literal(name or Labels.of(fit.y).name or "y"))
    bottom.set_ylabel("noise" if has_noise else bottom.get_ylabel())
    bottom.set_xlabel(literal(getattr(Labels.of(fit.y).index, "name", None) or ""))
    caption(top, fit)
    top.figure.align_ylabels()
    return top.figure


def _shown(fit: Fit) -> dict[str, Band]:
    """Without effects that stay constant, or that are too many."""
    bands = dict(fit.components)
    if bands and fit.model.effects_drift and len(bands) <= MOST_PANELS:
        return bands
    return {key: band for key, band in bands.items() if not key.startswith("effect of ")}
