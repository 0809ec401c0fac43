"""The implicit update: find a fixed point by any means, then differentiate its equation."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend.derivative import call_with_derivative
from scorefilt_jax._backend.jaxprs import Closure
from scorefilt_jax._core import linalg
from scorefilt_jax._core.trees import without_gradient
from scorefilt_jax.solvers.newton import bracketed_root, damped_maximum

# A function of the point and of a pytree that holds every traced value it needs.
Function = Callable[[Array, Any], Array]


def fixed_point(mapping: Function, arguments: Any, solution: Array) -> Array:
    """Give a solution of ``x = mapping(x, arguments)`` its exact derivatives.

    They come from the implicit function theorem, dx = (I − ∂mapping/∂x)⁻¹ ∂mapping/∂arguments,
    and hold at every order, also inside ``lax.scan``. How ``solution`` was found plays no part.
    """
    solution = jax.lax.stop_gradient(solution)
    closed = Closure(lambda point: mapping(point, arguments), solution)
    return call_with_derivative(lambda given: given[1], _move_of_fixed_point, (closed, solution))


def _move_of_fixed_point(given: tuple[Closure, Array], point: Array, tangents: Any) -> Array:
    push = eqx.filter_jvp(lambda mapping: mapping(point), given[:1], tangents[:1])[1]
    if push is None:
        return jnp.zeros_like(point)
    slope = jax.jacfwd(lambda point: given[0](point))(point)
    if point.ndim == 0:
        return push / (1 - slope)
    return linalg.solve(jnp.eye(len(point), dtype=point.dtype) - slope, push)


def maximiser(
    log_density: Callable[[Array], Array],
    prediction: Array,
    rate: Array,
    other: Array | None = None,
) -> Array:
    """The x that maximises log_density(x) − (x − prediction)ᵀ rate⁻¹ (x − prediction) / 2.

    The search climbs from ``prediction``, which finds the only maximum if the log density is
    concave. Otherwise pass an ``other`` start, and the higher of the two peaks is returned.
    The result is NaN if the search fails, and is not differentiable: see ``proximal``.
    """
    factor = linalg.cholesky(rate) if rate.ndim == 2 else jnp.sqrt(rate)

    def whiten(point: Array) -> Array:
        if rate.ndim == 2:
            return linalg.solve_lower(factor, point - prediction)
        return jnp.where(factor > 0, (point - prediction) / factor, 0.0)

    def objective(move: Array) -> Array:
        return log_density(prediction + linalg.times(factor, move)) - jnp.sum(move**2) / 2

    def climb(start: Array) -> Array:
        if prediction.ndim == 0:
            return bracketed_root(lambda x: prediction - x + rate * jax.grad(log_density)(x), start)
        return prediction + linalg.times(factor, damped_maximum(objective, whiten(start)))

    if other is None:
        return climb(prediction)
    peaks = jax.vmap(climb)(jnp.stack([prediction, other]))
    heights = jax.vmap(lambda peak: objective(whiten(peak)))(peaks)
    return jnp.where((heights[1] > heights[0]) | jnp.isnan(heights[0]), peaks[1], peaks[0])


def proximal(
    log_density: Function,
    arguments: Any,
    prediction: Array,
    rate: Array,
    solution: Array | None = None,
) -> Array:
    """The implicit update x = prediction + rate · ∇log_density(x, arguments), differentiable.

    Args:
        log_density: A function of the state and of ``arguments``.
        arguments: A pytree with every traced value that ``log_density`` needs.
        prediction: A number or a vector.
        rate: A number, a diagonal or a positive definite matrix.
        solution: The answer, if a closed form gave it; otherwise Newton's method finds it.
    """
    prediction, rate = jnp.asarray(prediction), jnp.asarray(rate)
    if solution is None:
        held, *start = without_gradient((arguments, prediction, rate))
        solution = maximiser(lambda x: log_density(x, held), *start)

    def mapping(point: Array, given: Any) -> Array:
        arguments, prediction, rate = given
        return prediction + linalg.times(rate, jax.grad(log_density)(point, arguments))

    return fixed_point(mapping, (arguments, prediction, rate), solution)
