"""The derivative of a minimum, by the implicit function theorem.

A minimum is a fixed point of Newton's step. With the Hessian that the search measured, that step
contracts strongly, so a few of its derivatives solve the theorem's linear system to rounding error.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax._backend.derivative import call_with_derivative
from scorefilt_jax._backend.jaxprs import Closure
from scorefilt_jax._core.trees import Tree
from scorefilt_jax.solvers.minimiser import FLAT, Hessian

MOST_TERMS = 300


def newton_step(vector: Array, gradient: Array, hessian: Hessian, anchor: Array) -> Array:
    """Along a flat axis, as at a bound, the step goes back to ``anchor``."""
    flat = hessian.axes * (hessian.curvatures <= FLAT) @ hessian.axes.T
    return vector - hessian.inverse() @ gradient - flat @ (vector - anchor)


def minimum(cost: Callable[[Array], Array], vector: Array, hessian: Hessian) -> Array:
    """``vector``, a minimum of ``cost``, with derivatives in whatever ``cost`` closes over."""

    def mapping(point: Array, given: tuple[Closure, Hessian, Array]) -> Array:
        return newton_step(point, jax.grad(given[0].__call__)(point), *given[1:])

    return attractor(mapping, (Closure(cost, vector), hessian, vector), vector)


def attractor(mapping: Callable[[Tree, Any], Tree], arguments: Any, point: Tree) -> Tree:
    """``point``, to which ``mapping(point, arguments)`` contracts, with its exact derivatives.

    The mapping is traced only if a derivative is taken. That is NaN if it does not contract.
    """

    def derivative(given: Any, point: Tree, tangents: Any) -> Tree:
        vector, unravel = ravel_pytree(point)

        def flat(vector: Array, arguments: Any) -> Array:
            return ravel_pytree(mapping(unravel(vector), arguments))[0]

        push = eqx.filter_jvp(lambda arguments: flat(vector, arguments), given[:1], tangents[:1])[1]
        if push is None:
            return jax.tree.map(jnp.zeros_like, point)
        slope = jax.linearize(lambda vector: flat(vector, given[0]), vector)[1]
        return unravel(jax.lax.custom_linear_solve(lambda v: v - slope(v), push, _series, _series))

    return call_with_derivative(lambda given: given[1], derivative, (arguments, point))


def _series(apply: Callable[[Array], Array], right: Array) -> Array:
    """Solve ``apply(x) = right`` by Neumann's series, as ``apply`` is near the identity."""
    tolerance = jnp.finfo(right.dtype).eps ** 0.6

    def is_large(total: Array, term: Array) -> Array:
        return jnp.sum(jnp.abs(term)) > tolerance * jnp.sum(jnp.abs(total))

    def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        term = state[1] - apply(state[1])
        return state[0] + term, term, state[2] + 1

    total, term, _ = jax.lax.while_loop(
        lambda state: is_large(*state[:2]) & (state[2] < MOST_TERMS),
        add,
        (right, right, jnp.int32(0)),
    )
    return jnp.where(is_large(total, term), jnp.nan, total)
