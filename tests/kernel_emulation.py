"""Runs the GPU's code paths on a CPU, with each kernel compiled by a C++ compiler.

Where NVIDIA's wheels are installed, as they are in CI, each is compiled for a GPU as well.
"""

import contextlib
import ctypes
import functools
import importlib.util
import subprocess
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest

from scorefilt_jax._backend import cpu_scan, devices, scanning
from scorefilt_jax._backend.kernels import launch, scan, source

CUDA = """
#include <math.h>
#define __device__
#define __global__
static thread_local struct { long long x; } blockIdx, blockDim = {1}, threadIdx;
template <class T> T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> T erfinv(T p) {
  double low = -7, high = 7, x;
  for (int k = 0; k < 70; ++k) (erfc(x = (low + high) / 2) > 1 - (double)fabs(p) ? low : high) = x;
  return copysign(x, p);
}
extern "C" void become(long long thread) { blockIdx.x = thread; }
"""


def ptxas():
    """NVIDIA's assembler from its wheel, if that and NVRTC's bindings are installed."""
    nvidia, cuda = map(importlib.util.find_spec, ("nvidia", "cuda"))
    folders = nvidia.submodule_search_locations if nvidia and cuda else []
    return next((path for folder in folders for path in Path(folder).glob("*/bin/ptxas")), None)


def assemble(text):
    """Take a kernel all the way to an H100's machine code, which needs no GPU."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(launch.assembly(text))
        subprocess.run([ptxas(), "-arch=sm_90", "kernel.ptx"], cwd=folder, check=True)


@functools.cache
def compiled(text):
    if ptxas():
        assemble(text)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["c++", "-x", "c++", "-shared", "-fPIC", "-w", "-o", library, "-"]
        subprocess.run(command, input=CUDA + text, text=True, check=True)
        return ctypes.CDLL(str(library))


def launch_on_cpu(text, threads, inputs, outputs):
    library = compiled(text)

    def run(*inputs):
        # A value that the kernel fails to write must not pass for a zero.
        results = [np.full(output.shape, 77, output.dtype) for output in outputs]
        arrays = [*map(np.ascontiguousarray, inputs), *results]
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        for thread in range(threads + 1):
            library.become(ctypes.c_longlong(thread))
            getattr(library, source.NAME)(*pointers)
        return results

    return jax.pure_callback(run, outputs, *inputs)


@contextlib.contextmanager
def kernels():
    """On a GPU, its own kernels run."""
    if not devices.on_cpu():
        with jax.default_device(launch.device()):
            yield
        return
    # Naming the device also keeps what is traced here apart from what the CPU's paths traced.
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices()[0]):
        patch.setattr(devices, "on_cpu", lambda: False)
        patch.setattr(launch, "launch", launch_on_cpu)
        patch.setattr(launch, "device", lambda: jax.devices()[0])
        scanning.compile_by(scan.run, "cpu")
        try:
            yield
        finally:
            scanning.compile_by(cpu_scan.run, "cpu")
