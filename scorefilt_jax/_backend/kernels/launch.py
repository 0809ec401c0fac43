"""Compiling CUDA source, and calling it from inside a JAX program."""

import functools
import json
import re
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from scorefilt_jax._backend.kernels.operations import UnsupportedError
from scorefilt_jax._backend.kernels.source import NAME

# One warp a block spreads even a small batch over the multiprocessors.
THREADS = 32


_TRIAL = f"""
extern "C" __global__ void {NAME}(const int* a, const int* b, int* sum, int* difference) {{
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < {3 * THREADS}) sum[i] = a[i] + b[i], difference[i] = a[i] - b[i];
}}
"""


@functools.cache
def works() -> bool:
    """Whether a trial kernel gives the right answer; a warning says why not.

    XLA does not promise to keep this way of calling a kernel, and a driver may refuse the code.
    """
    a = np.arange(3 * THREADS, dtype=np.int32)
    outputs = [jax.ShapeDtypeStruct(a.shape, a.dtype)] * 2
    trial = jax.jit(lambda *inputs: launch(_TRIAL, len(a), inputs, outputs))
    try:
        # Another thread is outside whatever this one is tracing.
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(lambda: np.array(trial(a, 2 * a))).result()
        if not np.array_equal(found, [3 * a, -a]):
            raise RuntimeError("a trial kernel gave a wrong answer")
    except (ImportError, RuntimeError, UnsupportedError) as error:
        warnings.warn(
            f"time loops will run slowly on the GPU, step by step: {error}. Fast ones need the "
            'packages of the extra "cuda"',
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def launch(source: str, threads: int, inputs: Sequence[Array], outputs: Sequence[Any]) -> Any:
    """Run the kernel in ``source`` on at least this many threads."""
    settings = {
        "name": NAME,
        "kernel_type": "ptx",
        "kernel_data": _assembly(source),
        "grid_x": -(-threads // THREADS),
        "block_x": THREADS,
        "shared_mem_bytes": 0,
    } | dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    attributes = ", ".join(f"{name} = {json.dumps(value)}" for name, value in settings.items())
    call = jax.ffi.ffi_call(
        "__gpu$xla.gpu.ptx",
        outputs,
        custom_call_api_version=1,
        legacy_backend_config=f"{{{attributes}}}",
    )
    return call(*inputs)


@functools.lru_cache(maxsize=256)
def _assembly(source: str) -> str:
    from cuda.bindings import nvrtc

    program = nvrtc.nvrtcCreateProgram(source.encode(), b"loop.cu", 0, [], [])[1]
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_75"])[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise UnsupportedError(f"an error from NVRTC: {log.decode()}")
        text = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    # A driver refuses assembly marked as newer than itself, though this is only arithmetic.
    return re.sub(r"(?m)^\.version .*$", ".version 8.0", text.decode().rstrip("\0"))
