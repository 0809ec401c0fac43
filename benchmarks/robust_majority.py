"""How often the default robust fit refuses or doubts mostly bad data, and good data.

Usage: python -m benchmarks.robust_majority [--series N] [--settings NAME ...]
"""

import argparse
import functools
import warnings
import zlib
from collections.abc import Callable, Sequence

import numpy as np
from scipy.signal import lfilter

import scorefilt_jax as sf
from benchmarks.harness import print_table
from scorefilt_jax._core.status import Status

SEED, SHARES, LENGTHS = 1618, (0.5, 0.6, 0.7, 0.8, 0.9), (5, 9, 30)
NOISE, STEP = 0.4**0.5, 0.1**0.5
# Columns, rows, and the share of rows that are missing.
SETTINGS = {
    "track 50": (2, 50, 0.0),
    "track 200": (2, 200, 0.0),
    "track 200, gaps": (2, 200, 0.2),
    "track 2000": (2, 2000, 0.0),
    "level 50": (1, 50, 0.0),
    "level 200": (1, 200, 0.0),
    "level 2000": (1, 2000, 0.0),
}
Design = Callable[[np.random.Generator, np.ndarray], np.ndarray]


def _unit(draws: np.ndarray) -> np.ndarray:
    return draws / np.linalg.norm(draws, axis=1, keepdims=True)


# Shifts of root mean square length 1.
SHIFTS = {
    "ring": lambda rng, n, p: _unit(rng.normal(size=(n, p))),
    "Gaussian": lambda rng, n, p: rng.normal(size=(n, p)) / p**0.5,
    "box": lambda rng, n, p: rng.uniform(-1, 1, (n, p)) * (3 / p) ** 0.5,
    "one way": lambda rng, n, p: _unit(rng.normal(size=(1, p))),
    "one side": lambda rng, n, p: _unit(rng.normal(size=(1, p))) * rng.uniform(0.5, 1.4, (n, 1)),
}


def shifted(
    kind: str, share: float, length: float, rng: np.random.Generator, signal: np.ndarray
) -> np.ndarray:
    n, p = signal.shape
    bad = rng.permutation(n)[:, None] < round(share * n)
    return rng.normal(signal, NOISE) + np.where(bad, length * SHIFTS[kind](rng, n, p), 0)


def _noise(name: str, *arguments: float, scale: float = 1.0) -> Design:
    return lambda rng, signal: signal + scale * getattr(rng, name)(*arguments, size=signal.shape)


def _seasonal(pattern: np.ndarray) -> Design:
    return lambda rng, signal: rng.normal(signal + np.resize(pattern, (len(signal), 1)), NOISE)


def _spread(factor: Callable[[np.ndarray], np.ndarray]) -> Design:
    """Gaussian noise whose size depends on the time, which runs from 0 to 1."""
    return lambda rng, signal: rng.normal(signal, NOISE * factor(np.linspace([0], 1, len(signal))))


def _counts(mean: float) -> Design:
    return lambda rng, signal: 1.0 * rng.poisson(mean * np.exp(0.3 * signal / signal.std()))


GOOD: dict[str, list[Design]] = {
    "Gaussian noise": [_noise("normal", 0, 1, scale=scale) for scale in (0.1, NOISE, 5)],
    "10% to 30% shifted": [
        functools.partial(shifted, kind, share, length)
        for kind in SHIFTS
        for share, length in ((0.1, 3), (0.2, 5), (0.3, 9))
    ],
    "40% shifted": [
        functools.partial(shifted, kind, 0.4, length) for kind in SHIFTS for length in (5, 9, 30)
    ],
    "Student's t noise": [_noise("standard_t", df, scale=s) for df in (1, 2, 4) for s in (1, 5)],
    "Laplace noise": [_noise("laplace", 0, 1, scale=scale) for scale in (NOISE, 5, 20)],
    "uniform noise": [_noise("uniform", -1, 1, scale=scale) for scale in (1, 5, 30)],
    "exponential noise": [_noise("exponential", 1, scale=scale) for scale in (1, 5, 20)],
    "lognormal noise": [_noise("lognormal", 0, 1, scale=scale) for scale in (1, 5)],
    "χ² noise, 1 degree": [_noise("chisquare", 1, scale=scale) for scale in (1, 20)],
    "changing variance": [
        *(_spread(lambda t, k=k: np.where(t > 0.3, k, 1)) for k in (4, 6, 10)),
        *(_spread(lambda t, k=k: k**t) for k in (10, 30)),
        _spread(lambda t: np.where(t * 4 % 1 > 0.4, 8, 1)),
    ],
    "rounded": [
        lambda rng, signal, step=step: step * np.round(rng.normal(signal, NOISE) / step)
        for step in (0.3, 1, 2)
    ],
    "counts": [_counts(mean) for mean in (2, 10, 100)],
    "unmodelled seasonal": [
        _seasonal(size * np.cos(2 * np.pi * np.arange(period) / period))
        for period in (2, 3, 4, 12)
        for size in (3, 10)
    ],
}


def draw(
    design: Design, rng: np.random.Generator, p: int, n: int, missing: float
) -> tuple[np.ndarray, np.ndarray]:
    """A series and its signal: a correlated random walk in two columns, or a level in one."""
    memory = [1, -1.8, 0.8] if p == 2 else [1, -1]
    signal = lfilter([1], memory, rng.normal(scale=STEP, size=(n, p)), axis=0)
    signal -= signal.mean(axis=0)
    lost = (rng.random((n, 1)) < missing) | (rng.random((n, p)) < missing / 4)
    return np.where(lost, np.nan, design(rng, signal)), signal


def _sample(design: Design, setting: str, name: str, series: int) -> tuple[np.ndarray, np.ndarray]:
    """Long series cost ten times as much, so there are a fifth as many."""
    p, n, missing = SETTINGS[setting]
    rng = np.random.default_rng([SEED, zlib.crc32(f"{setting} {name}".encode())])
    count = series if n < 1000 else max(series // 5, 1)
    ys, signals = zip(*(draw(design, rng, p, n, missing) for _ in range(count)), strict=True)
    return np.array(ys), np.array(signals)


def _fit(y: np.ndarray) -> sf.robust.RobustFit:
    with warnings.catch_warnings(action="ignore", category=sf.ConvergenceWarning):
        warnings.simplefilter("ignore", sf.robust.DoubtWarning)
        return sf.robust.fit(sf.kalman.DCRW() if y.shape[1] == 2 else sf.kalman.LocalLevel(), y)


def _silently_wrong(kind: str, share: float, length: float, setting: str, series: int) -> int:
    """The fits with no message, but 1.5 times the best error or twice the true noise."""
    (ys, signals), (good_rows, _) = (
        _sample(
            functools.partial(shifted, kind, share, size),
            setting,
            f"{kind} {share} {length}",
            series,
        )
        for size in (length, np.nan)
    )
    variances = STEP**2, NOISE**2
    truth = (
        sf.kalman.DCRW(0.8, *variances) if ys.shape[2] == 2 else sf.kalman.LocalLevel(*variances)
    )
    wrong = 0
    for fit, signal, good in zip(map(_fit, ys), signals, good_rows, strict=True):
        if fit.converged and not fit.doubt:
            ours, best = (np.linalg.norm(f.fitted - signal) for f in (fit, sf.smooth(truth, good)))
            wrong += ours > 1.5 * best or np.mean(fit.model.observation_variance) > 4 * NOISE**2
    return int(wrong)


def _refused_and_doubted(name: str, setting: str, series: int) -> str:
    fits = [
        _fit(y)
        for index, design in enumerate(GOOD[name])
        for y in _sample(design, setting, f"{name} {index}", series)[0]
    ]
    refused = sum(fit.status == Status.TOO_MANY_OUTLIERS for fit in fits)
    return f"{refused}, {sum(bool(fit.doubt) for fit in fits)} of {len(fits)}"


def main(series: int = 5, settings: Sequence[str] = tuple(SETTINGS)) -> None:
    def counts(kind: str, length: float, setting: str) -> str:
        # Past half, rows shifted one way are the same data as the rest shifted the other way.
        shares = SHARES[:1] if kind == "one way" else SHARES
        return " ".join(str(_silently_wrong(kind, s, length, setting, series)) for s in shares)

    print_table(
        f"Wrong fits with no message, of {series} (a fifth at 2000 rows), with 50% to 90% bad",
        ["outliers", *settings],
        [
            [f"{kind}, {length}", *(counts(kind, length, setting) for setting in settings)]
            for kind in SHIFTS
            for length in LENGTHS
        ],
    )
    print_table(
        "Good series refused, and doubted",
        ["data", *settings],
        [[name, *(_refused_and_doubted(name, s, series) for s in settings)] for name in GOOD],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=5)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=tuple(SETTINGS))
    main(**vars(parser.parse_args()))
