"""``scorefilt robust``: a state-space model for columns of a table, and its outliers."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax import io, kalman
from scorefilt_jax.cli import data, options, reports, structural_model
from scorefilt_jax.robust.fitting import METHODS

_MODELS: dict[str, Callable[[argparse.Namespace], Any]] = {
    "local-level": lambda _: kalman.LocalLevel(),
    "local-linear-trend": lambda _: kalman.LocalLinearTrend(),
    "seasonal": lambda given: kalman.Seasonal(given.period),
    "autoregression": lambda given: kalman.Autoregression(given.order),
    "regression": lambda _: kalman.Regression(),
    structural_model.NAME: structural_model.build,
    "dcrw": lambda _: kalman.DCRW(),
    "ctcrw": lambda _: kalman.CTCRW(),
}
# Options that belong to some choices of another option.
_BELONGS = {
    "period": ("model", ["seasonal"]),
    "order": ("model", ["autoregression"]),
    "regressors": ("model", ["regression", structural_model.NAME]),
    "penalty": ("method", ["penalised", "published"]),
    "select": ("method", ["penalised", "published"]),
    "no_breaks": ("method", ["penalised"]),
    "steady_scale": ("method", ["penalised"]),
    "no_majority_test": ("method", ["penalised"]),
}


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--columns",
        "--column",
        type=options.names,
        default=[],
        metavar="NAMES",
        help="the data, with commas between the names",
    )
    group.add_argument("--model", required=True, type=str.lower, choices=_MODELS)
    group.add_argument("--period", type=int, help="the rows in a cycle of a seasonal model")
    group.add_argument("--order", type=int, help="of an autoregression (default: 1)")
    group.add_argument("--regressors", type=options.names, metavar="NAMES", help="columns of x")
    options.add_fixed(group)
    structural_model.add_model(parser)
    group = parser.add_argument_group("the estimator")
    methods = [name for name in METHODS if name != "oracle"]
    group.add_argument("--method", choices=methods, default="penalised")
    options.add_flagging(group)
    group.add_argument(
        "--no-breaks", action="store_const", const=True, help="the state never jumps"
    )
    group.add_argument(
        "--steady-scale", action="store_const", const=True, help="the noise keeps one size"
    )
    group.add_argument(
        "--no-majority-test",
        action="store_const",
        const=True,
        help="neither refuse nor doubt a fit whose noise looks like many outliers",
    )
    options.add_outputs(parser, "the smoothed signal, flags and shifts", "them over the data")
    options.add_save(parser)
    data.add_input(parser)


def run(arguments: argparse.Namespace) -> None:
    given = vars(arguments)
    for name, (owner, choices) in _BELONGS.items():
        if given[name] is not None and given[owner] not in choices:
            raise ValueError(f"--{name.replace('_', '-')} is for --{owner} {' or '.join(choices)}")
        if name in ("period", "regressors") and given[name] is None and given[owner] == choices[0]:
            raise ValueError(f"--model {arguments.model} needs --{name}")
    structural_model.check(arguments)
    reports.check_outputs(arguments, arguments.save)
    model = _MODELS[arguments.model](arguments)
    found = data.read(arguments, model, arguments.columns, arguments.regressors or [])
    for key, (series, y, x) in found.items():
        x = _gaps(series) if arguments.model == "ctcrw" else x
        found[key] = data.Data(series, y if y.shape[1] > 1 else y[:, 0], x)
    settings = options.flagging(arguments)
    if arguments.no_breaks:
        settings["breaks"] = False
    if arguments.steady_scale:
        settings["moving_scale"] = False
    if arguments.no_majority_test:
        settings["majority_test"] = False
    settings |= {"method": arguments.method, "fixed": dict(arguments.fixed)}
    fits = data.fit_each(sf.robust, model, found, **settings)
    reports.publish(
        arguments,
        reports.of_each(fits, lambda key, fit: _report(arguments, fit, found[key].series)),
    )


def _report(arguments: argparse.Namespace, fit: Any, series: io.Series) -> reports.Report:
    fit = data.with_named_regressors(fit, arguments.regressors)
    facts = ("method", "log_likelihood", "converged", "message", "penalty")
    record = {
        "model": fit.model.describe(),
        **{name: getattr(fit, name) for name in facts},
        "doubtful": bool(fit.doubt),
        "parameters": fit.model.parameters(),
        "std_errors": fit.std_errors,
        "effects": fit.effects,
        "effect_std_errors": fit.effect_std_errors,
        "n_outliers": np.sum(fit.outliers),
        "outliers": np.flatnonzero(fit.outliers),
        "breaks": np.flatnonzero(fit.breaks),
    }
    has_parts = arguments.model == structural_model.NAME

    def rows() -> dict[str, Any]:
        parts = structural_model.columns(fit) if has_parts else {}
        return data.beside(series, _results(fit, series.names) | parts)

    def figure() -> Any:
        if has_parts:
            return sf.plots.components(fit, series.times, series.names[0])
        return sf.plots.robust_fit(fit, times=series.times, names=series.names)

    return reports.Report(
        record,
        lambda: data.summary(fit, series, arguments.regressors),
        rows,
        figure,
        lambda: data.labelled(fit, series, arguments.regressors),
        None if fit.converged else f"the fit did not converge: {fit.message}",
    )


def _gaps(series: io.Series) -> np.ndarray:
    """The time from each row's predecessor: in hours for dates, otherwise in the file's unit."""
    if not series.labels or series.times.dtype.kind == "i":
        raise ValueError("--model ctcrw needs a column of times; name it with --time")
    gaps = np.diff(series.times, prepend=series.times[:1])
    return gaps / np.timedelta64(1, "h") if gaps.dtype.kind == "m" else gaps


def _results(fit: Any, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    spreads = np.sqrt(np.maximum(np.diagonal(fit.fitted_covariance, axis1=1, axis2=2), 0))
    columns = {"outlier": fit.outliers, "break": fit.breaks}
    for kind, rows in (("fitted", fit.fitted), ("sd", spreads), ("shift", fit.shifts)):
        labels = (f"{kind}_{name}" for name in names)
        columns |= dict(zip(labels, rows.reshape(len(rows), -1).T, strict=True))
    others = {
        name: getattr(fit, name) for name in ("suspicion", "state_scale", "observation_scale")
    }
    return columns | {name: rows for name, rows in others.items() if rows is not None}
