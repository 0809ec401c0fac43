"""Fitting and filtering many series at once."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from jax import Array

from scorefilt_jax._core.job import Job, Series
from scorefilt_jax._core.model import Fixed, Model, SearchSpace
from scorefilt_jax._host import driver, verbs
from scorefilt_jax._host.batch import Batch, names_of, paired
from scorefilt_jax._host.labels import is_pandas
from scorefilt_jax.fitting.preparation import Preparer
from scorefilt_jax.fitting.results import Fit, Prior
from scorefilt_jax.fitting.single import as_fit, job_for, maxima


def fit_many(
    model: Model | Sequence[Model],
    ys: Any,
    x: Any = None,
    *,
    fixed: Fixed = (),
    constraints: SearchSpace | None = None,
    prior: Prior | None = None,
    certified: bool = False,
    starts: Literal["all", "model"] = "all",
    max_steps: int = 200,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a model to each of many series, on every core and local device.

    Each series gets the optimum that ``fit`` would give it, and its own status, so a bad one
    neither spoils nor stalls the rest.

    Args:
        model: Any model, or a list with one of the same structure for each series.
        ys: An array with a series per row, a list or dict of series of any lengths, or a
            DataFrame with a series per column. Keys and columns name the fits.
        x: Inputs for each series: a list, an array with a leading axis, or a dict of those.
            A DataFrame or dict that has the names of the series is paired with them by name.
        fixed: As for ``fit``.
        constraints: As for ``fit``.
        prior: As for ``fit``.
        certified: As for ``fit``.
        starts: As for ``fit``.
        max_steps: As for ``fit``.
        chunk_size: How many series are in memory on the device at once; chosen by default.
        progress: As for ``fit``.

    Returns:
        A ``Fit`` whose numbers have a leading axis. Series that cannot be fitted have NaN, the
        status ``BAD_DATA`` and an entry in ``errors``. One ``ConvergenceWarning`` counts the
        failures.
    """
    prepare = Preparer(fixed, constraints, prior)
    batch, record = prepare.batch(model, ys, x)
    job = job_for(batch.first, prepare, certified, starts, max_steps)
    fits = as_fit(maxima(job, batch.series, chunk_size, progress), job, record)
    fits.warn()
    return fits


@dataclass(frozen=True)
class FilteredMany:
    """The results of ``filter`` with a leading axis of series. Rows past a series' end are NaN.

    Attributes:
        predicted: The state before each row is seen.
        filtered: The state after it.
        log_densities: The log density of each row at its prediction.
        log_likelihood: Their sum for each series.
        errors: Why each series that has only NaN was refused, or where it diverged, by position.
        indexes: The labels of each series' rows, which are in time order; ``None`` without pandas.
    """

    predicted: np.ndarray
    filtered: np.ndarray
    log_densities: np.ndarray
    log_likelihood: np.ndarray
    errors: dict[int, str]
    indexes: list[Any]


def filter_many(
    model: Model | Sequence[Model] | Fit,
    ys: Any,
    x: Any = None,
    *,
    chunk_size: int | None = None,
    progress: bool | None = None,
) -> FilteredMany:
    """Filter many series, with one model, a list of models, or the result of ``fit_many``.

    The other arguments are those of ``fit_many``.
    """
    if isinstance(model, Fit) and model.is_batch:
        model = paired([fit.model for fit in model], model.names, names_of(ys))
    elif isinstance(model, Fit):
        model = model.model
    prepare, ys = verbs.for_batch(model, ys, x)
    batch = Batch.of(prepare, model, ys, x)
    *rows, totals = map(np.asarray, driver.run_many(_Filter(), batch.series, chunk_size, progress))
    predicted, filtered, log_densities = (values[:, : batch.lengths.max()] for values in rows)
    beyond = np.arange(predicted.shape[1]) >= batch.lengths[:, None]
    for values in (predicted, filtered, log_densities):
        values[beyond] = np.nan
    errors = {
        int(i): f"the log density is not finite at row {np.isfinite(log_densities[i]).argmin()}"
        for i in np.flatnonzero(~np.isfinite(totals))
    } | batch.errors
    if errors:
        message = f"{len(errors)} series failed; series {min(errors)}: {errors[min(errors)]}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    indexes = [data.y.index if is_pandas(data.y) else None for data in batch.timed]
    return FilteredMany(predicted, filtered, log_densities, totals, errors, indexes)


class _Filter(Job[tuple[Array, ...]]):
    def __call__(self, series: Series) -> tuple[Array, ...]:
        result = series.model.filter(series.y, series.x, **series.options)
        return result.predicted, result.filtered, result.log_densities, result.log_likelihood

    def suits_lanes(self, series: Series) -> bool:
        return series.is_small
