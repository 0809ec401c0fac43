"""Whole processes, with an empty and with a warm compilation cache, and one that runs for long."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import print_table, seconds
from benchmarks.series import index_returns, poisson_counts

LOAD = "import sys, numpy as np; y = np.load(sys.argv[1])[: int(sys.argv[2])]\n"
OURS = """
import scorefilt_jax as sf
fit = sf.fit(sf.ScoreFilter(sf.densities.StudentT("scale")), y)
print(fit.summary())
print(sf.forecast(fit, 10).summary())
"""
ARCH = """
from arch import arch_model
fit = arch_model(y, vol="EGARCH", dist="t").fit(disp="off")
print(fit.summary())
print(fit.forecast(horizon=10, method="simulation").variance)
"""
MANY_LENGTHS = """
import scorefilt_jax as sf
model = sf.ScoreFilter(sf.densities.StudentT("scale"))
for count, rows in enumerate(np.random.default_rng(0).permutation(np.arange(300, 5000))[:500], 1):
    fit = sf.fit(model, y[:rows])
    sf.filter(fit.model, y[:rows]), sf.forecast(fit, 10).summary()
    if count in (100, 300, 500):
        resident = open("/proc/self/status").read().split("VmRSS:")[1].split()[0]
        print(count, int(resident) // 1024, len(open("/proc/self/maps").readlines()))
"""


def on_returns(script: str, rows: int, folder: str) -> str:
    """What a script prints for the first returns of the S&P 500, with its cache in ``folder``."""
    data = Path(folder, "returns.npy")
    if not data.exists():
        np.save(data, index_returns()[0])
    command = [sys.executable, "-c", LOAD + script, data, str(rows)]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
    return subprocess.check_output(command, env=environment, text=True)


def scripts() -> None:
    def in_turn() -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            on_returns("", 0, folder)
            runs = [(script, rows) for rows in (5000, 5001) for script in (OURS, ARCH)]
            return [seconds(lambda run=run: on_returns(*run, folder)) for run in runs]

    times = np.min([in_turn() for _ in range(4)], axis=0).reshape(2, 2)
    names = ("first ever run", "again, with one more row")
    print_table(
        "A script that imports, fits, prints a summary and forecasts 10 steps",
        ["run", "ours, s", "arch, s", "ours / arch"],
        [[name, *pair, pair[0] / pair[1]] for name, pair in zip(names, times, strict=True)],
    )


def many_lengths() -> None:
    with tempfile.TemporaryDirectory() as folder:
        lines = on_returns(MANY_LENGTHS, 5000, folder).splitlines()
    header = ["lengths so far", "resident memory, MB", "memory maps"]
    print_table("Fit, filter and forecast at 500 lengths", header, [s.split() for s in lines])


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


def commands() -> None:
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


def main() -> None:
    scripts()
    commands()
    many_lengths()


if __name__ == "__main__":
    main()
