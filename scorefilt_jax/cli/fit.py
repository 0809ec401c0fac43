"""``scorefilt fit``: a score-driven filter for a column of a table."""

import argparse
from typing import Any

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax._host.summary import entry_names
from scorefilt_jax.cli import options, score_model
from scorefilt_jax.densities.marginals import moving_values


def configure(parser: argparse.ArgumentParser) -> None:
    score_model.add_model(parser)
    options.add_outputs(parser, "the predicted and filtered parameters", "them over the data")
    options.add_save(parser)
    options.add_input(parser)


def run(arguments: argparse.Namespace) -> None:
    options.check_outputs(arguments, arguments.save)
    series, fit = score_model.fit(arguments)
    options.save(arguments, fit, series)
    facts = ("log_likelihood", "converged", "message", "n_observations", "aic", "bic")
    record = {name: getattr(fit, name) for name in (*facts, "parameters", "std_errors")}
    options.report(
        arguments,
        {"model": fit.model.describe(), **record, "fixed": sorted(fit.fixed)},
        fit.summary,
        lambda: options.beside_data(series, _paths(fit)),
        lambda: sf.plots.filtered(fit, series.times, ", ".join(series.names)),
        None if fit.converged else f"the fit did not converge: {fit.message}",
    )


def _paths(fit: Any) -> dict[str, np.ndarray]:
    """The moving parameters in natural units, before and after each row."""
    result = sf.filter(fit.model, fit.y, fit.x)
    columns: dict[str, np.ndarray] = {}
    for stage in ("predicted", "filtered"):
        for name, rows in moving_values(fit.model.density, getattr(result, stage)).items():
            labels = entry_names(f"{stage}_{name}", rows.shape[1:])
            columns |= dict(zip(labels, np.reshape(rows, (len(rows), -1)).T, strict=True))
    return columns | {"log_density": result.log_densities}
