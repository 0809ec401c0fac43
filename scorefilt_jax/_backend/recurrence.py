"""A nonlinear recurrence whose derivatives cost little more than its value.

Only the values need the time loop. Once they are known, every step can be linearised at once
on the vector units, which leaves a linear recurrence of a few multiplications a step.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax._backend import devices, loop
from scorefilt_jax._backend.derivative import call_with_derivative
from scorefilt_jax._backend.jaxprs import Closure
from scorefilt_jax._core import linalg

# step(constants, state, row, solution) -> (next state, solution). A step that solves an
# equation returns the solution, and is spared the search when it gets that back.
Step = Callable[[Any, Any, Any, Any], tuple[Any, Any]]
Advance = Callable[[Any, Any], tuple[Any, Any]]

# On an accelerator, a series of this many segments or more runs them in parallel.
SEGMENT_ROWS, FEWEST_SEGMENTS = 1024, 16


def recur(
    step: Step, constants: Any, first: Any, rows: Any, count: Array | None = None
) -> tuple[Any, Any]:
    """The state before each row, and each row's solution, which carries no derivative.

    The rows from ``count`` on are padding, and get any finite state.
    """
    start, unravel = ravel_pytree(first)
    if len(start) > linalg.SMALL:
        # A Jacobian for every row would cost more than differentiating the loop itself.
        states, solutions = _run(lambda s, row: step(constants, s, row, None), first, rows, count)
        return states, jax.lax.stop_gradient(solutions)

    def flat_step(state: Array, row: Any, solution: Any = None) -> tuple[Array, Any]:
        following, solution = step(constants, unravel(state), row, solution)
        return ravel_pytree(following)[0], solution

    row = jax.tree.map(lambda column: jnp.zeros(column.shape[1:], column.dtype), rows)
    advance = Closure(flat_step, start, row)
    solution = jax.tree.map(jnp.zeros_like, advance.shapes()[1])
    repeat = Closure(lambda *given: flat_step(*given)[0], start, row, solution)
    states, solutions = call_with_derivative(
        lambda arguments: devices.suited(_run, _run_in_segments)(*arguments[1:]),
        _derivative,
        (repeat, advance, start, rows, count),
    )
    return jax.vmap(unravel)(states), jax.lax.stop_gradient(solutions)


def is_long(length: int) -> bool:
    return length >= SEGMENT_ROWS * FEWEST_SEGMENTS


def _run(advance: Advance, first: Any, rows: Any, count: Array | None) -> tuple[Any, Any]:
    results = states_along(advance, first, rows, count)[1]
    if count is None:
        return results
    # Zeros may lie outside a density's domain, and a NaN would reach the derivatives.
    return jax.tree.map(lambda a: jnp.where(jnp.arange(len(a)) < count, a.T, a[:1].T).T, results)


def states_along(
    advance: Advance, first: Any, rows: Any, count: Array | None = None
) -> tuple[Any, Any]:
    def record(state: Any, row: Any) -> tuple[Any, Any]:
        following, solution = advance(state, row)
        return following, (state, solution)

    return loop.scan(record, first, rows, count=count)


def _run_in_segments(advance: Advance, first: Array, rows: Any, live: Array | None) -> Any:
    """``_run`` for a long series, with its segments side by side.

    Each sweep starts every segment where the one before it last ended, until the seams agree. A
    stable filter forgets its start, so two sweeps are usual; any filter is exact after one
    sweep per segment.
    """
    length = len(jax.tree.leaves(rows)[0])
    if not is_long(length):
        return _run(advance, first, rows, live)
    count = -(-length // SEGMENT_ROWS)
    places = jnp.minimum(jnp.arange(count * SEGMENT_ROWS), length - 1).reshape(count, -1)
    segments = jax.tree.map(lambda column: column[places], rows)

    def sweep(starts: Array) -> tuple[Array, Any, Array]:
        ends, results = jax.vmap(lambda *given: states_along(advance, *given))(starts, segments)
        following = jnp.concatenate([first[None], ends[:-1]])
        slack = 1000 * jnp.finfo(first.dtype).eps * jnp.mean(jnp.abs(results[0][0]), axis=0)
        agree = (jnp.abs(following - starts) <= slack) | (following == starts)
        agree |= jnp.isnan(following) & jnp.isnan(starts)
        return following, results, jnp.all(agree)

    starts = jnp.broadcast_to(first, (count, len(first)))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(sweep, starts)[1])
    results = jax.lax.while_loop(
        lambda turn: ~turn[2], lambda turn: sweep(turn[0]), (starts, blank, jnp.asarray(False))
    )[1]
    return jax.tree.map(lambda column: column.reshape(-1, *column.shape[2:])[:length], results)


def _derivative(arguments: Any, result: Any, tangents: Any) -> tuple[Array, Any]:
    (repeat, _, start, rows, count), (states, solutions) = arguments, result
    step_tangents, _, start_tangent, row_tangents, _ = tangents
    fixed = jax.lax.stop_gradient(solutions)

    def over_rows(function: Any, rows: Any) -> Array:
        return jax.vmap(function)(states, rows, fixed)

    slopes = over_rows(jax.jacfwd(lambda *given: repeat(*given)), rows)
    pushes = None
    if jax.tree.leaves((step_tangents, row_tangents)):
        pushes = eqx.filter_jvp(over_rows, (repeat, rows), (step_tangents, row_tangents))[1]
    pushes = jnp.zeros_like(states) if pushes is None else pushes
    if count is not None:
        slopes = jnp.where((jnp.arange(len(states)) < count)[:, None, None], slopes, 0.0)
    first = jnp.zeros_like(start) if start_tangent is None else start_tangent
    return _linear_recurrence(slopes, pushes, first), jax.tree.map(jnp.zeros_like, solutions)


def _linear_recurrence(slopes: Array, pushes: Array, first: Array) -> Array:
    """The value before each row of ``value ← slope @ value + push``."""
    if devices.on_cpu():
        return _accumulate(slopes, pushes, first)
    earlier = jnp.concatenate([first[None], pushes[:-1]])
    if is_long(len(slopes)):

        def compose(early: tuple[Array, Array], late: tuple[Array, Array]) -> tuple[Array, Array]:
            return _each_times(late[0], early[0]), _each_times(late[0], early[1]) + late[1]

        return jax.lax.associative_scan(compose, (jnp.roll(slopes, 1, axis=0), earlier))[1]

    # Posed as a banded system, the recurrence and its transpose each stay one kernel.
    def apply(values: Array) -> Array:
        return values - jnp.pad(_each_times(slopes, values)[:-1], [(1, 0), (0, 0)])

    def solve(_: Any, right: Array) -> Array:
        def advance(carried: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            return linalg.matmul(row[0], carried + row[1]), carried + row[1]

        return loop.scan(advance, jnp.zeros_like(right[0]), (slopes, right))[1]

    def solve_transposed(_: Any, right: Array) -> Array:
        def retreat(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            return (linalg.matmul(row[0].T, later) + row[1],) * 2

        return loop.scan(retreat, jnp.zeros_like(right[0]), (slopes, right), reverse=True)[1]

    return jax.lax.custom_linear_solve(apply, earlier, solve, solve_transposed)


def _accumulate(slopes: Array, pushes: Array, first: Array) -> Array:
    def advance(value: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        return linalg.matmul(row[0], value) + row[1], value

    return jax.lax.scan(advance, first, (slopes, pushes))[1]


_each_times = jax.vmap(linalg.matmul)
