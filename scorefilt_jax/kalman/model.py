"""What all linear Gaussian models share: the filter, smoother, simulator and checks."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from scorefilt_jax._backend import loop
from scorefilt_jax._backend.programs import Program, shapes_of
from scorefilt_jax._core import linalg
from scorefilt_jax._core.arrays import last_row
from scorefilt_jax._core.linalg import matmul, sandwich
from scorefilt_jax._core.model import Model, Simulation, is_built_in
from scorefilt_jax._core.protocol import Inputs, Run, as_arrays
from scorefilt_jax._core.space import Coordinates
from scorefilt_jax.densities.prediction import GaussianPrediction
from scorefilt_jax.kalman import passes, steps
from scorefilt_jax.kalman.future import GaussianFuture, prediction_of
from scorefilt_jax.kalman.starts import collapse_floor, implied_step_variance, rescaled_starts
from scorefilt_jax.kalman.system import Matrices, System

Record = TypeVar("Record")


class Filtered(eqx.Module):
    """The Kalman filter's results for n rows, m states and p series.

    Attributes:
        predicted: (n, m), the state's mean before each row is seen.
        predicted_covariance: (n, m, m). In diffuse rows it is only the finite part.
        filtered: (n, m), the state's mean after each row is seen.
        filtered_covariance: (n, m, m).
        forecasts: Shaped like y, the mean of each row given the earlier ones.
        forecast_covariance: (n, p, p), observation noise included.
        diffuse: (n,), whether part of the row's forecast still has infinite variance.
        log_densities: (n,), zero for a missing row.
        log_likelihood: Their sum.
        last: The filtered ``State`` of the last row, to continue from with ``predict``.
    """

    predicted: Array
    predicted_covariance: Array
    filtered: Array
    filtered_covariance: Array
    forecasts: Array = eqx.field(metadata={"like_data": True})
    forecast_covariance: Array
    diffuse: Array
    log_densities: Array
    log_likelihood: Array
    last: steps.State

    @property
    def state(self) -> steps.State:
        """``last``, by the name that it has for every filter."""
        return self.last


class Smoothed(eqx.Module):
    """The state at each row, given all rows.

    Attributes:
        smoothed: (n, m), the state's mean.
        covariance: (n, m, m).
        fitted: Shaped like y, the signal Z state + d, at missing rows too.
        fitted_covariance: (n, p, p), without observation noise.
        log_likelihood: That of the data.
        identified: Whether the data settle every diffuse direction. If not, the variances
            are infinite, and the means are one of many that fit equally well.
    """

    smoothed: Array
    covariance: Array
    fitted: Array = eqx.field(metadata={"like_data": True})
    fitted_covariance: Array
    log_likelihood: Array
    identified: Array


def as_columns(y: Any) -> Any:
    return y.reshape(len(y), -1)


def signal(system: System, mean: Array, covariance: Array) -> tuple[Array, Array]:
    """The mean (n, p) and covariance (n, p, p) of Z state + d, from those of the states."""

    def one(row: dict, mean: Array, covariance: Array) -> tuple[Array, Array]:
        observation, offset, _ = system.matrices(row)[3:]
        return matmul(observation, mean) + offset, sandwich(observation, covariance)

    return jax.vmap(one)(system.per_row(), mean, covariance)


def smooth_system(system: System, y: Array, length: Array | None = None) -> Smoothed:
    result = passes.sweep(system.looking_ahead(), as_columns(y), length)
    mean, covariance = result.rows[:2]
    fitted, fitted_covariance = signal(system, mean, covariance)
    return Smoothed(
        mean,
        jnp.where(result.identified, covariance, jnp.inf),
        fitted.reshape(y.shape),
        jnp.where(result.identified, fitted_covariance, jnp.inf),
        result.log_likelihood,
        result.identified,
    )


def filter_rows(
    take_in: Callable[[steps.State, Array, Matrices], tuple[steps.State, Record]],
    system: System,
    y: Array,
    length: Array | None,
) -> tuple[dict[str, Any], Record]:
    """The fields of ``Filtered`` but the likelihood, and what ``take_in`` records of each row."""
    system = system.looking_ahead()

    def step(state: steps.State, row: tuple[Array, dict]) -> tuple[steps.State, Any]:
        matrices = system.matrices(row[1])
        filtered, record = take_in(state, row[0], matrices)
        return steps.predict(filtered, matrices), (state.covariance, filtered, record)

    rows = as_columns(y), system.per_row()
    spread, filtered, records = loop.scan(step, steps.initial_state(system), rows, count=length)[1]
    return {
        "predicted": records.predicted,
        "predicted_covariance": spread,
        "filtered": filtered.mean,
        "filtered_covariance": filtered.covariance,
        "forecasts": records.forecast.mean.reshape(y.shape),
        "forecast_covariance": records.forecast.covariance,
        "diffuse": jnp.any(records.forecast.diffuse, axis=1),
        "log_densities": records.log_density,
        "last": last_row(filtered, length),
    }, records


def run_of(result: Filtered) -> Run:
    rows = steps.Forecast(as_columns(result.forecasts), result.forecast_covariance, result.diffuse)
    return Run(jax.vmap(prediction_of)(rows), result.log_densities, result.last)


def system_of_row(model: "StateSpaceModel", y: Array | None, x: Inputs) -> System:
    """That of a series of one row. Without ``y``, the model alone says how many series it has."""
    x = jax.tree.map(lambda value: jnp.asarray(value, float)[None], x)
    y = jnp.zeros(shapes_of(_system, model, x).n_series) if y is None else y
    model, _, x = model.prepare(y[None], x)
    return model.system(x)


def _draw(covariance: Array, normal: Array) -> Array:
    return matmul(linalg.semidefinite_factor(covariance), normal)


class StateSpaceModel(Model):
    """A linear Gaussian model. A subclass declares its parameters and implements ``system``.

    ``PLANAR`` says whether it observes a position in a plane, so that a figure shows a track.
    """

    PLANAR: ClassVar[bool] = False

    @abc.abstractmethod
    def system(self, x: Any = None) -> System:
        """The matrices, from the parameters and the per-row inputs ``x``."""

    def ignores_origin(self) -> bool:
        """Whether adding a constant to a series leaves the likelihood as it is."""
        return False

    def break_directions(self, x: Any = None) -> Array:
        """The ways in which the state may break: (kinds, m, q), each kind a set of q directions
        that shift together. By default each state may shift alone."""
        return jnp.eye(self.system(x).n_states)[:, :, None]

    def effects(self, names: Sequence[str]) -> dict[str, int]:
        """The states that are regression effects, by name, given those of the columns of x."""
        return {}

    def centred(self, y: Array) -> Array:
        """``y`` as (n, p), moved near zero if that changes nothing but the rounding error."""
        y = as_columns(jnp.asarray(y))
        if not self.ignores_origin():
            return y
        # The value nearest zero cannot be a wild one, and no value grows by more than itself.
        values = jax.lax.stop_gradient(y)
        low, high = jnp.nanmin(values, axis=0), jnp.nanmax(values, axis=0)
        return y - jnp.nan_to_num(jnp.clip(0.0, low, high))

    def log_likelihood(self, y: Array, x: Any = None) -> Array:
        return passes.log_likelihood(self.system(x).looking_ahead(), self.centred(y))

    def init(self, x: Inputs = None) -> steps.State:
        return steps.before_start(system_of_row(self, None, as_arrays(x)))

    def step(
        self, state: steps.State | None, y: ArrayLike, x: Inputs = None
    ) -> tuple[steps.State, steps.Step]:
        """``predict`` and ``update`` from the filtered state of the previous row, or ``None``."""
        return _step(self, state, as_arrays(y), as_arrays(x))

    def predictive(self, state: steps.State | None, x: Inputs = None) -> GaussianPrediction:
        return _predictive(self, state, as_arrays(x))

    def run(self, y: Array, x: Inputs = None, **padding: Array) -> Run:
        return run_of(self.filter(y, x, **padding))

    def future(self, state: steps.State, x: Inputs, future_x: Inputs) -> GaussianFuture:
        # A user's matrices may depend on earlier rows of the inputs, as the gaps between times do.
        system = self.system(jax.tree.map(lambda *rows: jnp.concatenate(rows), x, future_x))
        if x is None and system.varying:
            raise ValueError("to forecast, build matrices that vary from inputs x")
        past = 0 if x is None else len(jax.tree.leaves(x)[0])
        rows = {name: matrices[past:] for name, matrices in system.per_row().items()}
        return GaussianFuture(self, state, rows, system)

    def filter(self, y: Array, x: Any = None, *, length: Array | None = None) -> Filtered:
        fields = filter_rows(steps.take_in, self.system(x), y, length)[0]
        return Filtered(**fields, log_likelihood=self.log_likelihood(y, x))

    def smooth(self, y: Array, x: Any = None, *, length: Array | None = None) -> Smoothed:
        return smooth_system(self.system(x), y, length)

    def simulate(
        self, n: int, key: Array, x: Any = None, *, length: Array | None = None
    ) -> Simulation:
        """Diffuse directions start at zero. ``y`` is (n, p), or (n,) for one series."""
        system = self.system(x).looking_ahead()
        system.check_rows(n)
        m, p = system.n_states, system.n_series
        normals = jax.random.normal(key, (n + 1, m + p), system.transition.dtype)

        def step(state: Array, row: tuple[Array, dict]) -> tuple[Array, tuple[Array, Array]]:
            normal, matrices = row[0], system.matrices(row[1])
            y = matmul(matrices.observation, state) + matrices.observation_offset
            y += _draw(matrices.observation_covariance, normal[m:])
            ahead = matmul(matrices.transition, state) + matrices.state_offset
            return ahead + _draw(matrices.state_covariance, normal[:m]), (y, state)

        first = system.initial_mean + _draw(system.initial_covariance, normals[0, :m])
        y, states = loop.scan(step, first, (normals[1:], system.per_row()), count=length)[1]
        return Simulation(y[:, 0] if p == 1 else y, states)

    def takes_padding(self, x: Any) -> bool:
        return is_built_in(self)

    def prepare(self, y: Any, x: Any = None) -> tuple[Self, Any, Any]:
        system = shapes_of(_system, self, x)
        system.check_rows(len(y))
        if y.ndim > 2 or y.size != len(y) * system.n_series:
            raise ValueError(
                f"{self.describe()} observes {system.n_series} series, so y needs a row per time "
                f"step and {system.n_series} columns, but its shape is {y.shape}"
            )
        return self, y, x

    def check_fittable(self, y: np.ndarray, x: Any, fixed: frozenset[str]) -> None:
        y = as_columns(y)
        counts = np.sum(~np.isnan(y), axis=0)
        if not counts.all():
            which = f"column {counts.argmin()} (counting from 0) of y" if counts.any() else "y"
            raise ValueError(f"every value of {which} is missing")
        free, unknown = shapes_of(_free_vector, self, fixed).size, self.n_diffuse(x)
        rows = np.sum(~np.isnan(y).all(axis=1))
        if free and (counts.sum() <= free + unknown or rows <= (free + unknown) / y.shape[1] + 1):
            raise ValueError(
                f"y has {rows} observed rows, too few to estimate {free} parameters and "
                f"{unknown} unknown initial states"
            )
        still = np.nanmin(y, axis=0) == np.nanmax(y, axis=0)
        if free and still.any():
            which = "y" if still.all() else f"column {still.argmax()} (counting from 0) of y"
            raise ValueError(f"{which} is constant, so it holds nothing to estimate variances from")

    def starts(self, y: Array, x: Any, fixed: frozenset[str]) -> dict[str, Array]:
        """The model's own values, with its variances scaled to the data."""
        return rescaled_starts(self, as_columns(y), x, fixed)

    def state_size(self, x: Any) -> int:
        return shapes_of(_system, self, x).n_states

    def n_diffuse(self, x: Inputs) -> int:
        return shapes_of(_system, self, x).diffuse.shape[1]

    def takes_gaps(self, x: Inputs) -> bool:
        return x is not None and not is_built_in(self)

    def is_degenerate(self, y: Array, x: Any) -> Array:
        return jnp.any(implied_step_variance(self.system(x)) < collapse_floor(as_columns(y)))


class Given(StateSpaceModel):
    """A system that is already worked out, as a model."""

    matrices: System

    def system(self, x: Inputs = None) -> System:
        return self.matrices

    def takes_padding(self, x: Any) -> bool:
        return False


@Program
def _step(
    model: StateSpaceModel, state: steps.State | None, y: Array, x: Inputs
) -> tuple[steps.State, steps.Step]:
    y = jnp.asarray(y, float)
    system = system_of_row(model, y, x)
    return steps.take_in(steps.predict_next(state, system), y, system.at(0))


@Program
def _predictive(model: StateSpaceModel, state: steps.State | None, x: Inputs) -> GaussianPrediction:
    system = system_of_row(model, None, x)
    return prediction_of(steps.observe(steps.predict_next(state, system), system.at(0)))


def _system(model: StateSpaceModel, x: Any) -> System:
    return model.system(x)


def _free_vector(model: StateSpaceModel, fixed: frozenset[str]) -> Array:
    domains = model.constraints()
    return jnp.zeros(Coordinates(model, dict(domains), fixed & domains.keys()).size)
