"""Compiled calls in other threads: to use every core, and so that Ctrl-C need not wait for them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

import jax

from scorefilt_jax._backend import devices

Job, Result = TypeVar("Job"), TypeVar("Result")


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Start ``work`` in a thread that the process does not wait for when it ends."""
    future: Future[Result] = Future()
    # JAX keeps a precision or device chosen by a ``with`` block per thread.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run() -> None:
        try:
            with jax.enable_x64(x64), jax.default_device(device):
                future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_threads(run: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """The results in order, with a job under way on each core."""
    running: deque[Future[Result]] = deque()
    for job in jobs:
        if len(running) == devices.workers():
            yield running.popleft().result()
        running.append(in_background(lambda job=job: run(job)))  # type: ignore[misc]
    while running:
        yield running.popleft().result()
