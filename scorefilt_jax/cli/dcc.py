"""``scorefilt dcc``: volatilities and correlations for several columns of returns."""

import argparse
import itertools

import numpy as np
import pandas as pd

import scorefilt_jax as sf
from scorefilt_jax import io
from scorefilt_jax.cli import options
from scorefilt_jax.fitting.correlations import CorrelationFit


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--columns",
        "--column",
        required=True,
        type=options.names,
        metavar="NAMES",
        help="the returns of two or more assets, with commas between them",
    )
    group.add_argument("--errors", choices=["normal", "t"], default="normal")
    group.add_argument("--leverage", action="store_true", help="falls raise volatility more")
    options.add_fixed(group)
    options.add_outputs(parser, "each row's volatilities and correlations", "them")
    options.add_save(parser)
    options.add_input(parser)
    parser.set_defaults(regressors=[])


def run(arguments: argparse.Namespace) -> None:
    options.check_outputs(arguments, arguments.save)
    series = io.read_series(arguments.file, arguments.columns, **options.reading(arguments))
    model = sf.volatility.DCC(arguments.errors, leverage=arguments.leverage)
    y = pd.DataFrame(series.values, columns=series.names)
    fit = sf.fit(model, y, fixed=dict(arguments.fixed))
    assert isinstance(fit, CorrelationFit)
    options.save(arguments, fit, series)
    facts = ("log_likelihood", "converged", "message", "n_observations", "aic", "bic", "assets")
    record = {name: getattr(fit, name) for name in (*facts, "parameters", "std_errors")}
    options.report(
        arguments,
        {"model": fit.model.describe(), **record, "fixed": sorted(fit.fixed)},
        fit.summary,
        lambda: options.beside_data(series, _columns(fit)),
        lambda: sf.plots.correlations(fit, series.times),
        None if fit.converged else f"the fit did not converge: {fit.message}",
    )


def _columns(fit: CorrelationFit) -> dict[str, np.ndarray]:
    volatility, correlations = fit.conditional_volatility(), fit.conditional_correlations()
    return {f"volatility_{name}": volatility[name].to_numpy() for name in fit.assets} | {
        f"correlation_{a}_{b}": correlations[a, b].to_numpy()
        for a, b in itertools.combinations(fit.assets, 2)
    }
