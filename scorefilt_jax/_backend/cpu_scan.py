"""A scan that XLA:CPU compiles as one piece of machine code.

Left alone, XLA may dispatch a loop's body operation by operation, about ten times slower.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from scorefilt_jax._backend.cpu_step import Step
from scorefilt_jax._backend.one_call import as_one_call, needs_runtime
from scorefilt_jax._backend.scanning import Loop, by_xla
from scorefilt_jax._core.linalg import LARGE_SUM

# From this version on, XLA declines if operations of a step touch arrays of this size, in the hope
# of sharing them among threads. Longer loops therefore run in blocks.
_MOST_BYTES = 2**18 if jax.__version_info__ >= (0, 12, 2) else math.inf
_SHORTEST_BLOCK = 4

_row_at = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_written = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def run(*operands: Array, loop: Loop) -> list[Array]:
    """The loop, with a whole batch in each step."""
    if 0 in loop.batch:
        return by_xla(*operands, loop=loop)
    limit, plain = loop.limit(operands), loop.uncounted()
    constants, first, rows = plain.split(operands[loop.counted :])
    step = Step(plain, constants)
    rows = [
        jnp.moveaxis(column, sum(mapped), 0)
        for column, mapped in zip(rows, plain.split(plain.mapped)[2], strict=True)
    ]
    outputs = [
        jax.ShapeDtypeStruct(loop.batch + result.aval.shape, result.aval.dtype)
        for result in loop.step.outvars[loop.n_states :]
    ]
    # An array that is written in place counts twice.
    touched = sum(map(_bytes, rows)) / loop.length + 2 * max(map(_bytes, outputs), default=0)
    block = int(min(loop.length, _MOST_BYTES / (1.1 * touched + 1)))
    large_sum = LARGE_SUM // math.prod(loop.batch)
    calls_out = needs_runtime([operation.equation for operation in step.operations], large_sum)

    def sweep(constants: Any, state: Any, rows: Any, stacks: Any, stop: Any, start: Any) -> Any:
        """The turns on the rows from ``start`` to ``stop``."""

        def turn(done: Array, carried: Any) -> Any:
            at = stop - 1 - done if loop.reverse else start + done
            state, results = step(constants, carried[0], [_row_at(column, at) for column in rows])
            return state, [_written(*pair, at) for pair in zip(carried[1], results, strict=True)]

        return _count_to(stop - start, turn, (state, stacks))

    def next_block(number: Array, carried: Any) -> Any:
        start = block * (blocks - 1 - number if loop.reverse else number)
        # The last block reaches back into the one before, whose rows it leaves as they are.
        edge = jnp.minimum(start, loop.length - block)
        part, stacks = jax.tree.map(
            lambda column: lax.dynamic_slice_in_dim(column, edge, block), (rows, carried[1])
        )
        span = jnp.minimum(start + block, limit) - edge, start - edge
        state, stacks = as_one_call(sweep, step.constants, carried[0], part, stacks, *span)
        pairs = zip(carried[1], stacks, strict=True)
        return state, [lax.dynamic_update_slice_in_dim(*pair, edge, 0) for pair in pairs]

    state, blocks = step.packed(first), -(-limit // max(block, 1))
    stacks = [jnp.zeros((loop.length, *output.shape), output.dtype) for output in outputs]
    if calls_out or block < min(_SHORTEST_BLOCK, loop.length):
        state, stacks = sweep(step.constants, state, rows, stacks, limit, 0)
    elif block == loop.length:
        from_first = functools.partial(sweep, start=0)
        state, stacks = as_one_call(from_first, step.constants, state, rows, stacks, limit)
    else:
        state, stacks = _count_to(blocks, next_block, (state, stacks))
    return [*step.unpacked(state), *(jnp.moveaxis(stack, 0, len(loop.batch)) for stack in stacks)]


def differentiable(*operands: Array, loop: Loop) -> list[Array]:
    """XLA's loop, with a request to compile it whole that lasts through forward derivatives."""
    plain = functools.partial(by_xla, loop=loop)
    # A ``vmap`` yet to come could make any sum a large one, or spread the batch over devices.
    if needs_runtime(loop.step.eqns, large_sum=0) or jax.device_count("cpu") > 1:
        return plain(*operands)
    return as_one_call(plain, *operands)


def _count_to(count: Any, turn: Callable[[Array, Any], Any], first: Any) -> Any:
    """``lax.fori_loop``, without the scan that it would trace for a known count."""
    start: tuple[Any, Any] = jnp.int32(0), first
    return lax.while_loop(lambda at: at[0] < count, lambda at: (at[0] + 1, turn(*at)), start)[1]


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
