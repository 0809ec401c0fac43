"""Whole volatility fits with standard errors, against scivol's C and against arch."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scivol
from arch import arch_model

import scorefilt_jax as sf
from benchmarks.harness import print_table, seconds, side_by_side
from benchmarks.series import index_returns

GARCH = sf.ScoreFilter(
    sf.densities.Normal("variance", link="identity"), sf.Explicit(scaling=1), mean=1.0
)
STUDENT = sf.ScoreFilter(sf.densities.StudentT("scale"))
Fitter = Callable[[np.ndarray], Any]


def errors_of(model: sf.Model, fixed: dict[str, float]) -> Fitter:
    def errors(y: np.ndarray) -> Any:
        fit = sf.fit(model, y, fixed=fixed)
        assert fit.converged
        return fit.std_errors

    return errors


def scivol_garch(y: np.ndarray) -> Any:
    return (scivol.GARCH(1, 1) + scivol.Normal()).fit(y).std_errors


def scivol_egarch(y: np.ndarray) -> Any:
    return (scivol.EGARCH(1, 1) + scivol.StudentT()).fit(y).std_errors


def arch_egarch(y: np.ndarray) -> Any:
    return arch_model(y, vol="EGARCH", dist="t").fit(disp="off").std_err


def windows(rows: int) -> list[np.ndarray]:
    """Every whole window of both indices, less its mean; a longer one repeats the index."""
    found = []
    for returns in index_returns():
        count = max(len(returns) // rows, 1)
        found += list(np.resize(returns, (count, rows)))
    return [window - window.mean() for window in found]


def against(work: str, ours: Fitter, peer: str, theirs: Fitter, rows: int) -> list[object]:
    timings = [
        side_by_side(lambda y=y: ours(y), lambda y=y: theirs(y), repeats=20 if rows < 10**4 else 5)
        for y in windows(rows)
    ]
    mine, others = 1e3 * np.array([[one.warm for one in pair] for pair in timings]).T
    ratios = mine / others
    spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
    return [work, rows, mine.mean(), peer, others.mean(), mine.sum() / others.sum(), spread]


def new_lengths() -> list[object]:
    """Each series is fitted once, so any compilation counts."""
    seen, unseen = index_returns()
    ours = errors_of(STUDENT, {})
    for rows in (700, 1500, 3000, 5000):
        ours(seen[:rows]), arch_egarch(seen[:rows])
    series = [unseen[-rows:] for rows in np.linspace(800, 4990, 10).astype(int)]
    times = [[seconds(lambda f=f, y=y: f(y)) for f in (ours, arch_egarch)] for y in series]
    mine, theirs = 1e3 * np.sum(times, axis=0)
    return ["ten new lengths", "800 to 4990", mine, "arch EGARCH-t", theirs, mine / theirs, ""]


def main() -> None:
    warnings.simplefilter("ignore")
    scivol.settings.show_progress = False
    # scivol's models have no mean.
    garch, student = errors_of(GARCH, {"density.mean": 0.0}), errors_of(STUDENT, {"location": 0.0})
    cases = [
        ("GARCH(1, 1)", garch, "scivol GARCH", scivol_garch),
        ("the same, fitting a mean too", errors_of(GARCH, {}), "scivol GARCH", scivol_garch),
        ("implicit Student-t", student, "scivol EGARCH-t", scivol_egarch),
        ("the same, fitting a mean too", errors_of(STUDENT, {}), "scivol EGARCH-t", scivol_egarch),
    ]
    rows = [new_lengths()]
    rows += [against(*case, size) for case in cases for size in (500, 5000, 100_000)]
    header = ["work", "rows", "ours, ms", "peer", "peer, ms", "ours / peer", "over the windows"]
    print_table("Volatility fits with standard errors", header, rows)


if __name__ == "__main__":
    main()
