"""The options of ``scorefilt fit`` that describe GARCH, EGARCH or DCC, and their ``--out``."""

import argparse
import itertools
from collections.abc import Sequence

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax.densities.marginals import moving_values

MODELS = ("garch", "gjr", "egarch", "dcc")
_OWN = ("errors", "autoregression")
_OF_SCORE_FILTERS = (
    *("varying", "link", "update", "scaling", "trials", "level"),
    *("regressors", "offset", "robust"),
)


def add_model(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --model")
    group.add_argument(
        "--errors",
        type=str.lower,
        choices=["normal", "t", "skew-t", "ged"],
        help="of unit variance (default: normal); for dcc, normal or t",
    )
    group.add_argument(
        "--autoregression", type=int, metavar="P", help="the order of an autoregressive mean"
    )


def check(arguments: argparse.Namespace) -> None:
    """Refuse the options of the kind of model that was not chosen."""
    others, owner = (_OF_SCORE_FILTERS, "--density") if arguments.model else (_OWN, "--model")
    for name in others:
        value = getattr(arguments, name)
        if value is not False and value not in (None, []):
            chosen = f"--model {arguments.model}" if arguments.model else "--density"
            raise ValueError(f"--{name} goes with {owner}, not with {chosen}")
    if arguments.model == "dcc" and arguments.autoregression is not None:
        raise ValueError("--autoregression is not for dcc, whose assets have constant means")


def build(arguments: argparse.Namespace) -> sf.Model:
    """The model that the options describe."""
    errors, initial = arguments.errors or "normal", arguments.initial
    leverage = arguments.leverage or arguments.model == "gjr"
    if arguments.model == "dcc":
        return sf.volatility.DCC(errors, leverage, initial=initial)  # type: ignore[arg-type]
    family = sf.volatility.EGARCH if arguments.model == "egarch" else sf.volatility.GARCH
    order = arguments.autoregression
    return family(errors, leverage, autoregression=order, initial=initial)  # type: ignore[arg-type]


def columns(fit: sf.Fit, names: Sequence[str]) -> dict[str, np.ndarray]:
    """What the model expects of each row, given the rows before it."""
    model, y = fit.model, np.asarray(fit.y)
    result = sf.filter(model, y)
    if isinstance(model, sf.volatility.DCC):
        found = {f"volatility_{name}": result.volatility[:, i] for i, name in enumerate(names)}
        for (i, first), (j, second) in itertools.combinations(enumerate(names), 2):
            found[f"correlation_{first}_{second}"] = result.correlations[:, i, j]
    else:
        variance = moving_values(model.density, result.predicted)["variance"]
        mean = sf.forecasting.predictive(model, y).mean()
        found = {"predicted_mean": mean, "volatility": np.sqrt(variance)}
    return found | {"log_density": result.log_densities}
