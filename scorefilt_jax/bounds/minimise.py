"""Choosing a filter's parameters by minimising the bound on its error."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core import linalg, loop
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.constraints import Positive, PositiveDefinite
from scorefilt_jax.bounds import assumptions, contraction, errors
from scorefilt_jax.bounds.assumptions import Correct, Known
from scorefilt_jax.score import ScoreFilter
from scorefilt_jax.score.rates import shaped_like

_DESCENT_STEPS = 3000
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


@eqx.filter_jit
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

    def bound(rate: Array) -> Array:
        value = errors.compute(with_rate(rate), known).asymptotic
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
    free = jax.vmap(domain.unconstrain)(starts)
    best = _descend(lambda free: jnp.log(bound(domain.constrain(free))), free)
    return with_rate(domain.constrain(best))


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


def _descend(cost: Callable[[Array], Array], starts: Array) -> Array:
    """The best point of a normalised gradient descent with momentum, from the best start.

    The bound has corners wherever two eigenvalues meet, and its minimum tends to lie on one, so
    methods that need a smooth function stall. Here the steps shrink on a schedule. The starts
    are visited by the same loop, so that the cost is compiled once.
    """
    rounding = 100 * jnp.finfo(starts.dtype).eps

    def step(state: Any, row: Any) -> tuple[Any, None]:
        (point, momentum, best, lowest), (index, length) = state, row
        point = jnp.where(index == len(starts), best, point)
        point = jnp.where(index < len(starts), starts[jnp.minimum(index, len(starts) - 1)], point)
        value, slope = jax.value_and_grad(cost)(point)
        best, lowest = loop.select(value < lowest - rounding, (point, value), (best, lowest))
        usable = (index >= len(starts)) & jnp.isfinite(value) & jnp.all(jnp.isfinite(slope))
        direction = slope / jnp.maximum(jnp.linalg.norm(jnp.ravel(slope)), 1e-30)
        momentum = jnp.where(usable, 0.9 * momentum + 0.1 * direction, 0.0)
        point = jnp.where(usable, point - length * momentum, (point + best) / 2)
        return (point, momentum, best, lowest), None

    lengths = np.geomspace(0.5, 1e-7, len(starts) + _DESCENT_STEPS, dtype=starts.dtype)
    first = (starts[0], jnp.zeros_like(starts[0]), starts[0], jnp.asarray(jnp.inf, starts.dtype))
    return jax.lax.scan(step, first, (np.arange(len(lengths)), lengths))[0][2]
