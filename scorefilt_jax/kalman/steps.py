"""The Kalman filter one row at a time, with an exact diffuse start."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core.linalg import SMALL, decorrelate, matmul, product, total
from scorefilt_jax._core.special import LOG_TWO_PI
from scorefilt_jax._core.trees import select
from scorefilt_jax.kalman import columns
from scorefilt_jax.kalman.factored import FactoredState, is_real
from scorefilt_jax.kalman.structure import Structure
from scorefilt_jax.kalman.system import Matrices, System, observed_part


class State(NamedTuple):
    """What is known of the state: it is ``N(mean, covariance) + diffuse @ δ`` for an unknown δ.

    The shapes are (m,), (m, m) and (m, k). Columns of ``diffuse`` turn to zero as the data
    settle them.
    """

    mean: Array
    covariance: Array
    diffuse: Array


AnyState: TypeAlias = State | FactoredState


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


def initial_state(system: System) -> AnyState:
    """The prediction for the first row: pass it to ``update``, not to ``predict``."""
    system = system.from_first_row()
    if system.structure.factored and system.diffuse.size:
        return FactoredState.first(system)
    return State(system.initial_mean, system.initial_covariance, system.diffuse)


def before_start(system: System) -> AnyState:
    """Stands for the filtered state before the first row, which a system need not have.

    It has the shapes of any other, so that a loop can carry it, and a covariance of −∞.
    """
    zeros = jax.tree.map(jnp.zeros_like, initial_state(system))
    return type(zeros)(zeros[0], zeros[1] - jnp.inf, *zeros[2:])


def predict_next(state: AnyState | None, system: System) -> AnyState:
    """The prediction for the one row of ``system``, whether or not any came before it."""
    first = initial_state(system)
    if state is None:
        return first
    if state.mean.shape != first.mean.shape:
        raise ValueError(
            f"the state has shape {state.mean.shape}, but this row needs {first.mean.shape}; start "
            "from a model that is sized for the data, such as model.prepare(y, x)[0]"
        )
    begins = state[1][0, 0] == -jnp.inf
    state = type(state)(state[0], jnp.where(begins, 0.0, state[1]), *state[2:])
    later = predict(state, system.at(0), system.structure)
    # A state of another kind cannot have come from ``before_start``.
    is_alike = type(later) is type(first) and later[-1].shape == first[-1].shape
    return select(begins, first, later) if is_alike else later


def predict(state: AnyState, matrices: Matrices, structure: Structure | None = None) -> AnyState:
    """Move a filtered state on to the next row, whose ``matrices`` are ``system.at(t)``.

    The mean becomes T a + c and the covariance T P Tᵀ + Q. Here and in ``observe`` and ``update``,
    ``system.structure`` spares the work on entries that are zero.
    """
    structure = structure or Structure.dense(len(state.mean))
    if isinstance(state, FactoredState):
        return state.predict(matrices, structure)
    means, covariance = columns.predict(state.mean[:, None], state.covariance, matrices, structure)
    return State(
        means[:, 0], covariance, _loading(structure.move, matrices.transition, state.diffuse)
    )


def observe(state: AnyState, matrices: Matrices, structure: Structure | None = None) -> Forecast:
    """The distribution N(Z a + d, Z P Zᵀ + H) of a row, given its predicted state."""
    structure = structure or Structure.dense(len(state.mean))
    if isinstance(state, FactoredState):
        return Forecast(*state.observe(matrices, structure))
    seen, observation = structure.observe, matrices.observation
    return Forecast(
        seen(observation, state.mean[:, None])[:, 0] + matrices.observation_offset,
        seen(observation, seen(observation, state.covariance).T) + matrices.observation_covariance,
        jax.vmap(total)(jnp.abs(_loading(seen, observation, state.diffuse))) > 0,
    )


def update(
    state: AnyState, y: Array, matrices: Matrices, structure: Structure | None = None
) -> tuple[AnyState, Array]:
    """Condition a predicted state on a row ``y`` (p,), in which NaN means missing.

    Returns:
        The filtered state, and the log density of the observed coordinates. A coordinate that
        settles a diffuse direction contributes -½ log(2π g²), where g is its loading on it.
    """
    y, structure = jnp.atleast_1d(y), structure or Structure.dense(len(state.mean))
    if isinstance(state, FactoredState):
        return state.update(y, matrices, structure)
    target, observation, noise = observed_part(y, matrices)
    unmix, variances = decorrelate(noise)
    scalars = matmul(unmix, target), matmul(unmix, observation), variances
    state, deviances = jax.lax.scan(partial(_update_scalar, structure), state, scalars)
    return state, -total(jnp.where(jnp.isnan(y), 0.0, deviances + LOG_TWO_PI)) / 2


def take_in(
    state: AnyState, y: Array, matrices: Matrices, structure: Structure | None = None
) -> tuple[AnyState, Step]:
    """``update``, with all the results of the row."""
    filtered, log_density = update(state, y, matrices, structure)
    forecast = observe(state, matrices, structure)
    return filtered, Step(state.mean, filtered.mean, forecast, log_density)


def inflated(state: AnyState, factor: Array) -> AnyState:
    """With its covariance multiplied."""
    if isinstance(state, FactoredState):
        return state.inflated(factor)
    return state._replace(covariance=state.covariance * factor)


def _update_scalar(
    structure: Structure, state: State, scalar: tuple[Array, Array, Array]
) -> tuple[State, Array]:
    """The Gaussian update as if the start were known, then what the row says of the start."""
    (target, observation, noise), seen = (part[None] for part in scalar), structure.observe
    mean, covariance, diffuse = state.mean[:, None], *state[1:]
    variance = (seen(observation, seen(observation, covariance).T) + noise)[0, 0]
    error = (target - seen(observation, mean))[0, 0]
    row = target, observation, jnp.where(variance > 0, noise, 1.0)[None]
    mean, covariance, _, gain, _ = columns.update(mean, covariance, row, structure, joseph=True)

    # Eliminating one column, rather than projecting, keeps states of unlike units accurate.
    loading = _loading(seen, observation, diffuse)[0]
    is_pivot = _first_largest(jnp.abs(loading))
    pivot = total(jnp.where(is_pivot, loading, 0.0))
    settles = pivot != 0
    pivot = jnp.where(settles, pivot, variance)
    direction = product(diffuse, is_pivot[:, None].astype(diffuse.dtype)) / pivot
    removed, rest = direction * loading, jnp.where(settles, direction - gain.T, 0.0)
    diffuse = _drop_rounding(diffuse - removed, jnp.abs(removed))
    deviance = jnp.log(jnp.where(settles, pivot**2, pivot))
    deviance += jnp.where(settles, 0.0, error**2 / pivot)
    return State(
        (mean + rest * error)[:, 0], covariance + variance * rest * rest.T, diffuse
    ), deviance


def _first_largest(sizes: Array) -> Array:
    """True at the first of the largest, unless all are zero."""
    places = jnp.arange(len(sizes))
    if len(sizes) > SMALL:
        return (places == jnp.argmax(sizes)) & (sizes > 0)
    leads = sizes > 0
    for place, size in enumerate(sizes):
        leads &= (sizes > size) | ((sizes == size) & (places <= place))
    return leads


def _loading(apply: Callable[[Array, Array], Array], matrix: Array, diffuse: Array) -> Array:
    return _drop_rounding(apply(matrix, diffuse), apply(jnp.abs(matrix), jnp.abs(diffuse)))


def _drop_rounding(values: Array, terms: Array) -> Array:
    return jnp.where(is_real(values, terms), values, 0.0)
