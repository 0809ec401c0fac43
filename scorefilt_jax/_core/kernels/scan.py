"""A scan that runs as one kernel on an NVIDIA GPU, however many ``vmap`` calls surround it.

XLA launches several kernels for each turn of a loop, and waits for the host at each turn of a
solver inside it. Here a thread takes its series from the first row to the last.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from scorefilt_jax._core.kernels import launch, random, source
from scorefilt_jax._core.kernels.operations import UnsupportedError

# Where XLA runs the loop, short steps are unrolled so that several share a launch.
UNROLL, SHORT_STEP = 8, 40

_DEBUGGING = ("jax_disable_jit", "jax_debug_nans", "jax_debug_infs")
_log = logging.getLogger("scorefilt_jax")
_scan = Primitive("kernel_scan")
_scan.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Loop:
    """``step`` maps constants, states and rows to states and outputs, for one series.

    ``batch`` holds the sizes of the axes that ``vmap`` has added. Results have them all in front;
    ``mapped`` says which of them each operand has.
    """

    step: Any
    n_constants: int
    n_states: int
    length: int
    reverse: bool
    batch: tuple[int, ...]
    mapped: tuple[tuple[bool, ...], ...]

    def shapes(self) -> list[tuple[int, ...]]:
        """Those of the results for one series."""
        return [
            (self.length,) * (k >= self.n_states) + result.aval.shape
            for k, result in enumerate(self.step.outvars)
        ]


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], first: Any, rows: Any, reverse: bool
) -> tuple[Any, Any]:
    """``lax.scan``."""
    if any(map(jax.config.values.get, _DEBUGGING)):
        return jax.lax.scan(step, first, rows, reverse=reverse)
    first, rows = jax.tree.map(jnp.asarray, (first, rows))
    row = jax.tree.map(lambda column: jax.ShapeDtypeStruct(column.shape[1:], column.dtype), rows)
    traced, results = jax.make_jaxpr(step, return_shape=True)(first, row)
    states, length = jax.tree.leaves(first), len(jax.tree.leaves(rows)[0])
    settled = [(a.shape, a.dtype) for a in states] == [
        (a.shape, a.dtype) for a in jax.tree.leaves(results[0])
    ]
    if traced.effects or not length or not settled:
        return jax.lax.scan(step, first, rows, reverse=reverse)
    operands = [*traced.consts, *states, *jax.tree.leaves(rows)]
    counts = len(traced.consts), len(states)

    def flat_step(*values: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, values[: counts[0]], *values[counts[0] :])

    flat = jax.make_jaxpr(flat_step)(*traced.consts, *states, *jax.tree.leaves(row)).jaxpr
    loop = Loop(flat, *counts, length, reverse, (), ((),) * len(operands))
    return jax.tree.unflatten(jax.tree.structure(results), _scan.bind(*operands, loop=loop))


def _by_xla(*operands: Array, loop: Loop) -> list[Array]:
    end = loop.n_constants + loop.n_states

    def one(*operands: Array) -> list[Array]:
        def step(states: Any, row: Any) -> tuple[Any, Any]:
            constants = operands[: loop.n_constants]
            results = jax.core.eval_jaxpr(loop.step, (), *constants, *states, *row)
            return results[: loop.n_states], results[loop.n_states :]

        unroll = UNROLL if _count_operations(loop.step) <= SHORT_STEP else 1
        first = list(operands[loop.n_constants : end])
        return jax.tree.leaves(
            jax.lax.scan(step, first, operands[end:], loop.length, loop.reverse, unroll)
        )

    for level in reversed(range(len(loop.batch))):
        axes = tuple(0 if mapped[level] else None for mapped in loop.mapped)
        one = jax.vmap(one, axes, axis_size=loop.batch[level])
    return one(*operands)


def _count_operations(jaxpr: Any) -> int:
    inner = (j for e in jaxpr.eqns for j in jaxprs_in_params(e.params))
    return len(jaxpr.eqns) + sum(map(_count_operations, inner))


def _as_kernel(*operands: Array, loop: Loop) -> list[Array]:
    try:
        return _launch(operands, loop)
    except UnsupportedError as cause:
        _log.info("a time loop runs step by step, not as one kernel, because of %s", cause)
        return _by_xla(*operands, loop=loop)


def _launch(operands: Sequence[Array], loop: Loop) -> list[Array]:
    threads, levels = math.prod(loop.batch), len(loop.batch)
    if not launch.works():
        raise UnsupportedError("this installation")
    if not threads:
        raise UnsupportedError("an empty batch")
    if any(str(result.aval.dtype) == random.KEY for result in loop.step.outvars):
        raise UnsupportedError("a key among its results")
    text = source.kernel(loop.step, loop.n_constants, loop.n_states, loop.reverse, loop.mapped)
    inputs = [
        _raw(jnp.moveaxis(operand, range(sum(axes)), range(-sum(axes), 0))).ravel()
        for operand, axes in zip(operands, loop.mapped, strict=True)
        if operand.size
    ]
    outputs = [
        jax.ShapeDtypeStruct((math.prod(shape) * threads,), result.aval.dtype)
        for shape, result in zip(loop.shapes(), loop.step.outvars, strict=True)
    ]
    sizes = jnp.asarray(np.array([loop.length, *loop.batch], np.int32))
    filled = iter(launch.launch(text, threads, [sizes, *inputs], [o for o in outputs if o.size]))
    flat = (next(filled) if output.size else jnp.zeros_like(output) for output in outputs)
    return [
        jnp.moveaxis(result.reshape(shape + loop.batch), range(-levels, 0), range(levels))
        for result, shape in zip(flat, loop.shapes(), strict=True)
    ]


def _raw(array: Array) -> Array:
    return jax.random.key_data(array) if str(array.dtype) == random.KEY else array


def _abstract(*_: Any, loop: Loop) -> list[Any]:
    return [
        jax.core.ShapedArray(loop.batch + shape, result.aval.dtype)
        for shape, result in zip(loop.shapes(), loop.step.outvars, strict=True)
    ]


def _batch(operands: Sequence[Array], axes: Any, *, loop: Loop) -> Any:
    pairs = list(zip(operands, axes, strict=True))
    size = next(operand.shape[axis] for operand, axis in pairs if axis is not None)
    moved = [a if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in pairs]
    mapped = tuple((axis is not None, *m) for axis, m in zip(axes, loop.mapped, strict=True))
    wider = dataclasses.replace(loop, batch=(size, *loop.batch), mapped=mapped)
    results = _scan.bind(*moved, loop=wider)
    return results, [0] * len(results)


def _jvp(operands: Sequence[Array], tangents: Any, *, loop: Loop) -> Any:
    """Derivatives go through XLA's loop. The likelihoods have rules that avoid this."""
    moving = [k for k, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def run(moved: dict[int, Array]) -> list[Array]:
        return _by_xla(*(moved.get(k, operand) for k, operand in enumerate(operands)), loop=loop)

    at, along = ({k: values[k] for k in moving} for values in (operands, tangents))
    results, slopes = jax.jvp(run, (at,), (along,))
    return results, [
        ad.Zero(jax.typeof(slope)) if slope.dtype == jax.dtypes.float0 else slope
        for slope in slopes
    ]


@functools.partial(jax.jit, static_argnames="loop")
def _eagerly(*operands: Array, loop: Loop) -> list[Array]:
    return _scan.bind(*operands, loop=loop)


_scan.def_impl(_eagerly)
_scan.def_abstract_eval(_abstract)
ad.primitive_jvps[_scan] = _jvp
batching.primitive_batchers[_scan] = _batch
mlir.register_lowering(_scan, mlir.lower_fun(_by_xla))
mlir.register_lowering(_scan, mlir.lower_fun(_as_kernel), platform="cuda")
