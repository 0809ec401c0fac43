"""A table that compares fits of the same series."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from scorefilt_jax._host.inputs import as_rows
from scorefilt_jax.densities.base import scipy_stats
from scorefilt_jax.fitting import Fit
from scorefilt_jax.forecasting.one_step import is_robust
from scorefilt_jax.forecasting.predictions import Predictive, predictive
from scorefilt_jax.forecasting.windows import Rolling


def compare(fits: Mapping[str, Any] | Sequence[Any]) -> Any:
    """A DataFrame with a row for each fit, best first; lower scores are better.

    All figures are taken over the rows that every fit predicts, so a diffuse start or a failed
    refit favours no one. ``log_score`` and ``crps`` are means, and ``pit_p_value`` is that of the
    Kolmogorov-Smirnov test of the PIT. Fits in sample also get ``log_likelihood``, ``aic`` and
    ``bic``, and are ranked by BIC. One that did not converge is listed last, with no figures.

    Args:
        fits: Results of ``fit``, or results of ``rolling``, in a list or by name.

    Raises:
        ValueError: If they are not all of the same data.
    """
    import pandas as pd

    if not isinstance(fits, Mapping | Sequence) or not fits:
        raise TypeError("compare takes a list or a dict of fits")
    named = dict(fits) if isinstance(fits, Mapping) else dict(enumerate(fits))
    in_sample = all(map(_is_classical, named.values()))
    if not in_sample and not all(isinstance(fit, Rolling) for fit in named.values()):
        raise TypeError(
            "compare takes single results of fit, or results of rolling, but not both; a robust "
            "fit's likelihood leaves out its own choice of rows, so it cannot be compared"
        )
    _require_same_data({n: fit.y if in_sample else fit.predictive.y for n, fit in named.items()})
    predictions = {
        name: predictive(fit) if in_sample else fit.predictive
        for name, fit in named.items()
        if np.any(fit.converged)
    }
    shared = np.all([~np.isnan(np.asarray(p.log_score())) for p in predictions.values()], axis=0)
    if not predictions or not shared.any():
        raise ValueError("there is no row that every fit predicts, or no fit has converged")
    comparable = len({_atoms(p) for p in predictions.values()}) == 1
    if not comparable:
        warnings.warn(
            "some fits give probabilities and others densities, so their likelihoods cannot be "
            "compared; they are ranked by CRPS",
            stacklevel=2,
        )
    records = []
    for name, fit in named.items():
        record = {"model": fit.model.describe() if in_sample else fit.predictive.name}
        record["converged"] = bool(np.all(fit.converged))
        if name in predictions:
            record |= _scores(predictions[name], shared, comparable, in_sample and fit.n_parameters)
        records.append(record)
    ranking = "crps" if not comparable else "bic" if in_sample else "log_score"
    return pd.DataFrame(records, index=list(named)).sort_values(ranking, kind="stable")


def _is_classical(fit: object) -> bool:
    return isinstance(fit, Fit) and not np.ndim(fit.status) and not is_robust(fit)


def _require_same_data(series: dict[Any, Any]) -> None:
    rows = {name: as_rows(y).reshape(len(y), -1) for name, y in series.items()}
    (first, expected), *others = rows.items()
    for name, y in others:
        if y.shape != expected.shape:
            fault = f"they have {expected.shape} and {y.shape} rows and columns"
        elif (unequal := ~((y == expected) | (np.isnan(y) & np.isnan(expected)))).any():
            fault = f"they differ at row {unequal.any(axis=1).argmax()} (counting from 0)"
        else:
            continue
        raise ValueError(f"fits {first!r} and {name!r} are not of the same data: {fault}")


def _atoms(prediction: Predictive) -> bytes:
    """Which values were given a probability rather than a density."""
    y = np.asarray(prediction.y)
    support = None if prediction.density is None else prediction.density.SUPPORT
    atoms = np.zeros(y.shape, bool) if support is None else support.discrete | (y == support.atom)
    return (atoms & ~np.isnan(y)).tobytes()


def _scores(
    prediction: Predictive, rows: np.ndarray, comparable: bool, size: int
) -> dict[str, Any]:
    count = int(rows.sum())
    score = np.mean(np.asarray(prediction.log_score())[rows]) if comparable else np.nan
    record: dict[str, Any] = {"rows": count}
    if size:
        total = -count * score
        record |= {"parameters": size, "log_likelihood": total, "aic": 2 * size - 2 * total}
        record["bic"] = size * np.log(count) - 2 * total
    record |= {"log_score": score, "crps": np.nan, "pit_p_value": np.nan}
    if prediction.has_distribution:
        record["crps"] = np.nanmean(np.asarray(prediction.crps())[rows])
        columns = np.asarray(prediction.pit())[rows].reshape(count, -1)
        tests = scipy_stats().kstest(columns, "uniform", nan_policy="omit")
        # Bonferroni's bound, since the columns of a row are dependent.
        record["pit_p_value"] = min(np.min(tests.pvalue) * columns.shape[1], 1.0)
    return record
