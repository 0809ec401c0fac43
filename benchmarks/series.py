"""Series shared by the benchmarks."""

import numpy as np
from scipy.signal import lfilter

import scorefilt_jax as sf

POISSON = sf.ScoreFilter(sf.densities.Poisson())


def poisson_counts(series: int, rows: int) -> np.ndarray:
    """Counts whose log mean is an AR(1) with persistence 0.98 and shocks of sd 0.15."""
    random = np.random.default_rng(0)
    states = lfilter([0.15], [1, -0.98], random.normal(size=(series, rows)), axis=1)
    return random.poisson(np.exp(states)).astype(float)


def index_returns() -> list[np.ndarray]:
    """Daily log returns of the S&P 500 and the NASDAQ in percent, 1999 to 2018, from arch."""
    from arch.data import nasdaq, sp500

    closes = (index.load()["Adj Close"].to_numpy() for index in (sp500, nasdaq))
    return [100 * np.diff(np.log(prices)) for prices in closes]
