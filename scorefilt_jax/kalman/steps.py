"""The Kalman filter one row at a time, with an exact diffuse start."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.linalg import decorrelate, matmul, sandwich, total
from scorefilt_jax._core.special import LOG_TWO_PI
from scorefilt_jax._core.trees import select
from scorefilt_jax.kalman.system import Matrices, System, observed_part


class State(NamedTuple):
    """What is known of the state: it is ``N(mean, covariance) + diffuse @ δ`` for an unknown δ.

    The shapes are (m,), (m, m) and (m, k). Columns of ``diffuse`` turn to zero as the data
    settle them.
    """

    mean: Array
    covariance: Array
    diffuse: Array


class Forecast(NamedTuple):
    """A row's distribution: ``mean`` (p,), ``covariance`` (p, p), and whether each coordinate is
    still ``diffuse`` (p,), so that its true variance is infinite."""

    mean: Array
    covariance: Array
    diffuse: Array


class Step(NamedTuple):
    """One row's results: the state's mean before and after it, its ``Forecast`` and log density."""

    predicted: Array
    filtered: Array
    forecast: Forecast
    log_density: Array


def initial_state(system: System) -> State:
    """The prediction for the first row: pass it to ``update``, not to ``predict``."""
    system = system.from_first_row()
    return State(system.initial_mean, system.initial_covariance, system.diffuse)


def before_start(system: System) -> State:
    """Stands for the filtered state before the first row, which a system need not have.

    It has the shapes of any other, so that a loop can carry it, and a covariance of −∞.
    """
    mean, covariance, diffuse = map(jnp.zeros_like, initial_state(system))
    return State(mean, covariance - jnp.inf, diffuse)


def predict_next(state: State | None, system: System) -> State:
    """The prediction for the one row of ``system``, whether or not any came before it."""
    first = initial_state(system)
    if state is None:
        return first
    if state.mean.shape != first.mean.shape:
        raise ValueError(
            f"the state has shape {state.mean.shape}, but this row needs {first.mean.shape}; start "
            "from a model that is sized for the data, such as model.prepare(y, x)[0]"
        )
    begins = state.covariance[0, 0] == -jnp.inf
    state = state._replace(covariance=jnp.where(begins, 0.0, state.covariance))
    later = predict(state, system.at(0))
    # A state with other diffuse directions cannot have come from ``before_start``.
    return select(begins, first, later) if later.diffuse.shape == first.diffuse.shape else later


def predict(state: State, matrices: Matrices) -> State:
    """Move a filtered state on to the next row, whose ``matrices`` are ``system.at(t)``.

    The mean becomes T a + c and the covariance T P Tᵀ + Q.
    """
    transition = matrices.transition
    return State(
        matmul(transition, state.mean) + matrices.state_offset,
        linalg.symmetrise(sandwich(transition, state.covariance) + matrices.state_covariance),
        _loading(transition, state.diffuse),
    )


def observe(state: State, matrices: Matrices) -> Forecast:
    """The distribution N(Z a + d, Z P Zᵀ + H) of a row, given its predicted state."""
    observation = matrices.observation
    return Forecast(
        matmul(observation, state.mean) + matrices.observation_offset,
        sandwich(observation, state.covariance) + matrices.observation_covariance,
        jax.vmap(total)(jnp.abs(_loading(observation, state.diffuse))) > 0,
    )


def update(state: State, y: Array, matrices: Matrices) -> tuple[State, Array]:
    """Condition a predicted state on a row ``y`` (p,), in which NaN means missing.

    Returns:
        The filtered state, and the log density of the observed coordinates. A coordinate that
        settles a diffuse direction contributes -½ log(2π g²), where g is its loading on it.
    """
    y = jnp.atleast_1d(y)
    target, observation, noise = observed_part(y, matrices)
    unmix, variances = decorrelate(noise)
    scalars = matmul(unmix, target), matmul(unmix, observation), variances
    state, deviances = jax.lax.scan(_update_scalar, state, scalars)
    return state, -total(jnp.where(jnp.isnan(y), 0.0, deviances + LOG_TWO_PI)) / 2


def take_in(state: State, y: Array, matrices: Matrices) -> tuple[State, Step]:
    """``update``, with all the results of the row."""
    filtered, log_density = update(state, y, matrices)
    return filtered, Step(state.mean, filtered.mean, observe(state, matrices), log_density)


def _update_scalar(state: State, scalar: tuple[Array, Array, Array]) -> tuple[State, Array]:
    mean, covariance, diffuse = state
    target, observation, noise = scalar
    error = target - matmul(observation, mean)
    cross = matmul(covariance, observation)
    variance = matmul(observation, cross) + noise

    # Eliminating one column, rather than projecting, keeps states of unlike units accurate.
    loading = _loading(observation[None], diffuse)[0]
    largest, direction = jnp.zeros_like(error), cross
    for j in range(len(loading)):
        larger = jnp.abs(loading[j]) > jnp.abs(largest)
        largest = jnp.where(larger, loading[j], largest)
        direction = jnp.where(larger, diffuse[:, j], direction)
    settles = largest != 0
    pivot = jnp.where(settles, largest, variance)
    gain = direction / pivot

    # Joseph's form: a sum of squares stays positive when the prior dwarfs the noise.
    kept = covariance - gain[:, None] * cross
    covariance = kept + (noise * gain - matmul(kept, observation))[:, None] * gain
    removed = gain[:, None] * loading
    diffuse = _drop_rounding(diffuse - removed, jnp.abs(removed))
    deviance = jnp.log(jnp.where(settles, pivot**2, pivot))
    deviance += jnp.where(settles, 0.0, error**2 / pivot)
    return State(mean + gain * error, covariance, diffuse), deviance


def _loading(matrix: Array, diffuse: Array) -> Array:
    return _drop_rounding(matmul(matrix, diffuse), matmul(jnp.abs(matrix), jnp.abs(diffuse)))


def _drop_rounding(values: Array, terms: Array) -> Array:
    """Zero where a sum is no more than the rounding error of its ``terms``."""
    return jnp.where(jnp.abs(values) > jnp.finfo(values.dtype).eps ** 0.7 * terms, values, 0.0)
