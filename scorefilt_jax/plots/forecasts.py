"""A forecast fan, a panel of residual diagnostics, and value at risk over the data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter, DateLocator
from scipy import signal, stats

from scorefilt_jax._host.inputs import as_rows
from scorefilt_jax._host.labels import Labels
from scorefilt_jax.forecasting import Forecast, Predictive, Rolling, predictive
from scorefilt_jax.plots.figure import (
    DATA,
    ESTIMATE,
    OUTLIER,
    literal,
    new_figure,
    row_labels,
    time_axis,
)

MOST_PANELS = 6
_BAND: dict[str, Any] = {"color": DATA, "alpha": 0.25, "linewidth": 0}


def _columns(rows: Any) -> np.ndarray:
    return np.asarray(rows, dtype=float).reshape(len(rows), -1)


def _names(data: Any) -> list[str]:
    count, columns = _columns(as_rows(data)).shape[1], Labels.of(data).columns
    if columns is None:
        name = getattr(data, "name", None) or "y"
        columns = [name] if count == 1 else [f"{name}[{column}]" for column in range(count)]
    return [literal(name) for name in columns]


def _tidy_dates(panel: Axes) -> None:
    if isinstance(locator := panel.xaxis.get_major_locator(), DateLocator):
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator, locator.tz))


def fan(
    forecast: Forecast,
    history: int | None = None,
    levels: Sequence[float] | None = None,
    axes: Sequence[Axes] | None = None,
) -> Any:
    """Draw the end of a series, and the median and intervals of its forecast.

    Args:
        forecast: The result of ``forecast``. Its first six columns get a panel each.
        history: How many past rows to show; by default four horizons, and at least 40.
        levels: The probabilities of the bands; by default 50% and the forecast's own.
        axes: Axes to draw in, in place of a new figure.
    """
    median = _columns(forecast.median)
    past = np.empty((0, median.shape[1])) if forecast.y is None else _columns(as_rows(forecast.y))
    before, after = row_labels(forecast.y), row_labels(forecast.median)
    if forecast.y is None and after is not None:
        before = after[:0]
    elif before is None or after is None or not _follows(before, after):
        before, after = np.arange(len(past)), len(past) + np.arange(len(median))
    history = max(4 * len(median), 40) if history is None else history
    shown = slice(max(len(past) - history, 0), None)
    levels = sorted({0.5, forecast.level} if levels is None else levels, reverse=True)
    bands = [list(map(_columns, forecast.interval(level))) for level in levels]
    names = _names(forecast.median if forecast.y is None else forecast.y)
    axes = axes or new_figure(min(median.shape[1], MOST_PANELS), sharex=True)[1]
    for column, panel in enumerate(axes[: median.shape[1]]):
        panel.plot(
            before[shown], past[shown, column], ".-", color=DATA, markersize=3, linewidth=0.8
        )
        for depth, (level, (lower, upper)) in enumerate(zip(levels, bands, strict=True)):
            style: dict[str, Any] = {"color": ESTIMATE, "alpha": 0.2 + 0.2 * depth / len(levels)}
            # One step has no width to fill.
            draw = panel.fill_between if len(median) > 1 else panel.vlines
            width = 0 if len(median) > 1 else 8
            label = f"{100 * level:g}%"
            draw(after, lower[:, column], upper[:, column], linewidth=width, label=label, **style)
        marker = "." if len(median) <= 30 else ""
        panel.plot(after, median[:, column], marker=marker, color=ESTIMATE, label="median")
        if forecast.statistic is not None:
            path = _columns(forecast.parameter("location").mean)
            panel.plot(after, path, marker=marker, color=OUTLIER, label=forecast.statistic)
        panel.set_ylabel("" if forecast.y is None else names[column])
        _tidy_dates(panel)
    axes[0].legend(loc="upper left", fontsize="small", ncols=len(levels) + 2)
    axes[0].set_title(literal(f"Forecast of {forecast.name}"), fontsize="medium")
    return axes[0].figure


def _follows(before: Any, after: Any) -> bool:
    return (before.dtype.kind == "M") == (after.dtype.kind == "M") and after[0] > before[-1]


def _predictions(source: Any) -> Predictive:
    if isinstance(source, Rolling):
        return source.predictive
    return source if isinstance(source, Predictive) else predictive(source)


def diagnostics(source: Any, column: int = 0, key: int = 0) -> Any:
    """Draw a fit's quantile residuals: over time, as a PIT histogram, against normal quantiles,
    and as autocorrelations of their values and squares. Grey bands are pointwise, at 95%.

    Args:
        source: A fit, a robust fit, or a result of ``rolling`` or ``predictive``.
        column: Which column of the data, by position.
        key: The seed that spreads the residuals of counts.
    """
    predictions = _predictions(source)
    residuals = _columns(predictions.quantile_residuals(key))
    if not 0 <= column < residuals.shape[1]:
        raise ValueError(f"column must be from 0 to {residuals.shape[1] - 1}, but it is {column}")
    residuals = residuals[:, column]
    seen = np.sort(residuals[~np.isnan(residuals)])
    if (n := len(seen)) < 5:
        raise ValueError(f"diagnostics need at least 5 residuals, but there are {n}")
    figure, (in_time, histogram, quantiles, memory) = new_figure(2, 2, size=(10, 6.5))
    names = _names(predictions.y)
    figure.suptitle(literal(predictions.name) + (f"; {names[column]}" if len(names) > 1 else ""))

    in_time.axhspan(-1.96, 1.96, **_BAND)
    in_time.plot(time_axis(predictions.y), residuals, ".", markersize=3 if n < 1000 else 1.5)
    in_time.set_ylabel("quantile residual")
    _tidy_dates(in_time)

    bins = int(np.clip(n // 20, 5, 20))
    histogram.hist(stats.norm.cdf(seen), bins, range=(0, 1), density=True, rwidth=0.9, alpha=0.8)
    histogram.axhspan(*(np.array(stats.binom.interval(0.95, n, 1 / bins)) * bins / n), **_BAND)
    histogram.set(xlabel="PIT", ylabel="density")

    ranks = np.arange(1, n + 1)
    expected = stats.norm.ppf((ranks - 0.375) / (n + 0.25))
    limits = stats.norm.ppf(stats.beta.interval(0.95, ranks, n + 1 - ranks))
    quantiles.fill_between(expected, *limits, **_BAND)
    quantiles.plot(expected, seen, ".", markersize=3)
    quantiles.set(xlabel="normal quantile", ylabel="quantile residual")

    lags = np.arange(1, min(20, n // 4) + 1)
    memory.axhspan(-1.96 / np.sqrt(n), 1.96 / np.sqrt(n), **_BAND)
    for shift, (label, values) in zip(
        (-0.2, 0.2), {"residuals": residuals, "squares": residuals**2}.items(), strict=True
    ):
        centred = np.nan_to_num(values - np.nanmean(values))
        products = signal.correlate(centred, centred)[len(centred) - 1 :]
        memory.bar(lags + shift, products[lags] / products[0], 0.4, label=label)
    memory.set(xlabel="lag", ylabel="autocorrelation")
    memory.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    memory.legend(fontsize="small")
    return figure


def value_at_risk(
    source: Any, level: float = 0.01, tail: str = "lower", axes: Axes | None = None
) -> Any:
    """Draw a series with its value at risk, and mark the rows beyond it and any that have none.

    Args:
        source: A result of ``rolling`` or ``predictive``, or a fit, of one column.
        level: The chance of an exceedance.
        tail: ``"lower"`` or ``"upper"``.
        axes: The axes to draw in, in place of a new figure.
    """
    predictions = _predictions(source)
    if _columns(predictions.y).shape[1] > 1:
        raise ValueError("value at risk is drawn for one column at a time")
    y, limit = np.ravel(predictions.y), np.ravel(predictions.value_at_risk(level, tail))
    times, beyond = time_axis(predictions.y), y < limit if tail == "lower" else y > limit
    panel = axes or new_figure()[1][0]
    panel.plot(times, y, ".", color=DATA, markersize=3)
    panel.plot(times, limit, color=ESTIMATE, linewidth=1, label=f"{100 * level:g}% value at risk")
    if (missing := ~np.isfinite(limit) & ~np.isnan(y)).any():
        style: dict[str, Any] = {"color": OUTLIER, "markersize": 4, "markeredgewidth": 0.6}
        panel.plot(times[missing], y[missing], "x", label=f"{missing.sum()} with none", **style)
    panel.plot(times[beyond], y[beyond], ".", color=OUTLIER, label=f"{beyond.sum()} beyond it")
    name, steps = _names(predictions.y)[0], predictions.horizon
    span = f", sum of {steps} rows" if predictions.cumulative else f", {steps} steps ahead"
    panel.set_ylabel(name + span * (steps > 1))
    panel.set_title(literal(predictions.name), fontsize="medium")
    panel.legend(fontsize="small", ncols=3)
    _tidy_dates(panel)
    return panel.figure
