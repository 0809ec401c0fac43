"""What each kind of model says of a row before it is seen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.model import Model
from scorefilt_jax._host import verbs
from scorefilt_jax.bellman import BellmanFilter
from scorefilt_jax.densities import Density
from scorefilt_jax.densities.base import scipy_stats
from scorefilt_jax.fitting import Fit
from scorefilt_jax.forecasting.marginals import Marginals, Mixture, frozen, has_marginals
from scorefilt_jax.kalman import StateSpaceModel, System
from scorefilt_jax.score import ScoreFilter
from scorefilt_jax.score.recursion import regressors_of

# The grid over a Gaussian signal: its reach in standard deviations, and its size.
_REACH, _FEWEST_NODES, _MOST_NODES, _SOBOL_POINTS = 8.0, 33, 1025, 512


class Rows(NamedTuple):
    """Predictions with a leading axis of rows.

    Attributes:
        signal: The density's moving parameters on the link scale. For a Kalman model, the mean of
            each column, or NaN while the start is diffuse.
        spread: The signal's covariance matrix, or ``None`` if it is known exactly. For a Kalman
            model, the variance of each column.
        static: The density's other parameters, by name.
        log_densities: The filter's.
    """

    signal: Any
    spread: Any
    static: dict[str, Any]
    log_densities: Any

    def take(self, which: Any) -> "Rows":
        return jax.tree.map(lambda rows: rows[which], self)

    def usable(self) -> np.ndarray:
        """Which rows have a distribution."""
        parts = jax.tree.leaves((self.signal, self.spread, self.static))
        return np.all([np.isfinite(part).reshape(len(part), -1).all(axis=1) for part in parts], 0)


class Given(StateSpaceModel):
    """A system that is already worked out, as a model."""

    matrices: System

    def system(self, x: Any = None) -> System:
        return self.matrices


class Source(NamedTuple):
    """A model with its data, checked (``y``, ``x``) and as the user gave them."""

    model: Any
    y: np.ndarray
    x: Any
    given_y: Any
    given_x: Any
    robust: Any = None


def source_of(source: Any, y: Any, x: Any) -> Source:
    """Read a model with a series, a fit, or a fit with another series."""
    # The robust estimators are a layer beside this one, so their results are known by shape.
    robust = source if hasattr(source, "outliers") else None
    if isinstance(source, Fit) or robust is not None:
        if np.ndim(source.status):
            raise ValueError("this is a batch of fits; take one of them, as fits[i]")
        if not source.converged:
            raise ValueError(
                f"the fit did not converge ({source.message}); to use its parameters all the "
                "same, pass fit.model and the series as y"
            )
        if y is None and x is not None:
            raise ValueError(
                "x holds the inputs of the rows of y, which the fit already has; those of rows "
                "to forecast go in future_x"
            )
        if y is not None and robust is not None:
            raise ValueError("a robust fit knows the outliers of its own series only; refit to y")
        y, x = (source.y, source.x) if y is None else (y, x)
        source = source.model
    elif isinstance(source, Model) and y is None:
        raise ValueError("a model holds no data, so give its series as y=..., or pass a fit")
    if not isinstance(source, ScoreFilter | StateSpaceModel | BellmanFilter):
        raise TypeError(
            "the first argument must be a fit, or a score-driven, Kalman or Bellman model, but "
            f"it is {type(source).__name__}"
        )
    return Source(*verbs.prepare(source, y, x), y, x, robust)


def density_of(model: Any) -> Density | None:
    """``None`` for a Kalman model."""
    return getattr(model, "density", None)


def static_rows(density: Density, x: Any, count: int) -> dict[str, Array]:
    """The static parameters row by row, since the inputs may set them."""
    by_row = x if isinstance(x, dict) else {}
    return {
        name: by_row.get(name, jnp.broadcast_to(value, (count, *value.shape)))
        for name, value in density.values.items()
    }


def design_rows(model: Any, x: Any, count: int) -> Array:
    """(rows, signal size, state size): what maps the state of each row to its signal."""
    if isinstance(model, ScoreFilter):
        design = regressors_of(x) if model.regressors == "moving" else None
    elif model.design is None:
        design = regressors_of(x)
    else:
        design = jnp.broadcast_to(model.design, (count, *model.design.shape))
    size = model.mean.size
    if design is None:
        return jnp.broadcast_to(jnp.eye(size, dtype=model.mean.dtype), (count, size, size))
    return design.reshape(count, -1, size)


def predict_rows(model: Any, y: Any, x: Any) -> Rows:
    """Traceable. Rows of NaN at the end of ``y`` give a Kalman or Bellman model's forecasts."""
    return rows_of(model, model.filter(y, x), x)


def rows_of(model: Any, result: Any, x: Any) -> Rows:
    count = len(result.log_densities)
    if isinstance(model, StateSpaceModel):
        mean = jnp.where(result.diffuse[:, None], jnp.nan, result.forecasts.reshape(count, -1))
        variances = jnp.diagonal(result.forecast_covariance, axis1=1, axis2=2)
        return Rows(mean, variances, {}, result.log_densities)
    spread = None
    if isinstance(model, BellmanFilter):
        design, size = design_rows(model, x, count), model.mean.size
        spread = design @ result.predicted_covariance.reshape(count, size, size) @ design.mT
    return Rows(result.signal, spread, static_rows(model.density, x, count), result.log_densities)


compiled_rows = Program(predict_rows)


def is_known(model: Any) -> bool:
    """Whether ``marginals_of`` serves this model."""
    density = density_of(model)
    if density is None:
        return True
    # Each component of a mixture would cut the circle somewhere else.
    return has_marginals(density) and not (
        density.SUPPORT.circular and isinstance(model, BellmanFilter)
    )


@Program
def _moving(density: Density, signals: Any) -> dict[str, Array]:
    return density.moving(signals)


def values_at(density: Density, signal: np.ndarray, static: dict[str, Any]) -> dict[str, Any]:
    """Every parameter in natural units, for signals with any axes before that of the rows."""
    axes = signal.shape[: signal.ndim - len(density.state_shape)]
    moving = _moving(density, signal.reshape(-1, *density.state_shape))
    return {
        name: np.asarray(rows, float).reshape(*axes, *rows.shape[1:])
        for name, rows in moving.items()
    } | {
        name: np.broadcast_to(np.asarray(rows, float), (*axes, *rows.shape[1:]))
        for name, rows in static.items()
    }


def marginals_of(density: Density | None, rows: Rows) -> Marginals:
    """The distribution of each column of each row, flattened. All rows must be usable."""
    if density is None:
        mean, variance = (np.asarray(part, float).ravel() for part in rows[:2])
        # SciPy refuses a scale of zero, which a model without noise can give.
        scale = np.sqrt(np.maximum(variance, np.finfo(float).tiny))
        return Marginals(scipy_stats().norm(mean, scale))
    discrete = density.SUPPORT.discrete
    if rows.spread is None:
        return Marginals(frozen(density, values_at(density, rows.signal, rows.static)), discrete)
    nodes, weights = _grid(density, rows)
    variances, axes = np.linalg.eigh(rows.spread)
    offsets = np.einsum("rij,rj,kj->kri", axes, np.sqrt(np.maximum(variances, 0)), nodes)
    signals = rows.signal + offsets.reshape(len(nodes), *rows.signal.shape)
    components = frozen(density, values_at(density, signals.astype(rows.signal.dtype), rows.static))
    return Marginals(Mixture(components, weights, discrete), discrete)


@Program
def _information(density: Density, signal: Array, static: dict[str, Array]) -> Any:
    return jax.vmap(lambda signal, row: density.with_values(row).fisher(signal))(signal, static)


def _grid(density: Density, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Points and weights that stand for a standard normal signal."""
    stats, size = scipy_stats(), rows.spread.shape[-1]
    if size > 1:
        points = stats.qmc.Sobol(size, seed=0).random(_SOBOL_POINTS)
        return stats.norm.ppf(points), np.full(_SOBOL_POINTS, 1 / _SOBOL_POINTS)
    # The trapezoid rule is near exact once its step is below the spread of a row given the signal.
    count = float(_MOST_NODES)
    if density.states_information:
        information = np.ravel(_information(density, rows.signal, rows.static))
        count = 2 * _REACH * np.sqrt(1 + np.max(information * rows.spread.ravel()))
    nodes = np.linspace(-_REACH, _REACH, int(np.fmin(max(count, _FEWEST_NODES), _MOST_NODES)))
    weights = np.exp(-(nodes**2) / 2)
    return nodes[:, None], weights / weights.sum()
