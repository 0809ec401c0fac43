"""A figure for each study in ``experiments``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullLocator

from scorefilt_jax.experiments import Results, dcrw, local_level, poisson, regression
from scorefilt_jax.plots.figure import COLOURS, DATA, ESTIMATE, OUTLIER, Figure, new_figure

_POISSON_METHODS = ("implicit", *poisson.RIVALS)
_POISSON_RANGE = 25.0
_LABELS = {
    "n": "rows",
    "share": "share of outliers",
    "shift": "length of the shifts",
    "sensitivity": "share of outliers flagged",
    "specificity": "share of other rows kept",
    "rmse_persistence": "RMSE of persistence",
    "rmse_state_variance": "RMSE of state variance",
    "rmse_observation_variance": "RMSE of observation variance",
    "rmse_signal": "RMSE of the smoothed track",
    "msfe": "MSFE, clean test rows",
    "shifted_msfe": "MSFE, each method's own filter",
    "shifted_msfe_kalman": "MSFE, ordinary Kalman filter",
}


def study(results: Results) -> Figure:
    """The figure of one of the studies in ``experiments``."""
    figures = {
        "poisson": _divergence,
        "poisson-fitted": _fitted_errors,
        "local-level": _bound_and_error,
        "regression": _tracking,
        "dcrw-1": _by_length,
        "dcrw-2": _by_contamination,
        "dcrw-3": _forecast_errors,
    }
    if results.name not in figures:
        raise ValueError(f"there is no figure of {results.name!r}, only of {', '.join(figures)}")
    if not all(results.columns):
        raise ValueError(f"{results.name} has no results yet at some of its settings")
    return figures[results.name](results)


def _divergence(results: Results) -> Figure:
    setting = results.settings[-1]
    failed = {m: np.isnan(results.values("mse", m, **setting)) for m in _POISSON_METHODS}
    shown = int(np.argmax(np.sum(list(failed.values()), axis=0)))
    truth, estimates = poisson.paths(results.seed, shown, **setting)
    figure, axes = new_figure(2, 2, size=(12, 7), sharex=True, sharey=True)
    for panel, (method, failures) in zip(axes, failed.items(), strict=True):
        estimate = np.asarray(estimates[method])
        panel.plot(np.asarray(truth), color=DATA, linewidth=1.4, label="true log mean")
        edge = 2 * _POISSON_RANGE
        panel.plot(estimate.clip(-edge, edge), color=ESTIMATE, linewidth=0.6, label="filtered")
        lost = ~np.isfinite(estimate)
        if lost.any():
            panel.axvspan(float(lost.argmax()), len(lost), color=OUTLIER, alpha=0.12, linewidth=0)
        farthest = estimate[~lost][np.abs(estimate[~lost]).argmax()]
        note = f"overflows at row {lost.argmax() + 1}" if lost.any() else f"reaches {farthest:.3g}"
        if lost.any() or abs(farthest) > _POISSON_RANGE:
            box = {"facecolor": "white", "edgecolor": "none"}
            panel.text(
                0.98, 0.04, note, color=OUTLIER, ha="right", bbox=box, transform=panel.transAxes
            )
        panel.set(
            title=f"{method}: {failures.sum()} of {len(failures)} runs fail",
            ylim=(-_POISSON_RANGE, _POISSON_RANGE),
        )
    axes[0].legend(frameon=False, ncols=2)
    figure.supxlabel("row")
    figure.supylabel("log mean")
    figure.suptitle(
        f"Poisson counts, state s.d. {setting['state_sd']}, learning rate "
        f"{setting['learning_rate']}: the first run in which the most filters fail"
    )
    return figure


def _fitted_errors(results: Results) -> Figure:
    figure, axes = new_figure(1, len(results.settings), size=(12, 4.2), sharex=True, sharey=True)
    for panel, setting in zip(axes, results.settings, strict=True):
        for row, method in enumerate(_POISSON_METHODS):
            errors = results.values("mse", method, **setting)
            spread = row + np.linspace(-0.25, 0.25, len(errors))
            panel.plot(errors, spread, ".", color=ESTIMATE, alpha=0.5, markersize=4)
            if failures := np.isnan(errors).sum():
                panel.text(
                    poisson.FAILING_MSE, row, f" {failures} fail", color=OUTLIER, va="center"
                )
        panel.axvline(poisson.FAILING_MSE, color=OUTLIER, linewidth=0.8)
        panel.set(
            title=f"state s.d. {setting['state_sd']}, {len(errors)} runs",
            xlabel="mean squared error out of sample",
            xscale="log",
            xlim=(0.07, 3 * poisson.FAILING_MSE),
        )
    axes[0].set_yticks(range(len(_POISSON_METHODS)), _POISSON_METHODS)
    axes[0].invert_yaxis()
    figure.suptitle("Poisson filters fitted by maximum likelihood")
    return figure


def _bound_and_error(results: Results) -> Figure:
    figure, (levels, ratios) = new_figure(1, 2, size=(12, 4.6), sharex=True)
    groups = local_level.table(results).groupby("update", sort=False)
    for colour, (update, rows) in zip(COLOURS, groups, strict=False):
        rates = rows["learning_rate"]
        fine = np.geomspace(rates.min(), rates.max(), 50)
        for correct, style, label in ((True, "-", "bound"), (False, ":", "misspecified bound")):
            curve = [local_level.bound(str(update), rate, correct) for rate in fine]
            levels.plot(fine, curve, style, color=colour, label=f"{update}: {label}")
        levels.plot(rates, rows["mean"], "o", color=colour, label=f"{update}: simulated")
        shares = rows["mean"] / rows["bound"], 2 * rows["std_error"] / rows["bound"]
        ratios.errorbar(rates, *shares, fmt="o", color=colour, capsize=3)
    ratios.axhline(1, color=DATA, zorder=0)
    levels.set(xscale="log", yscale="log", xlabel="learning rate", ylabel="mean squared error")
    ratios.set(xlabel="learning rate", ylabel="simulated error over bound, ± 2 standard errors")
    figure.legend(loc="outside lower center", ncols=6, frameon=False, fontsize="small")
    figure.suptitle("Local level model: the bound on the filter's error, and the error")
    return figure


def _tracking(results: Results) -> Figure:
    table = regression.table(results)
    problems = table.groupby("problem", sort=False)
    figure, axes = new_figure(1, len(problems), size=(12, 4.8))
    for panel, (problem, part) in zip(axes, problems, strict=True):
        highest = 10 * part.loc[part["method"] == "implicit", "mean"].max()
        for colour, (update, rows) in zip(
            COLOURS, part.groupby("method", sort=False), strict=False
        ):
            rates, sound = rows["learning_rate"], rows["failed"] == 0
            panel.plot(rates, rows["bound"], "--", color=colour, label=f"{update}: bound")
            shown = sound & (rows["mean"] < highest)
            errors = rows["mean"].where(shown)
            panel.plot(
                rates, errors, "o-", color=colour, markersize=4, label=f"{update}: simulated"
            )
            if not shown.all():
                beyond = np.full(np.sum(~shown), 0.8 * highest)
                panel.plot(
                    rates[~shown], beyond, "^", color=colour, label=f"{update}: off the chart"
                )
        panel.axhline(1, color=DATA, linewidth=1, zorder=0, label="ignoring the data")
        panel.set(title=str(problem), xscale="log", yscale="log", xlabel="learning rate")
        panel.set_ylim(part["mean"].min() / 1.5, highest)
    axes[0].set(ylabel="mean squared error, summed over coefficients")
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=6, frameon=False, fontsize="small")
    figure.suptitle(
        f"{regression.COEFFICIENTS} moving coefficients, {regression.OBSERVATIONS} observations a "
        f"step; {table['replications'].min()} replications"
    )
    return figure


def _by_length(results: Results) -> Figure:
    rows = dcrw.table(results)
    measures = ["rmse_persistence", "rmse_state_variance", "rmse_observation_variance", "msfe"]
    kinds = list(rows.groupby("kind", sort=False))
    figure, axes = new_figure(len(measures), len(kinds), size=(13, 11), sharey="row")
    for column, (kind, part) in enumerate(kinds):
        _draw_measures(axes[column :: len(kinds)], part, "n", measures)
        axes[column].set_title(str(kind))
    for panel in axes:
        panel.label_outer()
    return _finish(figure, axes, rows, "by the kind of outlier and the length of the track")


def _by_contamination(results: Results) -> Figure:
    rows = dcrw.table(results)
    measures = ["sensitivity", "specificity", "rmse_observation_variance", "rmse_signal"]
    figure, axes = new_figure(2, len(measures), size=(14, 7.5))
    _draw_measures(axes[: len(measures)], rows[rows["shift"] == 5], "share", measures)
    _draw_measures(axes[len(measures) :], rows[rows["share"] == 0.1], "shift", measures)
    return _finish(figure, axes, rows, "shifts of 5 (above) and 10% outliers (below)")


def _forecast_errors(results: Results) -> Figure:
    rows = dcrw.table(results)
    figure, axes = new_figure(1, 2, size=(11, 5), sharey=True)
    _draw_measures(axes, rows, "share", ["shifted_msfe", "shifted_msfe_kalman"])
    return _finish(figure, axes, rows, "forecasts when the new rows have outliers too")


def _draw_measures(axes: Sequence[Axes], rows: Any, setting: str, measures: list[str]) -> None:
    """Each measure against a setting. Methods stand side by side, so none hides another."""
    values = np.unique(rows[setting])
    for panel, measure in zip(axes, measures, strict=True):
        for index, (method, colour) in enumerate(zip(dcrw.METHODS, COLOURS, strict=False)):
            own = rows[(rows["method"] == method) & (rows["measure"] == measure)]
            own = own.sort_values(setting)
            places = np.searchsorted(values, own[setting]) + 0.05 * (index - 2.5)
            style: Any = {"color": colour, "label": method, "markersize": 4, "linewidth": 1.2}
            panel.errorbar(places, own["mean"], own["std_error"], fmt="o-", **style)
        panel.set_xticks(range(len(values)), [f"{value:g}" for value in values])
        panel.set(xlabel=_LABELS[setting], ylabel=_LABELS[measure], xlim=(-0.5, len(values) - 0.5))
        if measure not in ("sensitivity", "specificity"):
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
            panel.yaxis.set_major_formatter("{x:g}")
            panel.yaxis.set_minor_locator(NullLocator())


def _finish(figure: Figure, axes: Sequence[Axes], rows: Any, subject: str) -> Figure:
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(dcrw.METHODS), frameon=False)
    count = rows["replications"].min()
    figure.suptitle(f"Correlated random walk: {subject}; {count} replications, ± 1 standard error")
    return figure
