"""The time of a whole default robust fit, and how its time and memory grow with the length."""

import functools
import warnings

import jax
import numpy as np

import scorefilt_jax as sf
from benchmarks.harness import peak_megabytes, print_table, side_by_side
from benchmarks.kalman import StatsmodelsDCRW

LENGTHS = (2_000, 20_000)
PROGRAM = "from benchmarks.robust import *; sf.robust.fit(sf.kalman.DCRW(), series({}))"


def series(n: int) -> np.ndarray:
    return np.asarray(jax.jit(sf.robust.simulators.track, static_argnums=1)(jax.random.key(0), n).y)


def main() -> None:
    fit, y = functools.partial(sf.robust.fit, sf.kalman.DCRW()), series(200)
    with warnings.catch_warnings(action="ignore"):
        ours, peer = side_by_side(lambda: fit(y), lambda: StatsmodelsDCRW(y).fit(disp=False))
    print_table(
        "DCRW, n = 200 with 10% outliers",
        ["robust fit (ms)", "plain statsmodels fit (ms)", "ratio", "target", "compile (s)"],
        [[1e3 * ours.warm, 1e3 * peer.warm, ours.warm / peer.warm, "at most 2", ours.compile]],
    )
    jobs = (functools.partial(fit, series(n)) for n in LENGTHS)
    times = [timing.warm for timing in side_by_side(*jobs, repeats=2)]
    memory = [peak_megabytes(PROGRAM.format(n)) for n in LENGTHS]
    print_table(
        "The robust fit on longer series",
        ["measure", *(f"n = {n:,}" for n in LENGTHS), "growth", "target"],
        [
            [name, *pair, pair[1] / pair[0], "at most 15"]
            for name, pair in (("warm (s)", times), ("peak memory of the process (MB)", memory))
        ],
    )


if __name__ == "__main__":
    main()
