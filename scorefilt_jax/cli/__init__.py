"""The ``scorefilt`` command.

Each command is a module of this package with ``configure(parser)`` and ``run(arguments)``. Only
the one that was asked for is imported.
"""

import argparse
import atexit
import contextlib
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import scorefilt_jax
from scorefilt_jax.cli.options import say

__all__ = ["main"]

COMMANDS = {
    "demo": "fit both methods to built-in data and draw the results",
    "fit": "fit a score-driven, volatility or structural model to columns of a table",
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


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 after a failure, 2 after wrong usage."""
    alone = argv is None
    if alone:
        # The process is ours, so do not search JAX's modules for garbage, now and at exit.
        gc.freeze()
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    argv = sys.argv[1:] if argv is None else list(argv)
    try:
        arguments = _parser(argv[0] if argv else None).parse_args(argv)
    except SystemExit as stop:
        return int(stop.code or 0)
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
        if alone:  # An ordinary exit would wait for any compilation that is under way.
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(130)
        return 130
    return 0
