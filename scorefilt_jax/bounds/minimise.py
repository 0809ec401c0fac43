"""Choosing a filter's parameters by minimising the bound on its error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core import linalg
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.constraints import Positive, PositiveDefinite
from scorefilt_jax._core.trees import select
from scorefilt_jax.bounds import assumptions, contraction, errors
from scorefilt_jax.bounds.assumptions import Correct, Known
from scorefilt_jax.score import ScoreFilter
from scorefilt_jax.score.rates import shaped_like

_STEPS_PER_UNKNOWN = 300
_GAINS = np.geomspace(1e-8, 1e8, 65)


def tune(model: ScoreFilter, known: Known) -> ScoreFilter:
    """The filter with the least long-run bound on its filtered error. No data are needed.

    Under ``Correct`` the mean and persistence are the true ones, and the learning rate is chosen.
    Under ``Misspecified`` the mean becomes the state's, and the persistence 0 or 1: the worst
    case is always least at one of those. A scalar implicit filter has closed forms. Otherwise
    gradient descent starts from them, over a diagonal or a full matrix as the model holds one.

    Raises:
        ValueError: If no filter has a finite bound, or the best one would ignore the data. With
            traced numbers nothing can be raised, and the learning rate is NaN.
    """
    errors.check(model, known)
    if words := errors.obstacle(model, known):
        raise ValueError(f"cannot tune by the bound, since there is none: {words}")
    lowest = model.density.curvature()[0]  # type: ignore[index]
    if not is_traced(lowest) and lowest <= 0:
        raise ValueError(
            f"cannot tune by the bound: the curvature of {model.density.name} has no "
            "positive lower limit, so an update is not sure to reduce the error, and the bound is "
            "least at a learning rate of 0; use fit or tune, which learn from data"
        )
    tuned = _minimise(model, known)
    bound = errors.compute(tuned, known)
    if is_traced(bound):
        useful = jnp.isfinite(bound.asymptotic) & (lowest > 0)
        rate = jnp.where(useful, tuned.learning_rate, jnp.nan)
        return tuned.with_parameters({"learning_rate": rate})
    if not np.isfinite(bound.asymptotic):
        raise ValueError(f"cannot tune by the bound: the best filter found has {bound.reason}")
    return tuned


@Program
def _minimise(model: ScoreFilter, known: Known) -> Any:
    if isinstance(known, Correct):
        return _best_rate(model, known)
    if known.state_mean is not None:
        model = model.with_parameters(
            {"mean": jnp.broadcast_to(known.state_mean, model.mean.shape)}
        )

    def corner(persistence: Array) -> tuple[ScoreFilter, Array]:
        values = {"persistence": shaped_like(persistence, model.persistence)}
        best = _best_rate(model.with_parameters(values), known)
        return best, errors.compute(best, known).asymptotic

    both, bounds = eqx.filter_vmap(corner)(jnp.array([1, 0], model.mean.dtype))
    return jax.tree.map(lambda leaf: leaf[jnp.argmin(bounds)], both)


def _best_rate(model: Any, known: Known) -> ScoreFilter:
    def with_rate(rate: Array) -> ScoreFilter:
        return model.with_parameters({"learning_rate": rate})

    def bound(trial: Array) -> Array:
        value = errors.compute(with_rate(trial), known).asymptotic
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    like, alpha = model.learning_rate, model.density.curvature()[0]
    per_rate = contraction.spectrum(with_rate(shaped_like(jnp.ones_like(model.mean), like))).largest
    closed = _implicit_rate(model, known, alpha)
    if contraction.is_implicit(model) and like.ndim == 0:
        return with_rate(closed / per_rate)

    # With constant curvature, this explicit rate gives the same filter as the implicit one.
    closed = closed if contraction.is_implicit(model) else closed / (1 + alpha * closed)
    sizes = jnp.append(closed, _GAINS.astype(like.dtype) / alpha) / per_rate
    shapes = [shaped_like(jnp.ones_like(model.mean), like)]
    if like.ndim == 2:
        # In the norm of this shape a stable persistence contracts, as it need not in others.
        transition = linalg.as_matrix(model.persistence, len(like))
        weight = linalg.stationary_covariance(transition.T, shapes[0])
        shapes.append(linalg.inverse_definite(weight))
    starts = jnp.concatenate([jax.vmap(jnp.multiply, (0, None))(sizes, s) for s in shapes])
    domain = PositiveDefinite() if like.ndim == 2 else Positive()

    def rate(free: Array) -> Array:
        return domain.constrain(free).reshape(like.shape)

    free = jax.vmap(domain.unconstrain)(starts).reshape(len(starts), -1)
    return with_rate(rate(_descend(lambda free: jnp.log(bound(rate(free))), free)))


def _implicit_rate(model: ScoreFilter, known: Any, alpha: Array) -> Array:
    """The best implicit rate if it and the persistence are multiples of the identity."""
    size = model.mean.size
    score = jnp.trace(assumptions.score_covariance(model, known))
    persistence = jnp.max(jnp.abs(model.persistence))
    if isinstance(known, Correct):
        noise = jnp.trace(linalg.as_matrix(known.state_covariance, size))
        # The positive root of αS h² + (S (1 − φ²) − α² V) h − αV, without cancellation.
        slope = score * (1 - persistence**2) - alpha**2 * noise
        root = jnp.sqrt(slope**2 + 4 * alpha**2 * score * noise)
        rate = jnp.where(
            slope > 0, 2 * alpha * noise / (root + slope), (root - slope) / (2 * alpha * score)
        )
    else:
        # At persistence 1 the root error e solves e / (e + q) = √(1 − α² e² / S).
        step, limit = jnp.sqrt(known.step_variance), jnp.sqrt(score) / alpha

        def halve(_: int, ends: Array) -> Array:
            error = ends.mean()
            beyond = error / (error + step) > jnp.sqrt(1 - (error / limit) ** 2)
            return jnp.where(beyond, ends.at[1].set(error), ends.at[0].set(error))

        error = jax.lax.fori_loop(0, 100, halve, jnp.stack([0 * limit, limit])).mean()
        predicted = jnp.where(persistence == 1, (error + step) ** 2, known.state_variance)
        rate = alpha * predicted / score
    # Without noise in the score, or in a state that must still be pulled in, the best rate is
    # infinite or zero: a limit that no certified filter reaches.
    return jnp.clip(jnp.nan_to_num(rate, nan=1 / alpha), _GAINS[0] / alpha, _GAINS[-1] / alpha)


class _Descent(NamedTuple):
    point: Array
    metric: Array  # maps the dilated space back to the original one
    slope: Array  # where the current line began
    direction: Array
    length: Array


def _unit(vector: Array) -> Array:
    size = jnp.linalg.norm(vector)
    return vector / jnp.where(size > 0, size, 1.0)


def _follow(state: _Descent, slope: Array) -> _Descent:
    """Go on along the line while it falls; then shrink the space across the turn, and turn."""
    across = _unit((slope - state.slope) @ state.metric)
    metric = state.metric - 0.6 * jnp.outer(state.metric @ across, across)
    turned = _Descent(
        state.point, metric, slope, metric @ _unit(slope @ metric), 0.95 * state.length
    )
    state = select(state.direction @ slope > 0, state._replace(length=1.1 * state.length), turned)
    return state._replace(point=state.point - state.length * state.direction)


def _descend(cost: Callable[[Array], Array], starts: Array) -> Array:
    """The best point of gradient descent with Shor's space dilation, from the best start.

    The bound has corners wherever two eigenvalues meet, and its minimum tends to lie on one, so
    methods that need a smooth function stall. The same loop visits the starts, so that the cost
    is compiled once.
    """
    count, zero = len(starts), jnp.zeros_like(starts[0])
    rounding = 100 * jnp.finfo(zero.dtype).eps

    def step(carry: Any, index: Any) -> tuple[Any, None]:
        state, best, lowest = carry
        point = jnp.where(index == count, best, state.point)
        point = jnp.where(index < count, starts[jnp.minimum(index, count - 1)], point)
        value, slope = jax.value_and_grad(cost)(point)
        best, lowest = select(value < lowest - rounding, (point, value), (best, lowest))
        usable = jnp.isfinite(value) & jnp.all(jnp.isfinite(slope))
        retreat = state._replace(point=(point + best) / 2, direction=zero, length=state.length / 2)
        moved = select(usable, _follow(state._replace(point=point), slope), retreat)
        return (select(index < count, state, moved), best, lowest), None

    state = _Descent(zero, jnp.eye(len(zero), dtype=zero.dtype), zero, zero, zero.sum() + 0.5)
    steps = np.arange(count + _STEPS_PER_UNKNOWN * len(zero))
    return jax.lax.scan(step, (state, starts[0], zero.sum() + jnp.inf), steps)[0][1]
