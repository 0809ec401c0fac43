"""Compiled calls side by side, on the cores of a CPU."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from scorefilt_jax._core import loop


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


# Starting a thread takes as long as a short call, so these are kept.
_HELPERS = ThreadPoolExecutor(cores())


def _like_caller(run: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """JAX keeps a precision or device chosen by a ``with`` block per thread."""
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run_there(job: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return run(job)

    return run_there


def in_threads(run: Callable[[Any], Any], jobs: Sequence[Any]) -> Iterator[Any]:
    """Results in order. With an accelerator, one thread stacks a chunk while another computes."""
    pool = ThreadPoolExecutor(cores() if loop.on_cpu() else 2)
    try:
        yield from pool.map(_like_caller(run), jobs)
    finally:
        pool.shutdown(cancel_futures=True)


def together(run: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    """The results of a few short jobs, of which this thread does the first."""
    others = [_HELPERS.submit(_like_caller(run), job) for job in jobs[1:]]
    return [run(jobs[0]), *(other.result() for other in others)]
