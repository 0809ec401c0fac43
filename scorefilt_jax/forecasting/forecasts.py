"""Forecasts several steps ahead, on the scale of the data."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import numpy as np
from jax import Array

from scorefilt_jax._backend.host import Numbers, numbers
from scorefilt_jax._backend.jaxprs import is_tracing
from scorefilt_jax._backend.undefined import without_derivative
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.trees import member
from scorefilt_jax._host import verbs
from scorefilt_jax._host.labels import Labels
from scorefilt_jax._host.summary import Summary
from scorefilt_jax.densities.levels import working_family
from scorefilt_jax.densities.marginals import Marginals
from scorefilt_jax.forecasting import checks, one_step
from scorefilt_jax.forecasting.ahead import Origin
from scorefilt_jax.forecasting.resampled import ResampledFuture
from scorefilt_jax.forecasting.simulated import Paths

_LISTED_STEPS = 40
_RESAMPLED = (
    "Only the {} is modelled. For the other figures the series' own errors are added to it at "
    "random, as if the whole distribution moved with it."
)

Value = TypeVar("Value")


class _remembered_property(Generic[Value]):
    """``functools.cached_property``, but it keeps no tracer, which could outlive its trace."""

    def __init__(self, compute: Callable[["Forecast"], Value]) -> None:
        self.compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, forecast: "Forecast", _: object = None) -> Value:
        if forecast is None:
            return self
        value = self.compute(forecast)
        if not is_tracing():
            vars(forecast)[self.compute.__name__] = value
        return value


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """The distribution of each future row, given the series and the parameters.

    Results have one row per step and the columns of the data, with future labels if the data
    were pandas. They leave out the uncertainty of the fitted parameters.

    Attributes:
        level: The probability between ``lower`` and ``upper``.
        horizon: The number of steps.
        exact_steps: How many of the first steps are computed rather than read off ``paths``.
        y: The series that is continued, as given; ``None`` in the forecast of a parameter.
        name: What is forecast.
        statistic: ``"quantile"`` or ``"expectile"``, if that is all that the model follows.
    """

    level: float
    horizon: int
    exact_steps: int
    y: Any
    name: str
    _row_shape: tuple[int, ...]
    _exact: Marginals | None
    _draw: Callable[[], Paths]
    _moving: tuple[str, ...] = ()
    _labels: Labels = field(default_factory=Labels)
    _notes: tuple[str, ...] = ()
    _sound: Array | bool = True
    # The exact means of moving parameters; and, in a derived forecast, what finds its own mean.
    _expected: Callable[[], dict[str, Numbers]] = dict
    _find_mean: Callable[[], tuple[Numbers, Numbers]] | None = None
    statistic: str | None = None

    @property
    def index(self) -> Any:
        """The labels of the future rows, or ``None`` if the data had none."""
        return self._labels.index

    @_remembered_property
    def _paths(self) -> Paths:
        return self._draw().unwrapped()

    def _drawn(self) -> "Forecast":
        """With any paths that its figures need drawn now, once."""
        if self.exact_steps == self.horizon:
            return self
        return replace(self, _draw=functools.partial(Paths, *self._draw()))

    @property
    def paths(self) -> Numbers:
        """Simulated futures, shaped (paths, horizon) or (paths, horizon, columns)."""
        drawn = self._paths
        y = without_derivative(drawn.y, drawn.log_weights)
        return one_step.presented(
            y.reshape(-1, self.horizon, *self._row_shape), Labels(), self._sound
        )

    def _joined(self, parts: list[Numbers]) -> Numbers:
        return numbers().concatenate([rows.reshape(-1, *self._row_shape) for rows in parts])

    def _labelled(self, rows: Numbers) -> Any:
        return one_step.presented(rows, self._labels, self._sound)

    def quantile(self, probability: float) -> Any:
        """The smallest value that each row stays at or below with this probability."""
        probability = checks.probability(probability, "probability")
        parts = [] if self._exact is None else [self._exact.quantile(probability)]
        if self.exact_steps < self.horizon:
            parts.append(self._paths.from_step(self.exact_steps).quantile(probability))
        return self._labelled(self._joined(parts))

    def value_at_risk(self, level: float = 0.01, tail: str = "lower") -> Any:
        """The value beyond which each row falls with probability ``level``.

        It is a quantile on the scale of the data, so for returns it is negative. Use
        ``tail="upper"`` if the data are losses, and ``cumulative()`` for several days together.
        """
        return self.quantile(1 - level if checks.tail_side(level, tail) > 0 else level)

    def expected_shortfall(self, level: float = 0.01, tail: str = "lower") -> Any:
        """The mean of the quantiles beyond the value at risk. If that tail has no mean, it is
        infinite at an exact step, and NaN at a simulated one."""
        side = checks.tail_side(level, tail)
        parts = [] if self._exact is None else [self._exact.shortfall(level, side)]
        if self.exact_steps < self.horizon:
            parts.append(self._paths.from_step(self.exact_steps).shortfall(level, side))
        return self._labelled(self._joined(parts))

    def interval(self, level: float) -> tuple[Any, Any]:
        """Limits with equal tails. For counts they are whole, and hold at least ``level``."""
        tail = (1 - checks.probability(level, "level")) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    @_remembered_property
    def median(self) -> Any:
        """The point forecast that always exists."""
        return self.quantile(0.5)

    @_remembered_property
    def lower(self) -> Any:
        return self.quantile((1 - self.level) / 2)

    @_remembered_property
    def upper(self) -> Any:
        return self.quantile(1 - (1 - self.level) / 2)

    @property
    def mean(self) -> Any:
        """The expected value; NaN from the first step at which there is none, or at which it has
        no closed form and the tails are too heavy for the paths to find it."""
        return self._labelled(self._mean[0])

    @property
    def mean_error(self) -> Any:
        """The Monte Carlo standard error of ``mean``; zero where that is exact."""
        return self._labelled(self._mean[1])

    @_remembered_property
    def _mean(self) -> tuple[Numbers, Numbers]:
        xp, parts = numbers(), []
        if self._find_mean is not None:
            return self._find_mean()
        if self._exact is not None:
            parts.append((self._exact.mean(), np.zeros(self._exact.shape)))
        if (first := self.exact_steps) < self.horizon:
            later = self._paths.from_step(first)
            parts.append(later.mean(lambda: member(self._expected(), slice(first, None))))
        mean, error = (self._joined(list(rows)) for rows in zip(*parts, strict=True))
        exists = xp.cumsum(xp.isnan(mean), axis=0) == 0
        return xp.where(exists, mean, np.nan), xp.where(exists, error, np.nan)

    def parameter(self, name: str) -> "Forecast":
        """The forecast of a moving parameter, such as a volatility, in its natural units."""
        checks.moving(name, self._moving)
        paths = self._paths.of_parameter(name)
        like_data = paths.y.shape[2:] == self._row_shape

        def mean() -> tuple[Numbers, Numbers]:
            if self.statistic is None:
                found = paths.mean()
            else:
                # The errors are the series' own, so rare jumps are no sign of a heavy tail.
                found = paths.y.mean(axis=0), paths.y.std(axis=0) / len(paths.y) ** 0.5
            return paths.preferring(self._expected().get(name, np.nan), found)

        return replace(
            self,
            exact_steps=0,
            y=None,
            name=name,
            _row_shape=paths.y.shape[2:],
            _exact=None,
            _draw=functools.partial(Paths, *paths),
            _moving=(),
            _labels=Labels(self.index, self._labels.columns if like_data else None),
            _find_mean=mean,
            statistic=None,
        )

    def cumulative(self) -> "Forecast":
        """The forecast of the running sums, such as the log return over the first h days.

        From step 2 its quantiles are read off the paths. Its ``mean_error`` is an upper bound.
        """
        if (self._exact or self._paths).support.circular:
            raise ValueError("angles have no running sum")

        def mean() -> tuple[Numbers, Numbers]:
            return numbers().cumsum(self._mean[0], axis=0), numbers().cumsum(self._mean[1], axis=0)

        return replace(
            self,
            exact_steps=min(self.exact_steps, 1),
            y=None,
            name=f"the running sum of {self.name}",
            _exact=self._exact and self._exact.take(slice(1)),
            _draw=lambda: self._paths.cumulative(),
            _moving=(),
            _find_mean=mean,
            statistic=None,
        )

    @property
    def notes(self) -> list[str]:
        """What a reader of the numbers should know."""
        notes = list(self._notes)
        missing = np.isnan(self._mean[0]).reshape(self.horizon, -1).any(axis=1)
        if missing.any():
            notes.append(
                f"From step {missing.argmax() + 1} there is no mean, or the tails are too heavy "
                "for simulation to find it; use the median."
            )
        return notes

    def _columns(self, risk: float | None, tail: str) -> dict[str, np.ndarray]:
        names = self._labels.columns
        names = range(int(np.prod(self._row_shape))) if names is None else names
        found = {"mean": self.mean, "median": self.median, "lower": self.lower, "upper": self.upper}
        if self.statistic is not None:
            found = {self.statistic: self.parameter("location").mean} | found
        if risk is not None:
            found["value_at_risk"] = self.value_at_risk(risk, tail)
            found["expected_shortfall"] = self.expected_shortfall(risk, tail)
        return {
            f"{name} {statistic}" if len(names) > 1 else statistic: (
                np.asarray(rows).reshape(self.horizon, -1)[:, column]
            )
            for column, name in enumerate(names)
            for statistic, rows in found.items()
        }

    def table(self, risk: float | None = None, tail: str = "lower") -> Any:
        """A DataFrame of the mean, median, lower and upper limit at each step.

        It also has any moving quantile or expectile and, for a ``risk`` such as 0.01, the value at
        risk and expected shortfall at that level.
        """
        import pandas as pd

        steps = pd.RangeIndex(1, self.horizon + 1, name="step")
        return pd.DataFrame(self._columns(risk, tail), steps if self.index is None else self.index)

    def summary(self, risk: float | None = None, tail: str = "lower") -> Summary:
        """The table, shortened, for a terminal or a notebook."""
        columns = self._columns(risk, tail)
        labels = np.arange(1, self.horizon + 1) if self.index is None else self.index
        rows = [
            [label, *(f"{column[step]:.6g}".replace("nan", "-") for column in columns.values())]
            for step, label in enumerate(map(str, labels[:_LISTED_STEPS].astype(str)))
        ]
        notes = self.notes
        if self.horizon > _LISTED_STEPS:
            notes.insert(0, f"The first {_LISTED_STEPS} of {self.horizon} steps are shown.")
        method = "computed at every step"
        if self.exact_steps < self.horizon:
            method = f"{len(self.paths):,} simulated paths from step {self.exact_steps + 1}"
        facts = [
            ("Interval", f"{100 * self.level:g}%, at the given parameters"),
            ("Method", method),
        ]
        if risk is not None:
            facts.insert(1, ("Risk", f"{100 * risk:g}%, in the {tail} tail"))
        first = "step" if self.index is None else str(self.index.name or "")
        return Summary.build(f"Forecast of {self.name}", facts, [first, *columns], rows, notes)

    def __repr__(self) -> str:
        return f"<Forecast of {self.name}; {self.horizon} steps>"


def of_series(
    data: one_step.Source,
    horizon: int,
    future_x: Any,
    level: float,
    paths: int,
    key: Array | int,
    index: Any,
) -> Forecast:
    """For checked options. No path is drawn until it is needed."""
    blank = np.full((horizon, *data.y.shape[1:]), np.nan, data.y.dtype)
    inputs = _future_inputs(data, future_x, blank)
    labels, dating = _future_labels(data.given_y, future_x, index, horizon)

    start, state = data, None
    if data.robust is not None:
        from scorefilt_jax.forecasting import robust_fits  # which loads the Kalman models

        start, state = robust_fits.start_of(data)
    origin = Origin.of(start, state, inputs, horizon)
    ending = None if data.robust is None else robust_fits.note_on_ending(data, origin.future)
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

    def draw() -> Paths:
        drawn = origin.paths(key, paths)
        _warn_of_lost(drawn.y)
        return drawn

    return Forecast(
        level,
        horizon,
        steps,
        data.given_y,
        data.model.describe(),
        blank.shape[1:],
        known if steps else None,
        draw,
        () if kind is None else kind.varying,
        labels,
        tuple(filter(None, (dating, ending, resampling))),
        sound,
        origin.expected,
        statistic=statistic,
    )


def _warn_of_lost(paths: Numbers) -> None:
    if is_traced(paths):
        return
    if lost := np.sum(~np.isfinite(paths).reshape(len(paths), -1).all(axis=1)):
        warnings.warn(
            f"{lost} of {len(paths)} paths diverged, and count as lying outside the intervals; the "
            "filter is not stable on its own draws",
            RuntimeWarning,
            stacklevel=5,
        )


def _future_inputs(data: one_step.Source, future_x: Any, blank: np.ndarray) -> Any:
    inputs = checks.future_inputs(data.given_x, future_x, len(blank))
    try:
        return verbs.prepare(data.model, blank, inputs)[2]
    except ValueError as error:
        advice = "" if inputs is not None else "; build matrices that vary from inputs x"
        raise ValueError(f"in the rows to forecast, {error}{advice}") from None


def _future_labels(y: Any, future_x: Any, index: Any, horizon: int) -> tuple[Labels, str | None]:
    past = Labels.of(y)
    if index is None and past.index is None:
        return past, None
    import pandas as pd

    from scorefilt_jax.forecasting.dates import future_index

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
            return Labels(dates, past.columns), None
    return Labels(continued, past.columns), note


def _clock(date: Any) -> Any:
    """Without its time zone, which one side of a comparison may lack."""
    return date.tz_convert(None) if getattr(date, "tz", None) else date
