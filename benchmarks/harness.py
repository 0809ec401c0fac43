"""Timing, memory and tables shared by the benchmarks."""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax


@dataclass(frozen=True)
class Timing:
    """Seconds for the first call, which compiles, and for the fastest later one."""

    first: float
    warm: float

    @property
    def compile(self) -> float:
        return max(self.first - self.warm, 0.0)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def side_by_side(*works: Callable[[], Any], repeats: int = 15) -> list[Timing]:
    """Time several jobs in turn, so that other load on the machine falls on all alike."""
    first = [seconds(work) for work in works]
    rounds = [[seconds(work) for work in works] for _ in range(repeats)]
    return [Timing(first[i], min(row[i] for row in rounds)) for i in range(len(works))]


def peak_megabytes(program: str) -> float:
    """The peak resident memory of a Python program, run in a process of its own (Linux)."""
    report = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    done = subprocess.run(
        [sys.executable, "-c", program + report], stdout=subprocess.PIPE, text=True, check=True
    )
    return int(done.stdout.split()[-1]) / 1024


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a Markdown table, ready for the docs."""
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print("| " + " | ".join(cells) + " |", flush=True)
