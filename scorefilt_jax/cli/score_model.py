"""The options that describe a score-driven filter and its data, for every command that fits one."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

import scorefilt_jax as sf
from scorefilt_jax import io
from scorefilt_jax._core.start import RULES
from scorefilt_jax.cli import data, options
from scorefilt_jax.densities import BY_NAME, VectorDensity
from scorefilt_jax.densities.links import LINKS


def add_model(parser: argparse.ArgumentParser, models: Sequence[str] = ()) -> None:
    """The columns to read and the filter to fit to them, or else one of ``models``."""
    group = parser.add_argument_group("the model")
    group.add_argument(
        "--column",
        "--columns",
        metavar="NAME",
        help="the data; for a model of several columns, their names with commas between them",
    )
    kind = group.add_mutually_exclusive_group(required=True) if models else group
    kind.add_argument(
        "--density",
        required=not models,
        type=lambda name: name.lower().replace("_", "-"),
        choices=BY_NAME,
        metavar="NAME",
        help=", ".join(BY_NAME),
    )
    if models:
        kind.add_argument("--model", type=str.lower, choices=models, help="in place of --density")
    group.add_argument("--varying", type=options.names, metavar="NAME", help="what moves")
    group.add_argument("--link", choices=LINKS, help="between what moves and the state")
    group.add_argument("--update", choices=["implicit", "explicit"], help="default: implicit")
    group.add_argument("--scaling", type=float, choices=[0, 0.5, 1], help="default: 0")
    group.add_argument("--leverage", action="store_true", help="falls raise volatility more")
    group.add_argument(
        "--regressors",
        type=options.names,
        default=[],
        metavar="NAMES",
        help="columns that shift the state",
    )
    group.add_argument("--trials", metavar="N", help="of a binomial: a number, or a column")
    group.add_argument("--level", type=float, help="of a quantile or expectile, such as 0.05")
    group.add_argument(
        "--initial",
        choices=RULES,
        default="first-rows",
        help="start from the first rows (default), from all rows, or from the long-run state",
    )
    options.add_fixed(group)


def _is_vector(arguments: argparse.Namespace) -> bool:
    if arguments.density is None:
        return arguments.model == "dcc"
    family = BY_NAME[arguments.density]
    return isinstance(family, type) and issubclass(family, VectorDensity)


def build(arguments: argparse.Namespace) -> Any:
    """The filter that the options describe."""
    given: dict[str, Any] = {"varying": arguments.varying, "link": arguments.link}
    if _is_vector(arguments):
        given["dimension"] = len(options.names(arguments.column or ""))
    if arguments.trials is not None and arguments.trials.isdigit():
        given["trials"] = int(arguments.trials)
    if (arguments.density in ("quantile", "expectile")) != (arguments.level is not None):
        raise ValueError("--level goes with --density quantile or expectile, which need it")
    if arguments.level is not None:
        given["level"] = arguments.level
    kind = sf.Explicit if arguments.update == "explicit" else sf.Implicit
    update = kind(arguments.scaling or 0.0)
    density = BY_NAME[arguments.density](**given)
    return sf.ScoreFilter(density, update, leverage=arguments.leverage, initial=arguments.initial)


def load(
    arguments: argparse.Namespace, model: sf.Model, offset: str | None = None
) -> dict[data.Id, data.Data]:
    """Each series of the file, with ``y`` and ``x`` as the model takes them."""
    columns = [arguments.column] if arguments.column else []
    if _is_vector(arguments):
        columns = options.names(arguments.column or "")
    trials = None if (arguments.trials or "").isdigit() else arguments.trials
    others = {part: name for part, name in (("offset", offset), ("trials", trials)) if name}
    count = len(arguments.regressors)

    def arranged(series: io.Series, y: np.ndarray, x: Any) -> data.Data:
        if others:
            regressors = {"regressors": x[:, :count]} if count else {}
            x = dict(zip(others, x.T[count:], strict=True)) | regressors
        return data.Data(series, y if _is_vector(arguments) else y[:, 0], x)

    found = data.read(arguments, model, columns, [*arguments.regressors, *others.values()])
    return {key: arranged(*part) for key, part in found.items()}
