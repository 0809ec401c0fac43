"""The gradient of a sum along a recurrence, carried through the time loop on a GPU.

There it costs less to carry a few derivatives in registers than to write a row of them to memory.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax._core import linalg, loop
from scorefilt_jax._core.derivative import call_with_derivative
from scorefilt_jax._core.recurrence import Step, is_long, recur

# term(constants, state, row) -> what the row adds to the sum.
Term = Callable[[Any, Any, Any], Array]

# The most derivatives to carry: the parameters times the size of the state and the sum.
MOST_CARRIED = 48


def summed(step: Step, term: Term, constants: Any, first: Any, rows: Any) -> Array:
    """The sum of ``term`` over the states of ``recur``."""
    states = recur(step, constants, first, rows)[0]
    return jnp.sum(jax.vmap(lambda *row: term(constants, *row))(states, rows))


def carried(total: Array, step: Step, term: Term, constants: Any, first: Any, rows: Any) -> Array:
    """``total``, the value of ``summed``, with a faster derivative."""
    if loop.on_cpu() or is_long(len(jax.tree.leaves(rows)[0])):
        return total
    return _total(total, (constants, first), rows, step=step, term=term)


@eqx.filter_custom_jvp
def _total(total: Array, given: Any, rows: Any, *, step: Step, term: Term) -> Array:
    return total


@_total.def_jvp
def _total_jvp(primals: Any, tangents: Any, *, step: Step, term: Term) -> tuple[Array, Array]:
    (total, given, rows), (total_tangent, given_tangents, row_tangents) = primals, tangents
    moves = jax.tree.map(lambda _, tangent: tangent is not None, given, given_tangents)
    moving, held = eqx.partition(given, moves)
    count, size = (sum(map(jnp.size, jax.tree.leaves(tree))) for tree in (moving, given[1]))
    if jax.tree.leaves(row_tangents) or not 0 < count * (size + 1) <= MOST_CARRIED:
        return total, jnp.zeros_like(total) if total_tangent is None else total_tangent

    def by_recurrence(arguments: Any) -> tuple[Array, Array]:
        moving, held, rows = arguments

        def total(moving: Any) -> Array:
            constants, first = eqx.combine(moving, held)
            return summed(step, term, constants, first, rows)

        value, slopes = jax.value_and_grad(total)(moving)
        return value, ravel_pytree(slopes)[0]

    value, slopes = call_with_derivative(
        lambda arguments: _value_and_gradient(step, term, *arguments),
        lambda arguments, _, tangents: eqx.filter_jvp(by_recurrence, (arguments,), (tangents,))[1],
        (moving, held, rows),
    )
    return value, jnp.sum(slopes * ravel_pytree(given_tangents)[0])


def _value_and_gradient(
    step: Step, term: Term, moving: Any, held: Any, rows: Any
) -> tuple[Array, Array]:
    vector, unravel = ravel_pytree(moving)
    start, unravel_state = ravel_pytree(eqx.combine(moving, held)[1])

    def given(vector: Array) -> Any:
        return eqx.combine(unravel(vector), held)

    def advance(carry: Any, row: Any) -> tuple[Any, None]:
        """``slopes`` has a row for each entry of the vector."""
        state, slopes, total, gradient = carry

        def following(vector: Array, state: Array) -> Array:
            return ravel_pytree(step(given(vector)[0], unravel_state(state), row, None)[0])[0]

        # In reverse mode, as on a CPU, since a user's density may have a rule for no other.
        value, (direct, by_state) = jax.value_and_grad(
            lambda vector, state: term(given(vector)[0], unravel_state(state), row), (0, 1)
        )(vector, state)
        moved = jax.vmap(
            lambda *tangents: jax.jvp(following, (vector, state), tangents), out_axes=(None, 0)
        )(jnp.eye(len(vector), dtype=vector.dtype), slopes)
        return (*moved, total + value, gradient + direct + linalg.matmul(slopes, by_state)), None

    slopes = jax.jacfwd(lambda vector: ravel_pytree(given(vector)[1])[0])(vector).T
    first = start, slopes, jnp.zeros((), vector.dtype), jnp.zeros_like(vector)
    return loop.scan(advance, first, rows)[0][2:]
