"""Batches of fits: the gain over a loop, growth with size, memory, and float32."""

import jax
import numpy as np

import scorefilt_jax as sf
from benchmarks.harness import peak_megabytes, print_table, side_by_side
from benchmarks.series import POISSON, poisson_counts


def against_a_loop() -> None:
    ys = poisson_counts(256, 2000)

    def loop() -> np.ndarray:
        return np.array([sf.fit(POISSON, y).log_likelihood for y in ys])

    batch, single = side_by_side(lambda: sf.fit_many(POISSON, ys), loop, repeats=3)
    gap = np.max(np.abs(sf.fit_many(POISSON, ys).log_likelihood - loop()))
    print_table(
        "256 Poisson fits, T = 2000",
        ["fit_many, s", "loop of fit, s", "times faster", "largest gap in optima", "compile, s"],
        [[batch.warm, single.warm, single.warm / batch.warm, float(gap), batch.compile]],
    )


def growth() -> None:
    shapes = [(256, 2000), (2560, 2000), (256, 20_000)]
    batches = [poisson_counts(*shape) for shape in shapes]
    timings = side_by_side(*(lambda ys=ys: sf.fit_many(POISSON, ys) for ys in batches), repeats=2)
    rows = []
    for shape, ys, timing in zip(shapes, batches, timings, strict=True):
        peak = peak_megabytes(
            "import numpy as np, scorefilt_jax as sf; from benchmarks.series import *\n"
            f"sf.fit_many(POISSON, np.tile(poisson_counts(32, {shape[1]}), ({shape[0] // 32}, 1)))"
        )
        ratio = timing.warm / timings[0].warm
        rows.append([*shape, timing.warm, ratio, round(ys.nbytes / 2**20), round(peak)])
    header = ["series", "rows", "seconds", "times the first", "data, MB", "peak memory, MB"]
    print_table("Growth of fit_many", header, rows)


def single_precision() -> None:
    ys = poisson_counts(256, 2000)

    def in_float32() -> sf.Fit:
        with jax.enable_x64(False):
            return sf.fit_many(sf.ScoreFilter(POISSON.density), ys)

    low, high = side_by_side(in_float32, lambda: sf.fit_many(POISSON, ys), repeats=3)
    rough, exact = in_float32(), sf.fit_many(POISSON, ys)
    errors = exact.std_errors
    moved = [abs(rough.parameters[n] - exact.parameters[n]) / errors[n] for n in errors]
    spread = [abs(rough.std_errors[n] / errors[n] - 1) for n in errors]
    gap = abs(rough.log_likelihood - exact.log_likelihood)
    print_table(
        "Float32 against float64, worst of 256 Poisson fits, T = 2000",
        ["converged", "log-likelihood", "estimate, in s.e.", "s.e., relative", "times faster"],
        [[rough.converged.sum(), *map(np.nanmax, (gap, moved, spread)), high.warm / low.warm]],
    )


def main() -> None:
    against_a_loop()
    growth()
    single_precision()


if __name__ == "__main__":
    main()
