"""A scan that XLA:CPU compiles as one piece of machine code.

Left alone, XLA may dispatch a loop's body operation by operation, about ten times slower.
"""

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Primitive, jaxprs_in_params

from scorefilt_jax._backend.cpu_step import Step
from scorefilt_jax._backend.scanning import Loop, by_xla

# What XLA hands to a library or to its runtime, which one function cannot reach.
_RUNTIME_NAMES = {value.name for value in vars(lax.linalg).values() if isinstance(value, Primitive)}
_RUNTIME_PATTERN = re.compile(
    "^(dot_general|sort|fft|ffi_call|time_loop|psum|pmax|pmin|ppermute)$|^(all_|conv_|debug|rng_)"
    "|scatter|top_k|_solve$|callback"
)
# It may do the same with sums of 4096 entries.
_LARGE_SUM = 2048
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
    large_sum = _LARGE_SUM // math.prod(loop.batch)
    calls_out = _needs_runtime([operation.equation for operation in step.operations], large_sum)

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
        state, stacks = _as_one_call(sweep, step.constants, carried[0], part, stacks, *span)
        pairs = zip(carried[1], stacks, strict=True)
        return state, [lax.dynamic_update_slice_in_dim(*pair, edge, 0) for pair in pairs]

    state, blocks = step.packed(first), -(-limit // max(block, 1))
    stacks = [jnp.zeros((loop.length, *output.shape), output.dtype) for output in outputs]
    if calls_out or block < min(_SHORTEST_BLOCK, loop.length):
        state, stacks = sweep(step.constants, state, rows, stacks, limit, 0)
    elif block == loop.length:
        from_first = functools.partial(sweep, start=0)
        state, stacks = _as_one_call(from_first, step.constants, state, rows, stacks, limit)
    else:
        state, stacks = _count_to(blocks, next_block, (state, stacks))
    return [*step.unpacked(state), *(jnp.moveaxis(stack, 0, len(loop.batch)) for stack in stacks)]


def differentiable(*operands: Array, loop: Loop) -> list[Array]:
    """XLA's loop, with a request to compile it whole that lasts through forward derivatives."""
    plain = functools.partial(by_xla, loop=loop)
    # A ``vmap`` yet to come could make any sum a large one, or spread the batch over devices.
    if _needs_runtime(loop.step.eqns, large_sum=0) or jax.device_count("cpu") > 1:
        return plain(*operands)
    return _as_one_call(plain, *operands)


def _count_to(count: Any, turn: Callable[[Array, Any], Any], first: Any) -> Any:
    """``lax.fori_loop``, without the scan that it would trace for a known count."""
    start: tuple[Any, Any] = jnp.int32(0), first
    return lax.while_loop(lambda at: at[0] < count, lambda at: (at[0] + 1, turn(*at)), start)[1]


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _as_one_call(function: Callable[..., Any], *arguments: Any) -> Any:
    # XLA aborts the process if it optimises away every use of one of the call's arguments. The
    # first barrier stops it from folding constants in, and the witness reads each argument.
    @jax.jit
    def inner(*arguments: Any) -> Any:
        leaves = [_numbers(leaf) for leaf in jax.tree.leaves(arguments) if leaf.size]
        witness = sum(jnp.ravel(leaf)[0].astype(jnp.float32) for leaf in leaves)
        return function(*arguments), witness

    result, witness = inner(*lax.optimization_barrier(arguments))
    witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
    return jax.tree.map(lambda leaf: lax.optimization_barrier((leaf, witness))[0], result)


def _numbers(array: Array) -> Array:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _needs_runtime(equations: Sequence[Any], large_sum: int) -> bool:
    return any(
        _calls_out(equation, large_sum)
        or any(_needs_runtime(inner.eqns, large_sum) for inner in jaxprs_in_params(equation.params))
        for equation in equations
    )


def _calls_out(equation: Any, large_sum: int) -> bool:
    name = equation.primitive.name
    if name.startswith(("reduce", "cum")):
        return max(operand.aval.size for operand in equation.invars) >= large_sum
    return name in _RUNTIME_NAMES or bool(_RUNTIME_PATTERN.search(name))
