"""The volatilities and correlations of a DCC fit."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from numpy.typing import ArrayLike

from scorefilt_jax.fitting.correlations import CorrelationFit
from scorefilt_jax.plots.figure import COLOURS, ESTIMATE, literal, new_figure, time_axis


def correlations(
    fit: CorrelationFit,
    times: ArrayLike | None = None,
    assets: Sequence[Hashable] | None = None,
    axes: Sequence[Axes] | None = None,
) -> FigureBase:
    """Draw each asset's conditional volatility, and below it each pair's correlation.

    A panel with more than six lines shows their median and spread instead.

    Args:
        fit: The fit of a ``volatility.DCC``.
        times: The horizontal axis; by default the data's pandas index, or the row numbers.
        assets: The names of two or more assets to draw; all by default.
        axes: Two axes to draw in, in place of a new figure.
    """
    if not isinstance(fit, CorrelationFit):
        raise TypeError(f"this figure needs the fit of a volatility.DCC, not {type(fit).__name__}")
    volatility, table = fit.conditional_volatility(), fit.conditional_correlations()
    assets = fit.assets if assets is None else list(assets)
    if len(set(assets)) < 2 or not set(assets) <= set(fit.assets):
        raise ValueError(f"assets must name two or more of {fit.assets}, but it is {assets}")
    pairs, times = list(itertools.combinations(assets, 2)), time_axis(fit.y, times)
    top, bottom = axes or new_figure(2, sharex=True)[1]

    _lines(top, times, volatility[assets].to_numpy(), list(map(str, assets)), "assets")
    _lines(bottom, times, table[pairs].to_numpy(), [f"{a} and {b}" for a, b in pairs], "pairs")
    top.set_ylim(bottom=0)
    top.set_ylabel("volatility")
    bottom.set_ylabel("correlation")
    top.set_title(literal(fit.model.describe()), fontsize="medium")
    return top.figure


def _lines(panel: Axes, times: np.ndarray, rows: np.ndarray, names: list[str], kind: str) -> None:
    if len(names) <= len(COLOURS):
        handles: list = panel.plot(times, rows, linewidth=1)
    else:
        least, low, median, high, most = np.quantile(rows, [0, 0.25, 0.5, 0.75, 1], axis=1)
        handles = [
            *panel.plot(times, median, color=ESTIMATE, linewidth=1),
            panel.fill_between(times, low, high, color=ESTIMATE, alpha=0.3, linewidth=0),
            panel.fill_between(times, least, most, color=ESTIMATE, alpha=0.12, linewidth=0),
        ]
        names = [f"median of {len(names)} {kind}", "middle half", "all"]
    for handle, name in zip(handles, names, strict=True):
        handle.set_label(literal(name))
    # Beside the panel, where it hides no line.
    panel.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
