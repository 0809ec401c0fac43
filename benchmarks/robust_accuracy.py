"""The robust estimators against an oracle that is told which rows are bad.

Usage: python -m benchmarks.robust_accuracy [--series N] [--designs WORD ...] [--methods NAME ...]
"""

import argparse
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

import scorefilt_jax as sf
from benchmarks.harness import print_table
from scorefilt_jax.robust.simulators import DESIGNS

RIVALS = ("published", "huber", "trimmed", "classical")
SEED = 2718


def _model(design: str) -> sf.kalman.StateSpaceModel:
    """The right kind of model, without the true parameters."""
    if design.startswith("local level"):
        return sf.kalman.LocalLevel()
    return sf.kalman.Seasonal(4) if design.startswith("seasonal") else sf.kalman.DCRW()


def _median_error(fits: Any, samples: Any) -> float:
    """A fit that gave no answer counts as infinitely wrong."""
    errors = np.sqrt(np.mean(np.sum((fits.fitted - samples.signal) ** 2, axis=2), axis=1))
    return float(np.median(np.nan_to_num(errors, nan=np.inf)))


def _parameter_errors(fits: Any, samples: Any) -> str:
    names = "persistence", "state_variance", "observation_variance"
    misses = (getattr(fits.model, name) - getattr(samples.model, name) for name in names)
    return " / ".join(f"{np.sqrt(np.nanmean(miss**2)):.2g}" for miss in misses)


def main(series: int = 20, designs: Sequence[str] = ("",), methods: Sequence[str] = RIVALS) -> None:
    accuracy, parameters = [], []
    for index, (name, design) in enumerate(DESIGNS.items()):
        if not any(word in name for word in designs):
            continue
        keys = jax.random.split(jax.random.key(SEED + index), series)
        samples, model = jax.device_get(jax.jit(jax.vmap(design))(keys)), _model(name)
        with warnings.catch_warnings(action="ignore", category=sf.ConvergenceWarning):
            oracle = sf.robust.fit_many(
                model, samples.y, method="oracle", outliers=samples.outliers
            )
            ours, *others = (
                sf.robust.fit_many(model, samples.y, method=method)
                for method in ("penalised", *methods)
            )
        best, bad = _median_error(oracle, samples), samples.outliers
        accuracy.append(
            [
                name,
                f"{best:.2f}",
                *(f"{_median_error(fits, samples) / best:.2f}" for fits in (ours, *others)),
                f"{ours.outliers[bad].mean():.2f}" if bad.any() else "-",
                f"{np.sum(ours.outliers & ~bad) / series:.2f}",
                f"{ours.breaks.sum() / series:.2f}",
                int(np.sum(~ours.converged)),
            ]
        )
        if isinstance(model, sf.kalman.DCRW):
            everyone = (oracle, ours, *others)
            parameters.append([name, *(_parameter_errors(fits, samples) for fits in everyone)])
    print_table(
        f"Median smoothed error over {series} series: the oracle's, and others as multiples of it",
        ["design", "oracle", "default", *methods, "found", "false flags", "breaks", "failed"],
        accuracy,
    )
    print_table(
        "Root mean square error of persistence / state variance / observation variance",
        ["design", "oracle", "default", *methods],
        parameters,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=20)
    parser.add_argument("--designs", nargs="+", default=[""])
    parser.add_argument("--methods", nargs="*", default=RIVALS)
    main(**vars(parser.parse_args()))
