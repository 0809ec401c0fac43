"""``scorefilt bounds``: is a fitted filter stable, and how far off can it be?"""

import argparse
import textwrap
from typing import Any

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax import bounds, io
from scorefilt_jax._core.protocol import Inputs
from scorefilt_jax.bounds import errors
from scorefilt_jax.cli import data, options, reports, score_model


def configure(parser: argparse.ArgumentParser) -> None:
    score_model.add_model(parser)
    parser.add_argument("--certified", action="store_true", help="fit only provably stable filters")
    group = parser.add_argument_group("the true state (by default, estimated from the data)")
    either = group.add_mutually_exclusive_group()
    either.add_argument(
        "--state-noise",
        type=float,
        metavar="Q",
        help="it follows the fitted prediction equation, with noise of this variance",
    )
    either.add_argument(
        "--step-variance", type=float, metavar="Q", help="it moves in any way, by this mean square"
    )
    group.add_argument(
        "--state-variance", type=float, metavar="S", help="with --step-variance: its variance"
    )
    group.add_argument(
        "--score-variance",
        type=float,
        metavar="G",
        help="with either: the variance of the score, in case the density is wrong",
    )
    options.add_outputs(parser, "the bounds at each row", "the bound beside a simulated error")
    data.add_input(parser)


def _stated(arguments: argparse.Namespace) -> Any:
    if arguments.step_variance is not None:
        spread = np.inf if arguments.state_variance is None else arguments.state_variance
        return bounds.Misspecified(arguments.step_variance, spread, arguments.score_variance)
    if arguments.state_variance is not None:
        raise ValueError("--state-variance goes with --step-variance")
    if arguments.state_noise is not None:
        return bounds.Correct(arguments.state_noise, arguments.score_variance)
    if arguments.score_variance is not None:
        raise ValueError("--score-variance goes with --state-noise or --step-variance")
    return None


def _estimated(fit: Any) -> Any:
    """The estimated noise of the state, taken to follow the fitted prediction equation."""
    if errors.obstacle(fit.model, unknown := bounds.Correct(0.0)):
        return unknown  # no moments would give this model a bound
    if fit.x is not None:
        raise ValueError("with regressors or trials by row, give --state-noise or --step-variance")
    return bounds.estimate(fit.model, fit.y, keep_persistence=True).correct


def run(arguments: argparse.Namespace) -> None:
    reports.check_outputs(arguments)
    known, model = _stated(arguments), score_model.build(arguments)
    found = score_model.load(arguments, model)
    if any(isinstance(part.x, dict) for part in found.values()):
        raise ValueError("the error bounds need the same number of trials in every row")
    settings = {"fixed": dict(arguments.fixed), "certified": arguments.certified}
    fits = data.fit_each(sf, model, found, **settings)
    reports.publish(
        arguments, reports.of_each(fits, lambda key, fit: _report(fit, known, *found[key]))
    )


def _report(fit: sf.Fit, known: Any, series: io.Series, y: np.ndarray, x: Inputs) -> reports.Report:
    if not fit.converged:
        raise ValueError(f"the fit did not converge: {fit.message}")
    known = known or _estimated(fit)
    verdict, bound = bounds.stability(fit.model, y, x), bounds.mse(fit.model, known)
    try:
        tuned = bounds.tune(fit.model, known)
        names = ("persistence", "learning_rate")
        best: Any = {name: np.asarray(getattr(tuned, name)) for name in names}
        best["asymptotic"] = bounds.mse(tuned, known).asymptotic
        advice = (
            f"Tuned by the bound: persistence {_digits(best['persistence'])} and learning rate "
            f"{_digits(best['learning_rate'])}, for a filtered bound of {best['asymptotic']:.5g}"
        )
    except ValueError as refusal:
        best, advice = None, f"Tuning: {refusal}"

    moments = {n: v for n, v in vars(known).items() if v is not None and n != "estimated"}
    moments = {} if bound.stability.obstacle else moments
    lines = [f"Error bound: {bound.reason}", advice]
    if moments:
        numbers = ", ".join(f"{name} {_digits(value)}" for name, value in moments.items())
        source = "estimated" if known.estimated else "given"
        lines.insert(0, f"Assumed: {type(known).__name__.lower()} dynamics, {source} {numbers}")
    if np.isnan(y).any():
        lines.append("The error bounds are for a series without gaps, and this one has some")
    record = {
        "model": fit.model.describe(),
        **{name: getattr(fit, name) for name in ("log_likelihood", "converged", "parameters")},
        "stability": _fields(verdict, "certified", "rate", "empirical_rate", "reason"),
        "assumed": {"kind": type(known).__name__, "estimated": known.estimated, **moments},
        "mse": _fields(bound, "asymptotic", "asymptotic_predicted", "reason"),
        "tuned": best,
    }
    steps = np.arange(1, len(y) + 1)
    return reports.Report(
        record,
        lambda: "\n".join([fit.summary(), *(textwrap.fill(f"{line}.", 88) for line in lines)]),
        lambda: data.beside(
            series,
            {"predicted_bound": bound.predicted(steps), "filtered_bound": bound.filtered(steps)},
        ),
        lambda: sf.plots.error_bound(fit.model, known),
    )


def _fields(result: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(result, name) for name in names}


def _digits(value: Any) -> str:
    return np.array2string(np.asarray(value), formatter={"float_kind": "{:.5g}".format})
