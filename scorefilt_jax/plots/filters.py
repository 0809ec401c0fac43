"""The moving parameters of a score-driven fit, over its data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from scorefilt_jax._core.arrays import without_flagged
from scorefilt_jax._host import verbs
from scorefilt_jax._host.inputs import as_rows
from scorefilt_jax.densities.marginals import moving_values
from scorefilt_jax.plots.figure import DATA, ESTIMATE, OUTLIER, literal, new_figure, time_axis


def filtered(
    fit: Any, times: Any = None, label: str = "y", axes: Sequence[Axes] | None = None
) -> Any:
    """Draw the data of a score-driven fit and its filtered parameters, in natural units.

    A parameter in the units of the data, such as a mean, is drawn over them. Each other one gets
    a panel below, and a scale or variance also shows as a band of two either side of the centre.
    The outliers of a robust fit are marked, at the edge of the view if they lie beyond it.

    Args:
        fit: The fit of a ``ScoreFilter`` to one series.
        times: The horizontal axis; by default the data's pandas index, or the row numbers.
        label: The name of the data.
        axes: Axes to draw in, in place of a new figure: the data's, then those of any panels.
    """
    rows, density = as_rows(fit.y), fit.model.density
    outliers = np.asarray(getattr(fit, "outliers", np.zeros(len(rows), bool)))
    y = without_flagged(rows, outliers)
    times = time_axis(fit.y, times)
    result = verbs.filter(fit.model, y, fit.x)
    # With moving coefficients the state is not the density's, but the signal is.
    stage = "filtered" if result.filtered.shape == result.signal.shape else "predicted"
    states = result.filtered if stage == "filtered" else result.signal
    paths = moving_values(density, states)
    over = next((name for name in paths if name in (density.CENTRE, "mean")), None)
    below = [name for name in paths if name != over]
    top, *panels = axes or new_figure(1 + len(below), sharex=True)[1]

    top.plot(times, y, ".", color=DATA, markersize=3 if len(y) < 1000 else 1.5)
    if over is not None:
        lines = top.plot(times, paths[over], linewidth=1.2)
        lines[0].set_label(f"{stage} {over}")
    spread = paths.get("scale", np.sqrt(paths["variance"]) if "variance" in paths else None)
    if spread is not None and density.CENTRE is not None and y.ndim == 1:
        centre = np.asarray((density.values | paths)[density.CENTRE])
        name = "scale" if "scale" in paths else "standard deviation"
        band: dict[str, Any] = {
            "color": ESTIMATE,
            "alpha": 0.3,
            "linewidth": 0,
            "label": f"± 2 {name}s",
        }
        top.fill_between(times, centre - 2 * spread, centre + 2 * spread, **band)
    if outliers.any():
        _mark_outliers(top, times[outliers], rows[outliers])
    if top.get_legend_handles_labels()[0]:
        top.legend(loc="upper right", fontsize="small", ncols=2)
    top.set_ylabel(literal(label))
    top.set_title(literal(fit.model.describe()), fontsize="medium")
    for panel, name in zip(panels, below, strict=False):
        panel.plot(times, paths[name].reshape(len(y), -1), linewidth=1)
        panel.set_ylabel(f"{stage} {name}")
    return top.figure


def _mark_outliers(panel: Axes, times: np.ndarray, rows: np.ndarray) -> None:
    """Wild values would flatten the rest, so the view grows by a quarter at most on each side."""
    low, high = panel.get_ylim()
    times, values = np.repeat(times, rows[0].size), rows.ravel()
    shown = np.clip(values, low - (high - low) / 4, high + (high - low) / 4)
    for which, marker, label in (
        (shown == values, "o", "outliers"),
        (np.abs(shown - values) > 0, "X", "outliers beyond the view"),
    ):
        if which.any():
            panel.plot(times[which], shown[which], marker, color=OUTLIER, ms=5, label=label)
    # Room for the legend, which must hide none of them.
    low, high = panel.get_ylim()
    panel.set_ylim(low, high + (high - low) / 6)
