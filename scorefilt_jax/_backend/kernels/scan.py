"""A scan that runs as one kernel on an NVIDIA GPU.

XLA launches several kernels for each turn of a loop, and waits for the host at each turn of a
solver inside it. Here a thread takes its series from the first row to the last.
"""

import logging
import math
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from scorefilt_jax._backend.kernels import launch, random, source, trial
from scorefilt_jax._backend.kernels.operations import UnsupportedError
from scorefilt_jax._backend.scanning import Loop, by_xla

# Where XLA runs the loop, short steps are unrolled so that several share a launch.
UNROLL, SHORT_STEP = 8, 40

SWITCH = "SCOREFILT_GPU_KERNELS"
ENABLED = os.environ.get(SWITCH, "1").lower() not in ("0", "false", "no", "off")

_log = logging.getLogger("scorefilt_jax")
# Whether each device has passed the trial.
trials: dict[Any, bool] = {}


def works() -> bool:
    """Whether kernels are on and pass a trial; a warning says why they do not pass.

    XLA does not promise to keep this way of calling a kernel, and a driver may refuse the code.
    """
    if not ENABLED:
        return False
    target = launch.device()
    if target not in trials:
        try:
            launch.run_now(lambda: trial.check(_as_kernel), target)
            trials[target] = True
        except (ImportError, RuntimeError, UnsupportedError) as error:
            trials[target] = False
            warnings.warn(
                f"time loops will run slowly on the GPU, step by step: {error}. Fast ones need "
                f'the packages of the extra "cuda"; set {SWITCH}=0 to do without them',
                RuntimeWarning,
                stacklevel=2,
            )
    return trials[target]


def run(*operands: Array, loop: Loop) -> list[Array]:
    try:
        if not works():
            raise UnsupportedError("kernels being off")
        return _as_kernel(*operands, loop=loop)
    except UnsupportedError as cause:
        _log.info("a time loop runs step by step, not as one kernel, because of %s", cause)
        return differentiable(*operands, loop=loop)


def differentiable(*operands: Array, loop: Loop) -> list[Array]:
    unroll = UNROLL if _count_operations(loop.step) <= SHORT_STEP else 1
    return by_xla(*operands, loop=loop, unroll=unroll)


def _count_operations(jaxpr: Any) -> int:
    inner = (j for e in jaxpr.eqns for j in jaxprs_in_params(e.params))
    return len(jaxpr.eqns) + sum(map(_count_operations, inner))


def _as_kernel(*operands: Array, loop: Loop) -> list[Array]:
    threads, levels = math.prod(loop.batch), len(loop.batch)
    if not threads:
        raise UnsupportedError("an empty batch")
    if any(str(result.aval.dtype) == random.KEY for result in loop.step.outvars):
        raise UnsupportedError("a key among its results")
    limit, operands, loop = loop.limit(operands), operands[loop.counted :], loop.uncounted()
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
    sizes = jnp.array([limit, *loop.batch], np.int32)
    written = [output for output in outputs if output.size]
    launch.require_loading(text, 1 + len(inputs), len(written), launch.device())
    filled = iter(launch.launch(text, threads, [sizes, *inputs], written))
    flat = (next(filled) if output.size else jnp.zeros_like(output) for output in outputs)
    results = [a.reshape(shape + loop.batch) for a, shape in zip(flat, loop.shapes(), strict=True)]
    if not isinstance(limit, int):
        # The kernel leaves the rows that it skips as it found them.
        for k, rows in enumerate(results[loop.n_states :], loop.n_states):
            reached = jax.lax.broadcasted_iota(np.int32, rows.shape, 0) < limit
            results[k] = jnp.where(reached, rows, jnp.zeros_like(rows))
    return [jnp.moveaxis(result, range(-levels, 0), range(levels)) for result in results]


def _raw(array: Array) -> Array:
    return jax.random.key_data(array) if str(array.dtype) == random.KEY else array
