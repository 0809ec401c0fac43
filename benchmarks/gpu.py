"""Checks the GPU against the CPU and times it, within eight minutes, and writes ``gpu-report.md``.

With no GPU it does the same work at small sizes.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

import scorefilt_jax as sf
from benchmarks import gpu_work
from benchmarks.harness import print_table, seconds
from scorefilt_jax._backend import devices
from scorefilt_jax._backend.kernels.scan import SWITCH

REPORT = Path("gpu-report.md")
# In seconds: for everything, for one process, and for the repeats of one timing.
ALLOWED, ALLOWED_EACH, REPEATING = 460, 90, 3
MODES = {"kernels": {SWITCH: "1"}, "no kernels": {SWITCH: "0"}, "CPU": {"JAX_PLATFORMS": "cpu"}}
# The processes that check share the GPU's memory, and a first call must compile.
SETTINGS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_ENABLE_COMPILATION_CACHE": "false"}


class Timed(NamedTuple):
    """``build`` takes the numbers of series and rows: ``size`` on a GPU, and else ``small``."""

    build: Callable[[int, int], gpu_work.Work]
    size: tuple[int, int]
    small: tuple[int, int] | None
    modes: tuple[str, ...] = tuple(MODES)


BY_SERIES = functools.partial(gpu_work.gradient, by_time=False)
TIMED = {
    "Poisson gradient, hand-written CUDA": Timed(
        gpu_work.gradient_by_hand, (65_536, 5000), None, ("kernels",)
    ),
    "Poisson gradient, in its layout": Timed(
        gpu_work.gradient, (65_536, 5000), (256, 500), ("kernels", "no kernels")
    ),
    "Poisson gradient, a series per row": Timed(
        BY_SERIES, (65_536, 5000), (256, 500), ("kernels",)
    ),
    "Poisson fits": Timed(gpu_work.fits, (100_000, 1000), (100, 1000)),
    "robust fits": Timed(gpu_work.robust_fits, (10_000, 200), (4, 200)),
}


def machine() -> tuple[bool, str]:
    kind = jax.devices()[0].device_kind
    return not devices.on_cpu(), f"{kind}, {devices.cores()} CPU cores, JAX {jax.__version__}"


def timing(name: str, series: int, rows: int) -> tuple[float, float]:
    """The seconds of the first call, and of the fastest later one."""
    work = TIMED[name].build(series, rows)
    first, later = seconds(work), [seconds(work)]
    while sum(later) < REPEATING and len(later) < 15:
        later.append(seconds(work))
    return first, min(later)


def apart(deadline: float, mode: str, function: Callable[..., Any], *arguments: object) -> Any:
    """The function's result from a process of its own, or else why there is none, as text."""
    limit = max(min(ALLOWED_EACH, deadline - time.monotonic()), 0)
    command = [sys.executable, "-m", "benchmarks.gpu", json.dumps([function.__name__, *arguments])]
    try:
        settings = os.environ | SETTINGS | MODES[mode]
        done = subprocess.run(command, env=settings, stdout=subprocess.PIPE, timeout=limit)
    except subprocess.TimeoutExpired:
        return f"stopped at {limit:.0f} s"
    return "failed" if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main() -> int:
    run = functools.partial(apart, time.monotonic() + ALLOWED)
    has_gpu, described = run("kernels", machine)
    with ThreadPoolExecutor(devices.cores()) as pool:
        check = functools.partial(run, "kernels", gpu_work.difference)
        differences = dict(zip(gpu_work.CHECKED, pool.map(check, gpu_work.CHECKED), strict=True))
    sizes = {name: size for name, t in TIMED.items() if (size := t.size if has_gpu else t.small)}
    # The slowest come last, in case time runs out.
    times = {
        (name, mode): run(mode, timing, name, *size)
        for mode in ("kernels", "CPU", "no kernels")
        for name, size in sizes.items()
        if mode in TIMED[name].modes
    }

    def cell(name: str, mode: str, which: int = 1) -> float | str:
        found = times.get((name, mode), "")
        if which == 0 and TIMED[name].build is gpu_work.gradient_by_hand:
            return ""  # Its result is checked, and so compiled, beforehand.
        return found if isinstance(found, str) else found[which]

    rows = [
        [name, f"{series:,} of {length}", *(cell(name, m) for m in MODES), cell(name, "kernels", 0)]
        for name, (series, length) in sizes.items()
    ]
    with REPORT.open("w") as file, contextlib.redirect_stdout(file):
        print(
            f"{described}, float64."
            + " There is no GPU: every figure is the CPU's." * (not has_gpu)
        )
        print_table("Largest difference from the CPU", ["work", "relative"], [*differences.items()])
        print_table("Seconds", ["work", "series and rows", *MODES, "first call"], rows)
    print(REPORT.read_text())
    agrees = all(isinstance(d, float) and d <= gpu_work.TOLERANCE for d in differences.values())
    return int(not agrees or "failed" in times.values())


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(main())
    called, *given = json.loads(sys.argv[1])
    warnings.simplefilter("ignore", sf.robust.DoubtWarning)
    functions = {function.__name__: function for function in (machine, timing, gpu_work.difference)}
    print(json.dumps(functions[called](*given)))
