"""Whole DCC fits, margins included, against scivol's."""

import warnings

import numpy as np
import scivol

import scorefilt_jax as sf
from benchmarks.harness import print_table, side_by_side

ROWS = 2000


def returns(assets: int) -> np.ndarray:
    """With no mean, since scivol's margins have none."""
    correlation = np.where(np.eye(assets), 1.0, 0.4)
    model = sf.volatility.DCC("t", omega=0.02, alpha=0.08, a=0.02, b=0.96, correlation=correlation)
    return np.asarray(sf.simulate(model, ROWS, key=assets).y)


def against_scivol(assets: int, errors: str) -> list[object]:
    y = returns(assets)

    def ours() -> object:
        fit = sf.fit(sf.volatility.DCC(errors), y)
        assert fit.converged
        return fit.std_errors

    # With more jobs, scivol spends longer on its workers than on these margins.
    mine, theirs = side_by_side(ours, lambda: scivol.DCC(1, 1).fit(y, n_jobs=1).params.a, repeats=5)
    return [
        assets,
        errors,
        1e3 * mine.warm,
        1e3 * theirs.warm,
        mine.warm / theirs.warm,
        mine.compile,
    ]


def main() -> None:
    warnings.simplefilter("ignore")
    scivol.settings.show_progress = False
    cases = [(3, "normal"), (10, "normal"), (10, "t"), (30, "normal")]
    header = ["assets", "our errors", "ours, ms", "scivol, ms", "ours / scivol", "compiling, s"]
    print_table(f"DCC fits of {ROWS} rows", header, [against_scivol(*case) for case in cases])


if __name__ == "__main__":
    main()
