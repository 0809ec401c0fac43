"""250 daily refits of Student-t volatility on the S&P 500, with one-day value at risk."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from arch import arch_model
from arch.data import sp500

import scorefilt_jax as sf
from benchmarks.harness import print_table

REFITS, LEVEL, REPEATS = 250, 0.01, 3
# arch's loop is timed on every so-manyth window, and scaled up.
ARCH_STRIDE = 25


def _ours(returns: Any, window: int) -> Any:
    model = sf.ScoreFilter(sf.densities.StudentT())
    result = sf.forecasting.rolling(model, returns, window=window)
    assert result.converged.all()
    return result.predictive.value_at_risk(LEVEL)


def _arch(returns: Any, window: int, volatility: str, warm: bool) -> list[float]:
    limits, last = [], None
    for first in range(0, REFITS, ARCH_STRIDE):
        # Warm starts are best between neighbours, so those windows are consecutive.
        first = first // ARCH_STRIDE if warm else first
        model = arch_model(returns.iloc[first : first + window], vol=volatility, dist="t")
        fit = model.fit(disp="off", starting_values=last if warm else None)
        ahead, last = fit.forecast(horizon=1), fit.params
        quantile = model.distribution.ppf(LEVEL, fit.params.iloc[-1:])
        limits.append(ahead.mean.iloc[-1, 0] + ahead.variance.iloc[-1, 0] ** 0.5 * quantile)
    return limits


def _clocks(work: Callable[..., Any], *arguments: Any) -> np.ndarray:
    """Seconds on the wall, and of CPU time on all cores."""
    start = np.array([time.perf_counter(), time.process_time()])
    work(*arguments)
    return np.array([time.perf_counter(), time.process_time()]) - start


def main() -> None:
    returns = 100 * np.log(sp500.load()["Adj Close"]).diff().dropna()
    window = len(returns) - REFITS
    first = _clocks(_ours, returns, window)
    peers = {
        "arch GARCH-t": ("GARCH", False),
        "arch EGARCH-t": ("EGARCH", False),
        "arch GARCH-t, each fit started from the last": ("GARCH", True),
    }
    rounds = [
        [_clocks(_ours, returns, window)]
        + [ARCH_STRIDE * _clocks(_arch, returns, window, *peer) for peer in peers.values()]
        for _ in range(REPEATS)
    ]
    ours, *others = np.min(rounds, axis=0)
    names = ["scorefilt_jax", "scorefilt_jax, first call (compiles)", *peers]
    print_table(
        f"{REFITS} refits on windows of {window} returns; arch is timed on "
        f"{REFITS // ARCH_STRIDE} of them, and scaled up",
        ["loop", "wall seconds", "CPU seconds", "wall ratio", "CPU ratio"],
        [[n, *t, *(t / ours)] for n, t in zip(names, [ours, first, *others], strict=True)],
    )
    gaps = _ours(returns, window)[::ARCH_STRIDE] / _arch(returns, window, "EGARCH", False) - 1
    print(f"\nOur value at risk differs from EGARCH-t's by {np.abs(gaps).mean():.1%} on average.")


if __name__ == "__main__":
    main()
