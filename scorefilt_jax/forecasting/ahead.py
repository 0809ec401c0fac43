"""The compiled parts of a forecast: where each kind of model stands, and paths from there."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax import kalman
from scorefilt_jax._backend.programs import Program
from scorefilt_jax.bellman import BellmanFilter
from scorefilt_jax.bellman import recursion as bellman
from scorefilt_jax.densities import MultivariateNormal, Normal
from scorefilt_jax.forecasting import one_step
from scorefilt_jax.forecasting.one_step import Given, Rows, design_rows, predict_rows, static_rows
from scorefilt_jax.score import KalmanRate, RateRule, ScoreFilter
from scorefilt_jax.score import recursion as score


class Origin(NamedTuple):
    """A forecast's starting point.

    Attributes:
        model: The model of the rows ahead.
        state: What it needs beside their inputs in order to draw them.
        rows: Their predictions. A score filter's hold at the first step only.
        gaussian: The exact means and variances of a linear Gaussian score filter.
    """

    model: Any
    state: Any
    rows: Rows
    gaussian: Rows | None = None


def _joined(past: Any, future: Any) -> Any:
    return jax.tree.map(lambda *rows: jnp.concatenate(rows), past, future)


@Program
def origin(model: Any, y: Any, x: Any, blank: Any, future_x: Any, last: Any) -> Origin:
    """``blank`` is a row of NaN for each step; ``last`` is a robust fit's final Kalman state."""
    if isinstance(model, ScoreFilter):
        state = model.filter(y, x).state
        return _score_origin(model, state, blank, future_x)
    if isinstance(model, BellmanFilter):
        both = _joined((y, x), (blank, future_x))
        result, now = model.filter(*both), len(y)
        spread = result.filtered_covariance[now - 1]
        onward = eqx.tree_at(lambda m: m.initial_covariance, model, spread, is_leaf=_is_none)
        return Origin(
            onward,
            result.predicted[now:],
            one_step.rows_of(model, result, both[1]).take(slice(now, None)),
        )
    last = last or model.filter(y, x).last
    system = model.system(_joined(x, future_x))
    onward = Given(
        system.replace(
            initial_mean=last.mean,
            initial_covariance=last.covariance,
            diffuse=last.diffuse,
            starts_before=True,
            **{name: rows[len(y) :] for name, rows in system.per_row().items()},
        )
    )
    return Origin(onward, None, predict_rows(onward, blank, None))


def _is_none(leaf: Any) -> bool:
    return leaf is None


def _is_linear_gaussian(model: ScoreFilter) -> bool:
    density, rate = model.density, model.learning_rate
    return (
        type(density) in (Normal, MultivariateNormal)
        and density.varying == ("mean",)
        and density.has_default_links
        and (type(rate) is KalmanRate or not isinstance(rate, RateRule))
    )


def _score_origin(model: ScoreFilter, state: score.State, blank: Array, x: Any) -> Origin:
    first = jax.tree.map(lambda rows: rows[0], x)
    signal = score.predict(model, state, first)[2][None]
    rows = Rows(signal, None, static_rows(model.density, x, len(blank)), None)
    gaussian = _gaussian_rows(model, state, x, len(blank)) if _is_linear_gaussian(model) else None
    return Origin(model, state, rows, gaussian)


def _gaussian_rows(model: ScoreFilter, state: score.State, x: Any, horizon: int) -> Rows:
    """The state is linear in the surprises, so its mean and covariance follow recursions."""
    start, unravel = ravel_pytree(state)

    def step(moments: tuple[Array, Array], x: Any) -> tuple[Any, tuple[Array, Array]]:
        def signal(vector: Array) -> Array:
            return jnp.ravel(score.predict(model, unravel(vector), x)[2])

        def advance(vector: Array, surprise: Array) -> Array:
            y = (signal(vector) + surprise).reshape(density.row_shape)
            return ravel_pytree(model.step(unravel(vector), y, x)[0])[0]

        (vector, spread), density = moments, score.density_of(model, x)
        noise = jnp.atleast_2d(density.covariance if density.row_shape else density.variance)
        zero = jnp.zeros(len(noise), vector.dtype)
        loading = jax.jacrev(signal)(vector)
        transition, gain = jax.jacfwd(advance, (0, 1))(vector, zero)
        following = transition @ spread @ transition.T + gain @ noise @ gain.T
        variances = jnp.diagonal(loading @ spread @ loading.T + noise)
        return (advance(vector, zero), following), (signal(vector), variances)

    moments = (start, jnp.zeros((len(start), len(start)), start.dtype))
    means, variances = jax.lax.scan(step, moments, x, length=horizon)[1]
    return Rows(means, variances, {}, None)


@Program
def draw(model: Any, state: Any, x: Any, key: Array, count: int, horizon: int) -> tuple[Array, Any]:
    """Paths of ``y`` and of the density's signal, each with the axes (count, horizon) first."""

    def signals(states: Array) -> Array:
        linked = jnp.sum(design_rows(model, x, horizon) * states.reshape(horizon, 1, -1), axis=-1)
        return linked.reshape(horizon, *model.density.state_shape)

    def path(key: Array) -> tuple[Array, Any]:
        if isinstance(model, kalman.StateSpaceModel):
            return model.simulate(horizon, key).y, None
        if isinstance(model, ScoreFilter):
            drawn = score.simulate(model, horizon, key, x, state)
            return drawn.y, signals(drawn.states)
        state_key, y_key = jax.random.split(key)
        signal = signals(bellman.simulate(model, horizon, state_key, x).states - model.mean + state)
        rows = jax.random.split(y_key, horizon), signal, x
        return jax.vmap(lambda k, s, x: score.density_of(model, x).sample(k, s))(*rows), signal

    return jax.vmap(path)(jax.random.split(key, count))
