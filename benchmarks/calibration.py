"""How often 90% forecast intervals cover, and how often the backtests reject a right model."""

import warnings
from typing import Any

import jax
import numpy as np
from scipy import stats

import scorefilt_jax as sf
from benchmarks.harness import print_table
from scorefilt_jax import densities

ROWS, HORIZON, SERIES, ORIGINS = 500, 10, 192, 10
STEPS = (1, 2, 5, 10)
BACKTESTS = 1000
VOLATILITY = sf.ScoreFilter(densities.StudentT(df=6.0), persistence=0.97, learning_rate=0.05)
MODELS = {
    "Student-t volatility": VOLATILITY,
    "Poisson counts near 150": sf.ScoreFilter(densities.Poisson(), mean=5.0, learning_rate=0.005),
    "Gaussian mean": sf.ScoreFilter(densities.Normal(), learning_rate=0.8),
    "Kalman local level": sf.kalman.LocalLevel(0.2, 1.0),
    "Bellman exponential": sf.bellman.BellmanFilter(densities.Exponential(), 0.0, 0.9, 0.1),
}


def _simulate(model: Any, count: int, n: int) -> np.ndarray:
    draw = jax.jit(jax.vmap(lambda key: model.simulate(n, key).y))
    return np.array(draw(jax.random.split(jax.random.key(0), count)))


def _covers(forecast: Any, future: np.ndarray) -> np.ndarray:
    return (forecast.lower <= future) & (future <= forecast.upper)


def _row(name: str, covered: list[np.ndarray], failed: int) -> list[Any]:
    shares = np.mean(covered, axis=0)
    return [name, len(covered), failed, *(f"{shares[step - 1]:.1%}" for step in STEPS)]


def coverage(name: str) -> list[Any]:
    """Each fit forecasts from several origins, a horizon apart, after the rows that it saw."""
    ys = _simulate(MODELS[name], SERIES, ROWS + ORIGINS * HORIZON)
    fits, covered = sf.fit_many(MODELS[name], ys[:, :ROWS]), []
    for fit, y in zip(fits, ys, strict=True):
        for end in range(ROWS, len(y), HORIZON) if fit.converged else ():
            past = y[end - ROWS : end]
            forecast = sf.forecast(fit, HORIZON, y=past, paths=1000, key=len(covered))
            covered.append(_covers(forecast, y[end : end + HORIZON]))
    return _row(name, covered, int(np.sum(~fits.converged)))


def robust_coverage(count: int = 1500, rows: int = 200) -> list[Any]:
    """A twentieth of the past is moved by 10 standard deviations; the future is clean."""
    model = MODELS["Kalman local level"]
    ys, generator = _simulate(model, count, rows + HORIZON), np.random.default_rng(0)
    past = ys[:, :rows] + generator.choice([0, -10, 10], (count, rows), p=[0.95, 0.025, 0.025])
    fits = sf.robust.fit_many(model, past)
    covered = [
        _covers(sf.forecast(fits[i], HORIZON), ys[i, rows:]) for i in np.flatnonzero(fits.converged)
    ]
    return _row(f"Robust local level, {rows} rows", covered, count - len(covered))


def sizes() -> list[list[Any]]:
    ys = _simulate(VOLATILITY, BACKTESTS, 1000)
    scales, rows = np.exp(sf.filter_many(VOLATILITY, ys).predicted), []
    for n, level in ((250, 0.01), (250, 0.05), (1000, 0.01), (1000, 0.05)):
        limits = scales[:, :n] * stats.t.ppf(level, 6.0)
        results = [
            sf.forecasting.backtest(ys[i, :n], limits[i], level, simulations=199, key=i)
            for i in range(BACKTESTS)
        ]
        rows.append([n, f"{level:.0%}"])
        for name in ("kupiec", "independence", "christoffersen", "dynamic_quantile"):
            tests = [getattr(result, name) for result in results]
            shares = np.mean([(t.p_value < 0.05, t.asymptotic_p_value < 0.05) for t in tests], 0)
            rows[-1].append("{:.1%} ({:.1%})".format(*shares))
    return rows


def main() -> None:
    warnings.simplefilter("ignore", sf.ConvergenceWarning)  # the table counts them
    print_table(
        f"Coverage of 90% intervals, with parameters fitted to {ROWS} rows",
        ["model", "forecasts", "failed fits", *(f"step {step}" for step in STEPS)],
        [*map(coverage, MODELS), robust_coverage()],
    )
    print_table(
        f"Rejections at 5% of {BACKTESTS} right forecasts (by the chi-squared limit in brackets)",
        ["rows", "level", "Kupiec", "independence", "Christoffersen", "dynamic quantile"],
        sizes(),
    )


if __name__ == "__main__":
    main()
