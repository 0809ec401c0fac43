"""Whole volatility fits with standard errors, against scivol's C and against arch."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scivol
from arch import arch_model

import scorefilt_jax as sf
from benchmarks.harness import print_table, seconds, side_by_side
from benchmarks.series import index_returns

STUDENT = sf.ScoreFilter(sf.densities.StudentT("scale"))
ERRORS = {"normal": "Normal", "t": "StudentT", "skew-t": "SkewT", "ged": "GED"}
# scivol's EGARCH always has leverage.
MODELS = {
    "GARCH": (sf.volatility.GARCH, False),
    "GJRGARCH": (sf.volatility.GARCH, True),
    "EGARCH": (sf.volatility.EGARCH, True),
}
Fitter = Callable[[np.ndarray], Any]


def errors_of(model: sf.Model, fixed: dict[str, float]) -> Fitter:
    def errors(y: np.ndarray) -> Any:
        fit = sf.fit(model, y, fixed=fixed)
        assert fit.converged
        return fit.std_errors

    return errors


def by_scivol(name: str, errors: str) -> Fitter:
    def fitted(y: np.ndarray) -> Any:
        return (getattr(scivol, name)(1, 1) + getattr(scivol, ERRORS[errors])()).fit(y).std_errors

    return fitted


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
        side_by_side(lambda y=y: ours(y), lambda y=y: theirs(y), repeats=10 if rows < 10**4 else 5)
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
    rows = [new_lengths()]
    # scivol's models have no mean.
    for (name, (family, leverage)), errors in itertools.product(MODELS.items(), ERRORS):
        model = family(errors, leverage)
        case = model.describe(), errors_of(model, {"mean": 0.0}), "scivol", by_scivol(name, errors)
        sizes = (500, 5000, 100_000) if (name, errors) == ("GARCH", "normal") else (500, 5000)
        rows += [against(*case, size) for size in sizes]
    others = [
        ("GARCH, fitting a mean too", sf.volatility.GARCH(), {}, "GARCH", "normal"),
        ("implicit Student-t", STUDENT, {"location": 0.0}, "EGARCH", "t"),
        ("the same, fitting a mean too", STUDENT, {}, "EGARCH", "t"),
    ]
    for work, model, fixed, *peer in others:
        case = work, errors_of(model, fixed), f"scivol {'-'.join(peer)}", by_scivol(*peer)
        rows += [against(*case, size) for size in (500, 5000, 100_000)]
    header = ["work", "rows", "ours, ms", "peer", "peer, ms", "ours / peer", "over the windows"]
    print_table("Volatility fits with standard errors", header, rows)


if __name__ == "__main__":
    main()
