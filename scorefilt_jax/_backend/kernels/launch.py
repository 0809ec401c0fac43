"""Compiling CUDA source, and calling it from inside a JAX program."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from scorefilt_jax._backend.kernels.operations import UnsupportedError
from scorefilt_jax._backend.kernels.source import NAME
from scorefilt_jax._backend.threads import interruptibly

# One warp a block spreads even a small batch over the multiprocessors.
THREADS = 32
# XLA's limit on the arrays that a kernel takes.
MOST_ARRAYS = 1024
# A driver refuses assembly marked as newer than itself, though this is only arithmetic. Earlier
# versions have room for only 544 arrays.
PTX_VERSION = "8.1"


def device() -> Any:
    """The GPU to compile for: the default one, or the first if work defaults to the CPU."""
    chosen = jax.default_device.value
    if getattr(chosen, "platform", None) == "gpu":
        return chosen
    try:
        return jax.local_devices(backend="cuda")[0]
    except RuntimeError:
        raise UnsupportedError("an export to a GPU that is not here") from None


def run_now(work: Callable[[], object], target: Any) -> None:
    """On the device, and in another thread, which is outside whatever this one is tracing."""
    with jax.default_device(target):
        interruptibly(lambda: jax.block_until_ready(work()))


@functools.lru_cache(maxsize=256)
def require_loading(source: str, n_inputs: int, n_outputs: int, target: Any) -> None:
    """Launch the kernel with nothing to do. Inside a program, a failure would be too late."""
    if n_inputs + n_outputs > MOST_ARRAYS:
        raise UnsupportedError("so many separate arrays")
    idle = np.array([-1], np.int32)
    outputs = [jax.ShapeDtypeStruct(idle.shape, idle.dtype)] * n_outputs
    program = jax.jit(lambda *inputs: launch(source, 1, inputs, outputs))
    try:
        run_now(lambda: program(*[idle] * n_inputs), target)
    except RuntimeError as error:
        raise UnsupportedError(f"a kernel that does not load: {error}") from None


def launch(source: str, threads: int, inputs: Sequence[Array], outputs: Sequence[Any]) -> Any:
    """Run the kernel in ``source`` on at least this many threads."""
    settings = {
        "name": NAME,
        "kernel_type": "ptx",
        "kernel_data": assembly(source),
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
def assembly(source: str) -> str:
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
    return re.sub(r"(?m)^\.version .*$", f".version {PTX_VERSION}", text.decode().rstrip("\0"))
