"""The forecast of one series: its inputs and labels, at the estimates and around them."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from scorefilt_jax._backend.jaxprs import is_tracing
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.protocol import State
from scorefilt_jax._host import verbs
from scorefilt_jax._host.labels import Labels
from scorefilt_jax.densities.levels import working_family
from scorefilt_jax.fitting import posterior
from scorefilt_jax.forecasting import checks, one_step
from scorefilt_jax.forecasting.ahead import Origin
from scorefilt_jax.forecasting.forecasts import Forecast
from scorefilt_jax.forecasting.mixtures import Averaged
from scorefilt_jax.forecasting.resampled import ResampledFuture
from scorefilt_jax.forecasting.simulated import Paths

_RESAMPLED = (
    "Only the {} is modelled. For the other figures the series' own errors are added to it at "
    "random, as if the whole distribution moved with it."
)


def of_series(
    data: one_step.Source,
    horizon: int,
    future_x: Any,
    level: float,
    paths: int,
    key: Array | int,
    index: Any,
    parameter_uncertainty: bool,
) -> Forecast:
    """For checked options. No path or parameter is drawn until it is needed."""
    blank = np.full((horizon, *data.y.shape[1:]), np.nan, data.y.dtype)
    inputs = _future_inputs(data, future_x, blank)
    labels, dating = _future_labels(data, future_x, index, horizon)

    origin, ending = Origin.of(*_start_of(data), inputs, horizon), None
    if data.robust is not None:
        from scorefilt_jax.forecasting import robust_fits

        ending = robust_fits.note_on_ending(data, origin.future)
        parameter_uncertainty &= robust_fits.has_posterior(data)
    known, kind, sound = origin.known, origin.known.kind, origin.known.usable.all() & data.converged
    if not is_traced(sound) and not sound:
        raise ValueError(
            "the series has too few observed values to settle the model's unknown start"
            if kind is None and np.isfinite(known.values["mean"]).all()
            else "the filter diverges on this series, so there is no state to forecast from"
        )
    steps = len(known.usable) if known.known else 0
    statistic = family.STATISTIC if (family := working_family(kind)) else None
    resampled = isinstance(origin.future, ResampledFuture)
    resampling = _RESAMPLED.format(statistic) if resampled else None

    at_estimates = Forecast(
        level,
        horizon,
        steps,
        data.given_y,
        data.model.describe(),
        blank.shape[1:],
        known if steps else None,
        lambda: _checked(origin.paths(key, paths)),
        () if kind is None else kind.varying,
        labels,
        tuple(filter(None, (dating, ending, resampling))),
        sound,
        origin.expected,
        statistic=statistic,
    )
    fit = data.fit
    if not parameter_uncertainty or fit is None or fit.y is None or not fit.identified.size:
        return at_estimates
    # Each draw would cut a circle at another place.
    is_exact = bool(steps) and not known.support.circular
    kept: list[Averaged] = []

    def around() -> Origin:
        return Origin.of(*_start_of(data, drawn=True), inputs, horizon, posterior.draws(fit))

    def widen() -> Forecast:
        start = None if kept else around()
        exact = kept[0] if start is None else Averaged(start.known, start.weights, known)
        # A batch cannot keep the state of every draw, so only their distributions are kept.
        if not (kept or is_tracing()):
            kept.append(exact)
        return replace(
            at_estimates,
            exact_steps=steps * is_exact,
            _exact=exact if is_exact else None,
            _draw=lambda: _checked((start or around()).paths(key, paths)),
        )

    return replace(at_estimates, _widen=widen)


def _start_of(data: one_step.Source, drawn: bool = False) -> tuple[one_step.Source, State]:
    if data.robust is None:
        return data, None
    from scorefilt_jax.forecasting import robust_fits  # which loads the Kalman models

    return robust_fits.start_of(data, drawn)


def _checked(drawn: Paths) -> Paths:
    """With a warning of any that were lost."""
    if is_traced(paths := drawn.y):
        return drawn
    if lost := np.sum(~np.isfinite(paths).reshape(len(paths), -1).all(axis=1)):
        warnings.warn(
            f"{lost} of {len(paths)} paths diverged, and count as lying outside the intervals; the "
            "filter is not stable on its own draws",
            RuntimeWarning,
            stacklevel=5,
        )
    return drawn


def _future_inputs(data: one_step.Source, future_x: Any, blank: np.ndarray) -> Any:
    inputs = checks.future_inputs(data.given_x, future_x, len(blank))
    try:
        return verbs.prepare(data.model, blank, inputs)[2]
    except ValueError as error:
        advice = "" if inputs is not None else "; build matrices that vary from inputs x"
        raise ValueError(f"in the rows to forecast, {error}{advice}") from None


def _future_labels(
    data: one_step.Source, future_x: Any, index: Any, horizon: int
) -> tuple[Labels, str | None]:
    past = Labels.of(data.given_y)
    if index is None and past.index is None:
        return past, None
    import pandas as pd

    from scorefilt_jax.forecasting.dates import future_index, require_consecutive

    if index is not None:
        if len(index) != horizon:
            raise ValueError(f"index has {len(index)} labels, but the horizon is {horizon}")
        return Labels(pd.Index(index), past.columns), None
    continued, note = future_index(past.index, horizon)
    for rows in future_x.values() if isinstance(future_x, dict) else [future_x]:
        dates = Labels.of(rows).index
        if isinstance(dates, pd.DatetimeIndex | pd.PeriodIndex) and type(dates) is type(past.index):
            if not (_clock(dates[0]) > _clock(past.index[-1]) and dates.is_monotonic_increasing):
                raise ValueError(
                    f"the dates of future_x must go on from the end of y, {past.index[-1]}, but "
                    f"they run from {dates[0]} to {dates[-1]}"
                )
            require_consecutive(data.model, data.given_x, past.index, dates)
            return Labels(dates, past.columns), None
    return Labels(continued, past.columns), note


def _clock(date: Any) -> Any:
    """Without its time zone, which one side of a comparison may lack."""
    return date.tz_convert(None) if getattr(date, "tz", None) else date
