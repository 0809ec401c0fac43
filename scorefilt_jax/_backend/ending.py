"""Ending a process whose other threads are still inside XLA, as they may be after Ctrl-C.

XLA cannot be cancelled, and it aborts the process if Python shuts down around it.
"""

import atexit
import contextlib
import gc
import io
import signal
import sys
import threading
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

# How long a script that Ctrl-C has ended waits for them.
GRACE_SECONDS = 1.0

_stops: WeakKeyDictionary[threading.Thread, Callable[[], object]] = WeakKeyDictionary()


def see_out(thread: threading.Thread, stop: Callable[[], object]) -> None:
    """At exit, call ``stop`` so that the thread takes no more work, and wait for it."""
    _stops[thread] = stop


def _finish() -> None:
    running = [thread for thread in threading.enumerate() if thread in _stops]
    deadline = time.monotonic() + GRACE_SECONDS
    for thread in running:
        _stops[thread]()
    with contextlib.suppress(KeyboardInterrupt):
        for thread in running:
            thread.join(max(deadline - time.monotonic(), 0))
        if not any(thread.is_alive() for thread in running):
            return
        # Any other ending has an exit status that only Python knows.
        if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            for thread in running:
                thread.join()
            return
    _die_of_interrupt()


def _die_of_interrupt() -> None:
    """End as Python would after Ctrl-C, with every file flushed but no module torn down."""
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                file.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.raise_signal(signal.SIGINT)


class _AfterEveryHandler:
    """``atexit`` lets go of its arguments only when all its handlers have run."""

    def __del__(self) -> None:
        _finish()


atexit.register(id, _AfterEveryHandler())
