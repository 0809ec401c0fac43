"""How a script ends if Ctrl-C finds another thread inside XLA."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="signals one thread")

SCRIPT = """
import atexit, signal, sys, threading, jax
atexit.register(print, "early handler")
signal.signal(signal.SIGINT, signal.default_int_handler)
from scorefilt_jax._backend import ending, threads

ending.GRACE_SECONDS = 0.01
unclosed = open(sys.argv[1], "w")
unclosed.write("results")

def work():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    threading.main_thread().join()
    spin = jax.jit(lambda: jax.lax.while_loop(lambda a: a < {end}, lambda a: a + 1, 0.0))
    spin().block_until_ready()
    print("work done")

try:
    threads.interruptibly(work)
except KeyboardInterrupt:
    {response}
"""


@pytest.mark.parametrize(
    ("end", "response", "status", "printed"),
    [
        ("1e30", "raise", -signal.SIGINT, ["early handler"]),
        ("1e4", "sys.exit(7)", 7, ["early handler", "work done"]),
    ],
    ids=["uncaught: endless work is left", "caught: the script's status is kept"],
)
def test_handlers_run_and_files_are_flushed(end, response, status, printed, tmp_path):
    command = [sys.executable, "-c", SCRIPT.format(end=end, response=response), tmp_path / "out"]
    root = Path(__file__).parents[2]
    # The limit is only so that a failure does not hang.
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    assert sorted(done.stdout.splitlines()) == printed
    assert (tmp_path / "out").read_text() == "results"
