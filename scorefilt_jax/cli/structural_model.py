"""The options that describe a structural model, and what the commands write of its fit."""

import argparse
from typing import TYPE_CHECKING

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax import io
from scorefilt_jax.cli import data, reports

if TYPE_CHECKING:
    from scorefilt_jax.kalman.components import Component

NAME = "structural"
OPTIONS = ("trend", "season", "cycle", "cycle_between", "arma", "drifting", "no_noise")


def _season(text: str) -> tuple[float, int | None]:
    period, _, harmonics = text.partition(":")
    try:
        return float(period), int(harmonics) if harmonics else None
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as 12 or 52.18:3, not {text!r}") from None


def _orders(text: str) -> tuple[int, int]:
    p, _, q = text.partition(",")
    try:
        return int(p), int(q or 0)
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as 2 or 1,1, not {text!r}") from None


def _bounds(text: str) -> dict[str, float]:
    try:
        return dict(zip(("shortest", "longest"), map(float, text.split(":")), strict=True))
    except ValueError:
        raise argparse.ArgumentTypeError(f"write it as 6:48, not {text!r}") from None


def add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(f"with --model {NAME}")
    group.add_argument(
        "--trend",
        type=str.lower,
        choices=("level", "linear", "damped", "none"),
        help="a level alone, or with a slope (default: level)",
    )
    group.add_argument(
        "--season",
        type=_season,
        action="append",
        metavar="PERIOD[:HARMONICS]",
        help="its period in rows, such as 12 or 52.18:3; give it again for another",
    )
    group.add_argument("--arma", type=_orders, metavar="P[,Q]", help="a stationary ARMA part")
    group.add_argument(
        "--cycle-between",
        type=_bounds,
        metavar="LOW:HIGH",
        help="a cycle with a period in these rows",
    )
    for flag, words in (
        ("--cycle", "a cycle whose period is estimated"),
        ("--drifting", "the effects of --regressors drift"),
        ("--no-noise", "no observation noise"),
    ):
        group.add_argument(flag, action="store_const", const=True, help=words)


def check(arguments: argparse.Namespace) -> None:
    for name in OPTIONS if arguments.model != NAME else ():
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for --model {NAME}")
    if arguments.drifting and not arguments.regressors:
        raise ValueError("--drifting needs --regressors")


def build(arguments: argparse.Namespace) -> sf.Model:
    k, trend = sf.kalman, arguments.trend or "level"
    parts: list[Component] = []
    bounds = arguments.cycle_between or {}
    if trend != "none":
        parts.append(k.Level() if trend == "level" else k.Trend(damped=trend == "damped"))
    parts += [k.Season(*season) for season in arguments.season or ()]
    parts += [k.Cycle(**bounds)] if arguments.cycle or bounds else []
    parts += [k.ARMA(*arguments.arma)] if arguments.arma else []
    parts += [k.Regressors(drifting=bool(arguments.drifting))] if arguments.regressors else []
    if not parts:
        raise ValueError("--trend none needs --season, --cycle, --arma or --regressors")
    return k.Structural(*parts, observation_variance=None if arguments.no_noise else 1.0)


def run(arguments: argparse.Namespace) -> None:
    """``scorefilt fit`` for such a model."""
    model = build(arguments)
    named = [arguments.column] if arguments.column else []
    found = data.read(arguments, model, named, arguments.regressors)
    ones = {key: part._replace(y=part.y[:, 0]) for key, part in found.items()}
    fits = data.fit_each(sf, model, ones, fixed=dict(arguments.fixed))
    reports.publish(
        arguments,
        reports.of_each(fits, lambda key, fit: _report(arguments, fit, found[key].series)),
    )


def _report(arguments: argparse.Namespace, fit: sf.Fit, series: io.Series) -> reports.Report:
    fit, name = data.with_named_regressors(fit, arguments.regressors), series.names[0]
    facts = ("log_likelihood", "converged", "message", "n_observations", "aic", "bic")
    estimates = ("parameters", "std_errors", "effects", "effect_std_errors")
    record = {key: getattr(fit, key) for key in (*facts, *estimates)}

    def rows() -> dict[str, np.ndarray]:
        signal = fit.signal
        whole = {f"fitted_{name}": signal.mean, f"sd_{name}": signal.std_error}
        return data.beside(series, whole | columns(fit))

    return reports.Report(
        {"model": fit.model.describe(), **record, "fixed": sorted(fit.fixed)},
        fit.summary,
        rows,
        lambda: sf.plots.components(fit, series.times, name),
        lambda: data.labelled(fit, series, arguments.regressors),
        None if fit.converged else f"the fit did not converge: {fit.message}",
    )


def columns(fit: sf.Fit) -> dict[str, np.ndarray]:
    """Each component and its standard error, for ``--out``."""
    return {
        name.replace("effect of ", "effect_") + suffix: np.asarray(rows)
        for name, band in fit.components.items()
        for suffix, rows in (("", band.mean), ("_sd", band.std_error))
    }
