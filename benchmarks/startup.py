"""The whole ``scorefilt fit`` process, with an empty and with a warm compilation cache."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table, seconds
from benchmarks.series import poisson_counts


def first_and_warm(density: str, y: np.ndarray) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "series.csv")
        np.savetxt(table, y, "%.8g", header="y", comments="")
        program = Path(sys.executable).with_name("scorefilt")
        command = [program, "fit", table, "--column", "y", "--density", density]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}

        def run() -> None:
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)

        return [seconds(run), min(seconds(run) for _ in range(3))]


def main() -> None:
    counts = poisson_counts(1, 5000)[0]
    returns = np.sqrt(1 + counts) * np.random.default_rng(1).standard_t(7, 5000)
    imports = min(
        seconds(
            lambda: subprocess.run([sys.executable, "-c", "import equinox, pandas"], check=True)
        )
        for _ in range(3)
    )
    cases = {"poisson": counts, "student-t": returns}
    rows = [[density, *first_and_warm(density, y), imports] for density, y in cases.items()]
    header = ["density", "first run, s", "warm cache, s", "importing JAX and pandas alone, s"]
    print_table("scorefilt fit on 5000 rows", header, rows)


if __name__ == "__main__":
    main()
