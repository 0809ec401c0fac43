"""How often 90% intervals cover on short series, with and without the parameters' uncertainty.

Give words to run only the rows whose names hold one of them.
"""

import functools
import sys
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace

import jax
import numpy as np

import scorefilt_jax as sf
from benchmarks import real_series
from benchmarks.harness import print_table
from benchmarks.series import index_returns
from scorefilt_jax import densities, kalman, volatility

STEPS, PATHS, SERIES = np.array([1, 5, 10]), 2000, 200
SHORT, LONGER = (30, 100), (100, 500)
HEADER = ["model", "rows", "fits", *(f"step {step}" for step in STEPS)]
# The prior's power was chosen on the first group. The second was first run after that.
CHOSEN_ON = {
    **{f"AR(1) at {c}": (kalman.Autoregression(1, [c]), SHORT) for c in (0.3, 0.9, 0.97)},
    **{f"level, ratio {q}": (kalman.LocalLevel(q, 1.0), SHORT) for q in (0.0, 0.1, 10.0)},
    "trend, fixed slope": (kalman.LocalLinearTrend(0.1, 0.0, 1.0), SHORT),
    "trend, moving slope": (kalman.LocalLinearTrend(0.5, 0.05, 1.0), SHORT),
}
HELD_OUT = {
    "AR(1) at -0.6": (kalman.Autoregression(1, [-0.6]), SHORT),
    "AR(2) with a cycle": (kalman.Autoregression(2, [1.3, -0.6]), SHORT),
    "AR(8)": (kalman.Autoregression(8, [0.5, 0.2, 0, 0, 0, 0, 0, 0.1]), SHORT),
    "trend, little noise": (kalman.LocalLinearTrend(1.0, 0.01, 0.1), SHORT),
    "season of 4": (kalman.Seasonal(4, 0.2, 0.05, 1.0), SHORT),
    "season of 12": (kalman.Seasonal(12, 0.1, 0.0, 1.0), SHORT),
    "ARMA(1, 1) in noise": (kalman.Structural(kalman.ARMA(ar=[0.8], ma=[0.4])), SHORT),
    "level and cycle": (kalman.Structural(kalman.Level(0.05), kalman.Cycle(10, 0.9, 0.3)), SHORT),
    "Gaussian mean": (sf.ScoreFilter(densities.Normal(), learning_rate=0.8), SHORT),
    "Poisson near 150": (sf.ScoreFilter(densities.Poisson(), mean=5.0, learning_rate=0.005), SHORT),
    "Bellman exponential": (sf.bellman.BellmanFilter(densities.Exponential(), 0, 0.9, 0.1), SHORT),
    "GARCH": (volatility.GARCH(omega=0.05, alpha=0.1, beta=0.85), (30, 100, 500)),
    "GJR-t": (volatility.GARCH("t", alpha=0.03, gamma=0.1, beta=0.88, df=6.0), LONGER),
    "EGARCH": (volatility.EGARCH(omega=0.0, alpha=0.2, beta=0.95), LONGER),
    "DCC of 2": (volatility.DCC(alpha=0.1, beta=0.85, correlation=[[1, 0.5], [0.5, 1]]), LONGER),
}


def _limits(fit: sf.Fit, key: int) -> np.ndarray:
    """With the uncertainty and without, lower and upper, at each of the ``STEPS``."""
    ahead = functools.partial(sf.forecast, fit, int(STEPS[-1]), paths=PATHS, key=key)
    both = (ahead(parameter_uncertainty=allows).interval(0.9) for allows in (True, False))
    return np.array(list(both))[:, :, STEPS - 1]


def _covered(limits: np.ndarray, futures: np.ndarray) -> np.ndarray:
    """The share of the futures (count, horizon) within each pair of limits."""
    rows = futures[:, None, STEPS - 1]
    inside = (limits[:, 0] <= rows) & (rows <= limits[:, 1])
    return inside.reshape(*inside.shape[:3], -1).mean(axis=(0, 3))


def _row(name: str, rows: int, shares: list[np.ndarray]) -> list[object]:
    return [name, rows, len(shares), *(f"{a:.1%} ({b:.1%})" for a, b in np.mean(shares, axis=0).T)]


def simulated(name: str, truth: sf.Model, rows: int) -> list[object]:
    """Each fit's interval is set against many futures of its series under the true model."""
    keys = jax.random.split(jax.random.key(rows), SERIES)
    ys = np.array(jax.jit(jax.vmap(lambda key: truth.simulate(rows, key).y))(keys))
    shares = []
    for key, fit in enumerate(sf.fit_many(truth, ys)):
        if fit.converged:
            futures = sf.forecast(truth, int(STEPS[-1]), y=fit.y, paths=200, key=SERIES + key).paths
            shares.append(_covered(_limits(fit, key), futures))
    return _row(name, rows, shares)


def real(name: str, model: sf.Model, series: list[np.ndarray], rows: int) -> list[object]:
    """Up to 30 windows of each series, or 300 of a few, at least a horizon apart."""
    windows, most = [], max(30, 600 // len(series))
    for y in series:
        starts = np.arange(0, len(y) - rows - STEPS[-1], max(STEPS[-1], len(y) // most))
        windows += [y[start : start + rows + STEPS[-1]] for start in starts]
    table = np.array([window for window in windows if np.isfinite(window).all()])
    fits = sf.fit_many(model, table[:, :rows])
    shares = [
        _covered(_limits(fits[place], place), table[None, place, rows:])
        for place in map(int, np.flatnonzero(fits.converged))
    ]
    return _row(name, rows, shares)


def real_rows(words: list[str]) -> Iterator[list[object]]:
    published = real_series._statsmodels() | real_series._arch()
    levels = [np.asarray(y, float) for y in published.values()]
    levels = [np.log(y) if np.nanmin(y) > 0 else y for y in levels]
    for name, model, series, lengths in (
        ("real logs: level", kalman.LocalLevel(), levels, SHORT),
        ("real logs: trend", kalman.LocalLinearTrend(), levels, SHORT),
        ("real changes: AR(2)", kalman.Autoregression(2), list(map(np.diff, levels)), SHORT),
        ("real index returns: GARCH", volatility.GARCH(), index_returns(), LONGER),
    ):
        if _is_wanted(name, words):
            yield from (real(name, model, series, rows) for rows in lengths)


def costs() -> Iterator[list[object]]:
    """A copy of the fit is forecast, since a fit remembers its draws."""
    for model, rows in (
        (volatility.GARCH(), 5000),
        (kalman.LocalLevel(0.1), 100),
        (kalman.Seasonal(12), 240),
    ):
        fit, times = sf.fit(model, np.asarray(sf.simulate(model, rows, key=1).y)), []
        for allows in (False, True) * 16:
            start = time.perf_counter()
            ahead = sf.forecast(replace(fit), 10, parameter_uncertainty=allows)
            _ = ahead.mean, ahead.median, ahead.lower, ahead.upper
            times.append(1000 * (time.perf_counter() - start))
        yield [model.describe(), rows, *map(round, times[:2]), min(times[2::2]), min(times[3::2])]


def _is_wanted(name: str, words: list[str]) -> bool:
    return not words or any(word in name for word in words)


def main(words: list[str]) -> None:
    warnings.simplefilter("ignore", sf.ConvergenceWarning)  # the table counts those that converge
    if _is_wanted("cost", words):
        header = ["model", "rows", "first, without", "then with", "warm, without", "with"]
        print_table("Milliseconds for ten steps, by parameter uncertainty", header, list(costs()))
    rows = (
        simulated(name, truth, length)
        for name, (truth, lengths) in (CHOSEN_ON | HELD_OUT).items()
        if _is_wanted(name, words)
        for length in lengths
    )
    print_table("Coverage of 90% intervals (at the estimates in brackets)", HEADER, list(rows))
    print_table("The same on real series", HEADER, list(real_rows(words)))


if __name__ == "__main__":
    main(sys.argv[1:])
