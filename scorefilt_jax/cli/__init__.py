"""The ``scorefilt`` command.

Each command is a module of this package with ``configure(parser)`` and ``run(arguments)``. Only
the one that was asked for is imported.
"""

import argparse
import atexit
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import jax
import platformdirs

import scorefilt_jax
from scorefilt_jax.cli.options import say

__all__ = ["main"]

COMMANDS = {
    "demo": "fit both methods to built-in data and draw the results",
    "fit": "fit a score-driven filter to a column of a table",
    "bounds": "check a fitted filter's stability and bound its error",
    "forecast": "forecast from a saved fit",
    "robust": "fit a state-space model and find its outliers",
    "track": "clean and smooth animal tracks from a Movebank, Argos or plain file",
    "experiment": "run a simulation study, and write its table and figure",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"scorefilt: error: {message} (see {self.prog} --help)\n")


def _parser(command: str | None) -> argparse.ArgumentParser:
    parser = _Parser(prog="scorefilt", description=scorefilt_jax.__doc__)
    parser.add_argument("--version", action="version", version=scorefilt_jax.__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        options = commands.add_parser(name, help=purpose, description=purpose)
        if name == command:
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(options)
            options.set_defaults(run=module.run)
    return parser


def _keep_compiled_code() -> None:
    """Turn on JAX's persistent cache, in the user's own folder if they have chosen one."""
    # By default JAX skips whatever compiles in under a second, which is most of a fit.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    try:
        folder = platformdirs.user_cache_path("scorefilt", appauthor=False)
        # The cache holds machine code, so no one else may write to it.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return  # Without a home to write to, every run compiles.
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 after a failure, 2 after wrong usage."""
    if argv is None:
        # The process is ours, so do not search JAX's modules for garbage, now and at exit.
        gc.freeze()
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        arguments = _parser(argv[0] if argv else None).parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
    _keep_compiled_code()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # for terminals that have no λ
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say("warning", message)
            # Commands report that as an error, after they have shown what there is to show.
            warnings.simplefilter("ignore", scorefilt_jax.ConvergenceWarning)
            arguments.run(arguments)
            sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        say("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except ValueError as error:
        say("error", error)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
