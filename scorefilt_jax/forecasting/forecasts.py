"""Forecasts several steps ahead, on the scale of the data."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from scorefilt_jax import kalman
from scorefilt_jax._host import verbs
from scorefilt_jax._host.labels import Labels
from scorefilt_jax._host.summary import Summary
from scorefilt_jax.densities import Categorical, Density
from scorefilt_jax.forecasting import ahead, checks, one_step, simulated
from scorefilt_jax.forecasting.marginals import Marginals, frozen, has_marginals
from scorefilt_jax.score import ScoreFilter

LONGEST_HORIZON = 100_000
# Paths on which a conditional mean or median is worked out numerically.
_SAMPLED_PATHS = 200
_LISTED_STEPS = 40


class Scenarios(NamedTuple):
    """Paths of the data, and of the density's parameters by name."""

    y: np.ndarray
    values: dict[str, np.ndarray]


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
    """

    level: float
    horizon: int
    exact_steps: int
    y: Any
    name: str
    _row_shape: tuple[int, ...]
    _exact: Marginals | None
    _draw: Callable[[], Scenarios]
    _density: Density | None = None
    _labels: Labels = field(default_factory=Labels)
    _dating: str | None = None

    @property
    def index(self) -> Any:
        """The labels of the future rows, or ``None`` if the data had none."""
        return self._labels.index

    @functools.cached_property
    def _scenarios(self) -> Scenarios:
        return self._draw()

    @property
    def paths(self) -> np.ndarray:
        """Simulated futures, shaped (paths, horizon) or (paths, horizon, columns)."""
        return self._scenarios.y.reshape(-1, self.horizon, *self._row_shape)

    def _labelled(self, rows: np.ndarray) -> Any:
        return self._labels.attach(rows.reshape(self.horizon, *self._row_shape), like_data=True)

    def _later(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, self.exact_steps :]

    def _later_distribution(self, count: int | None = None) -> Any:
        """That of each row given its path so far, at the steps that are not exact."""
        assert self._density is not None
        values = self._scenarios.values
        return frozen(self._density, {n: self._later(v[:count]) for n, v in values.items()})

    def quantile(self, probability: float) -> Any:
        """The smallest value that each row stays at or below with this probability."""
        probability = checks.probability(probability, "probability")
        parts = [] if self._exact is None else [self._exact.quantile(probability)]
        if self.exact_steps < self.horizon:
            parts.append(self._later_quantile(probability).ravel())
        return self._labelled(np.concatenate(parts))

    @np.errstate(invalid="ignore")  # for paths that have diverged
    def _later_quantile(self, probability: float) -> np.ndarray:
        draws, density = self._later(self._scenarios.y), self._density
        rough = simulated.quantile(draws, probability)
        if density is None or not has_marginals(density):
            return rough
        if density.SUPPORT.discrete or density.SUPPORT.atom is not None or self._circular:
            return rough
        # A quantile that every path shares, like the median of returns, needs no draws.
        each = self._later_distribution(_SAMPLED_PATHS).ppf(probability).reshape(-1, *rough.shape)
        below = self._later_distribution().cdf(rough.ravel()).reshape(draws.shape)
        refined = simulated.refined(draws, probability, rough, below.mean(axis=0))
        return np.where(np.all(each == each[0], axis=0), each[0], refined)

    def interval(self, level: float) -> tuple[Any, Any]:
        """Limits with equal tails. For counts they are whole, and hold at least ``level``."""
        tail = (1 - checks.probability(level, "level")) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    @functools.cached_property
    def median(self) -> Any:
        """The point forecast that always exists."""
        return self.quantile(0.5)

    @functools.cached_property
    def _limits(self) -> tuple[Any, Any]:
        return self.interval(self.level)

    @property
    def lower(self) -> Any:
        return self._limits[0]

    @property
    def upper(self) -> Any:
        return self._limits[1]

    @property
    def mean(self) -> Any:
        """The expected value; NaN from the first step at which there is none, or at which the
        tails are too heavy for the paths to find it."""
        return self._labelled(self._mean[0])

    @property
    def mean_error(self) -> Any:
        """The Monte Carlo standard error of ``mean``; zero where that is exact."""
        return self._labelled(self._mean[1])

    @functools.cached_property
    def _mean(self) -> np.ndarray:
        parts = []
        if self._exact is not None:
            mean = self._exact.quantile(0.5) if self._circular else self._exact.mean()
            parts.append(np.stack([mean, np.zeros_like(mean)]))
        if self.exact_steps < self.horizon:
            parts.append(self._later_mean().reshape(2, -1))
        both = np.concatenate(parts, axis=1).reshape(2, self.horizon, -1)
        return np.where(np.logical_or.accumulate(np.isnan(both[0])), np.nan, both)

    @property
    def _circular(self) -> bool:
        return self._density is not None and self._density.SUPPORT.circular

    @np.errstate(invalid="ignore")
    def _later_mean(self) -> np.ndarray:
        """The mean and its error. Averaging each row's mean given its path removes most noise."""
        draws, density = self._later(self._scenarios.y), self._density
        means = draws
        if isinstance(density, Categorical):
            means = self._later(self._scenarios.values["probability"])
        elif density is not None and has_marginals(density) and not self._circular:
            if hasattr(distribution := self._later_distribution(), "mean"):
                means = distribution.mean().reshape(draws.shape)
            elif density.CENTRE not in (None, *density.varying) and np.isfinite(draws).all():
                values = self._scenarios.values.items()
                few = {name: self._later(rows[:_SAMPLED_PATHS]).ravel() for name, rows in values}
                means = Marginals(frozen(density, few)).mean().reshape(-1, *draws.shape[1:])
        discrete = density is not None and density.SUPPORT.discrete
        found = np.stack(simulated.average(means, from_zero=discrete))
        # Rare counts are far from their median without being heavy-tailed.
        return found if discrete else np.where(simulated.settles(draws), found, np.nan)

    def parameter(self, name: str) -> "Forecast":
        """The forecast of a moving parameter, such as a volatility, in its natural units."""
        moving = () if self._density is None else self._density.varying
        if name not in moving:
            others = f"those are {', '.join(moving)}" if moving else "this forecast has none"
            raise ValueError(f"{name!r} is not a moving parameter of a density; {others}")
        paths = self._scenarios.values[name]
        like_data = paths.shape[2:] == self._row_shape
        return replace(
            self,
            exact_steps=0,
            y=None,
            name=name,
            _row_shape=paths.shape[2:],
            _exact=None,
            _draw=functools.partial(Scenarios, paths.reshape(*paths.shape[:2], -1), {}),
            _density=None,
            _labels=Labels(self.index, self._labels.columns if like_data else None),
        )

    @property
    def notes(self) -> list[str]:
        """What a reader of the numbers should know."""
        notes = [] if self._dating is None else [self._dating]
        missing = np.isnan(self._mean[0]).any(axis=1)
        if missing.any():
            notes.append(
                f"From step {missing.argmax() + 1} there is no mean, or the tails are too heavy "
                "for simulation to find it; use the median."
            )
        return notes

    def _columns(self) -> dict[str, np.ndarray]:
        names = self._labels.columns
        names = range(int(np.prod(self._row_shape))) if names is None else names
        found = {"mean": self.mean, "median": self.median, "lower": self.lower, "upper": self.upper}
        return {
            f"{name} {statistic}" if len(names) > 1 else statistic: (
                np.asarray(rows).reshape(self.horizon, -1)[:, column]
            )
            for column, name in enumerate(names)
            for statistic, rows in found.items()
        }

    def table(self) -> Any:
        """A DataFrame of the mean, median, lower and upper limit at each step."""
        import pandas as pd

        steps = pd.RangeIndex(1, self.horizon + 1, name="step")
        return pd.DataFrame(self._columns(), index=steps if self.index is None else self.index)

    def summary(self) -> Summary:
        """The table, shortened, for a terminal or a notebook."""
        columns = self._columns()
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
        first = "step" if self.index is None else str(self.index.name or "")
        return Summary.build(f"Forecast of {self.name}", facts, [first, *columns], rows, notes)

    def __repr__(self) -> str:
        return f"<Forecast of {self.name}; {self.horizon} steps>"


def forecast(
    source: Any,
    horizon: int = 1,
    *,
    y: Any = None,
    x: Any = None,
    future_x: Any = None,
    level: float = 0.9,
    paths: int = 10_000,
    key: Array | int = 0,
    index: Any = None,
) -> Forecast:
    """Forecast the rows after the end of a series: p(y[n + h] | y[1], ..., y[n]).

    Kalman models, robust fits and score filters with a moving Gaussian mean are exact at every
    step. A Bellman model integrates over its Gaussian state. Other score filters are exact one
    step ahead, and simulated after that. A robust fit forecasts rows that are not outliers.

    Args:
        source: A result of ``fit`` or ``robust.fit``, or a model.
        horizon: The number of steps.
        y: The series, for a model. With a fit, a series to use in place of the fitted one.
        x: The inputs of the rows of ``y``.
        future_x: The inputs of the ``horizon`` future rows, laid out like ``x``.
        level: The probability between ``lower`` and ``upper``.
        paths: The number of simulated futures.
        key: A seed or a JAX key for them. The same one gives the same forecast.
        index: Labels for the future rows. By default they are the dates of ``future_x``, or
            follow on from a pandas index; ``notes`` says so if that took a guess.

    Raises:
        ValueError: If the fit did not converge, or future inputs are missing or do not match.
    """
    horizon = checks.whole(horizon, "horizon (the series goes in y=...)", 1, LONGEST_HORIZON)
    level, paths = checks.probability(level, "level"), checks.whole(paths, "paths", 100, 10**7)
    data = one_step.source_of(source, y, x)
    blank = np.full((horizon, *data.y.shape[1:]), np.nan, data.y.dtype)
    inputs = _future_inputs(data, future_x, blank)
    labels, dating = _future_labels(data.given_y, future_x, index, horizon)

    last = None
    if data.robust is not None:
        mean, covariance = (
            np.asarray(r)[-1] for r in (data.robust.smoothed, data.robust.covariance)
        )
        last = kalman.State(mean, covariance, covariance[:, :0])
    origin = ahead.origin(data.model, data.y, data.x, blank, inputs, last)
    density, rows = one_step.density_of(data.model), jax.device_get(origin.rows)
    rows = rows.take(slice(1)) if isinstance(data.model, ScoreFilter) else rows
    if not rows.usable().all():
        raise ValueError(
            "the series has too few observed values to settle the model's unknown start"
            if density is None
            else "the filter diverges on this series, so there is no state to forecast from"
        )
    exact, steps = None, 0
    if origin.gaussian is not None:
        exact, steps = one_step.marginals_of(None, jax.device_get(origin.gaussian)), horizon
    elif one_step.is_known(data.model):
        exact, steps = one_step.marginals_of(density, rows), len(rows.signal)

    draw = functools.partial(_scenarios, origin, inputs, checks.random_key(key), paths, blank)
    name = data.model.describe()
    result = Forecast(
        level, horizon, steps, data.given_y, name, blank.shape[1:], exact, draw, density
    )
    result = replace(result, _labels=labels, _dating=dating)
    if steps < horizon and (lost := np.sum(~np.isfinite(result._scenarios.y).all(axis=(1, 2)))):
        warnings.warn(
            f"{lost} of {paths} paths diverged, and count as lying outside the intervals; the "
            "filter is not stable on its own draws",
            RuntimeWarning,
            stacklevel=2,
        )
    return result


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


def _scenarios(
    origin: ahead.Origin, x: Any, key: Array, count: int, blank: np.ndarray
) -> Scenarios:
    horizon, density = len(blank), one_step.density_of(origin.model)
    width = blank[0].size + (0 if density is None else origin.model.mean.size)
    if count * horizon * width > checks.MOST_VALUES:
        raise ValueError(
            f"{count:,} paths of {horizon:,} steps would hold more than {checks.MOST_VALUES:,} "
            "numbers; ask for fewer paths"
        )
    y, signals = jax.device_get(ahead.draw(origin.model, origin.state, x, key, count, horizon))
    y = y.reshape(count, horizon, -1)
    if density is None:
        return Scenarios(y, {})
    values = one_step.values_at(density, signals, jax.device_get(origin.rows.static))
    if density.SUPPORT.circular:
        y = simulated.unwrapped(y, values["mean"][0, 0])
    return Scenarios(y, values)
