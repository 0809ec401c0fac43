"""Structural models: a level with a slope, a seasonal pattern, or both."""

import abc
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core.arrays import as_parameter
from scorefilt_jax._core.constraints import Constraint, Positive
from scorefilt_jax._core.model import parameter
from scorefilt_jax._core.module import Converted, MaybeConverted
from scorefilt_jax.kalman.model import StateSpaceModel, as_columns
from scorefilt_jax.kalman.ready import per_series, refuse_inputs
from scorefilt_jax.kalman.starts import previous_observed, step_variance
from scorefilt_jax.kalman.system import System

LONGEST_PERIOD = 366
# Each variance at three starts, as a share of the variance of the twice-differenced series.
_START_SHARES = {
    "level_variance": (0.05, 0.003, 0.3),
    "slope_variance": (0.002, 0.05, 0.0001),
    "seasonal_variance": (0.005, 0.0003, 0.05),
    "observation_variance": (0.15, 0.15, 0.02),
}


def optional_parameter(value: Any) -> Array | None:
    """A parameter that a model may do without."""
    return None if value is None else as_parameter(value)


class _Structural(StateSpaceModel):
    """A block of states for each series, or one for all: the level, any slope, then the seasons."""

    shared: bool = eqx.field(default=False, static=True, kw_only=True)

    @abc.abstractmethod
    def _layout(self) -> tuple[bool, int]:
        """Whether there is a slope, and the period, which is 1 without seasons."""

    def _sized(self, p: int) -> Self:
        changes = {}
        for name, value in self.parameters().items():
            size = 1 if self.shared and name != "observation_variance" else p
            if value.size != size or value.ndim > 1:
                changes[name] = per_series(value, size, name)
        return self.with_parameters(changes)

    def prepare(self, y: Any, x: Any = None) -> tuple[Self, Any, Any]:
        refuse_inputs(self, x)
        return StateSpaceModel.prepare(self._sized(y.shape[1] if y.ndim > 1 else 1), y)

    def system(self, x: Any = None) -> System:
        p = max(value.size for value in self.parameters().values())
        variances = {name: jnp.ravel(v) for name, v in self._sized(p).parameters().items()}
        slope, period = self._layout()
        trend, size = 1 + slope, slope + period
        transition, loading = np.eye(size, k=-1), np.zeros(size)
        transition[:trend, :trend] = np.triu(np.ones((trend, trend)))
        transition[trend : trend + 1] = np.where(np.arange(size) < trend, 0.0, -1.0)
        loading[0] = loading[trend : trend + 1] = 1
        places = {"level_variance": 0, "slope_variance": 1, "seasonal_variance": trend}
        noise = sum(
            variances[name][:, None] * as_parameter(np.arange(size) == place)
            for name, place in places.items()
            if name in variances
        )
        blocks = np.eye(1 if self.shared else p)
        return System(
            np.kron(blocks, transition),
            jnp.diag(jnp.ravel(noise)),
            np.kron(np.ones((p, 1)) if self.shared else blocks, loading),
            jnp.diag(variances["observation_variance"]),
        )

    def ignores_origin(self) -> bool:
        return not self.shared

    def break_directions(self, x: Any = None) -> Array:
        """Each level and each slope may break; a seasonal pattern only drifts."""
        slope, period = self._layout()
        states = np.arange(self.system(x).n_states)
        return as_parameter(np.eye(len(states))[states % (slope + period) <= slope, :, None])

    def starts(self, y: Array, x: Any, fixed: frozenset[str]) -> dict[str, Array]:
        y, period = as_columns(y), self._layout()[1]
        # Differencing twice removes the slope and the pattern, which can dwarf the noise.
        changes = y[period:] - y[:-period] if 1 < period < len(y) else y - previous_observed(y)
        spread = step_variance(changes)
        spread = jnp.where(jnp.isnan(spread), step_variance(y), spread)
        return {
            name: jnp.outer(
                jnp.array(_START_SHARES[name]), spread if value.size > 1 else spread.min()
            ).reshape(3, *value.shape)
            for name, value in self.parameters().items()
        }


class LocalLinearTrend(_Structural):
    """A level with a slope, both drifting, seen through noise. Both start diffuse.

        level[t] = level[t-1] + slope[t-1] + N(0, level_variance)
        slope[t] = slope[t-1] + N(0, slope_variance)
        y[t] = level[t] + N(0, observation_variance)

    The state is (level, slope), for each series in turn.

    Args:
        level_variance: One number, or one for each series. Fix it at 0 for a smooth trend.
        slope_variance: Likewise. Fix it at 0 for a random walk with drift.
        observation_variance: One number, or one for each series.
        shared: With several series, whether they all measure one trend.
    """

    level_variance: Converted = parameter(Positive(closed=True), default=1.0)
    slope_variance: Converted = parameter(Positive(closed=True), default=0.01)
    observation_variance: Converted = parameter(Positive(closed=True), default=1.0)

    def _layout(self) -> tuple[bool, int]:
        return True, 1


class Seasonal(_Structural):
    """A drifting level and seasonal pattern, seen through noise. All states start diffuse.

        level[t] = level[t-1] + slope[t-1] + N(0, level_variance)
        season[t] = -(season[t-1] + ... + season[t-period+1]) + N(0, seasonal_variance)
        y[t] = level[t] + season[t] + N(0, observation_variance)

    The state is the level, the slope if there is one, and the last ``period - 1`` seasonal
    effects, newest first, for each series in turn.

    Args:
        period: The rows in a cycle, from 2 to 366. The work per row grows as its cube.
        level_variance: One number, or one for each series, as are the other variances.
        seasonal_variance: Fix it at 0 for a pattern that never changes.
        observation_variance: That of the noise.
        slope_variance: If given, the level has a slope that drifts with this variance.
        shared: With several series, whether they all measure one level and pattern.
    """

    period: int = eqx.field(static=True)
    level_variance: Converted = parameter(Positive(closed=True), default=1.0)
    seasonal_variance: Converted = parameter(Positive(closed=True), default=0.1)
    observation_variance: Converted = parameter(Positive(closed=True), default=1.0)
    slope_variance: MaybeConverted = eqx.field(default=None, converter=optional_parameter)

    def __check_init__(self) -> None:
        if not isinstance(self.period, int | np.integer) or not 2 <= self.period <= LONGEST_PERIOD:
            raise ValueError(
                f"period must be a whole number from 2 to {LONGEST_PERIOD}, not {self.period!r}"
            )

    def constraints(self) -> dict[str, Constraint]:
        slope = {} if self.slope_variance is None else {"slope_variance": Positive(closed=True)}
        return super().constraints() | slope

    def _layout(self) -> tuple[bool, int]:
        return self.slope_variance is not None, int(self.period)

    def check_fittable(self, y: np.ndarray, x: Any, fixed: frozenset[str]) -> None:
        super().check_fittable(y, x, fixed)
        seen = ~np.isnan(as_columns(y))
        for rows in [seen.any(axis=1)] if self.shared else seen.T:
            counts = np.bincount(np.flatnonzero(rows) % self.period, minlength=self.period)
            if not counts.all():
                raise ValueError(
                    f"season {counts.argmin()} (counting from 0) of {self.period} is never "
                    "observed, so the level cannot be told from the seasonal pattern"
                )

    def periods(self) -> tuple[float, ...]:
        return (self.period,)

    def describe(self) -> str:
        return f"Seasonal (period {self.period})"
