"""Tuning by the bound against maximum likelihood, the Bellman filter's error, and memory.

Name any of ``rivals``, ``bellman`` and ``memory`` to run only those parts.
"""

import sys
import warnings
from typing import Any

import numpy as np
from scipy import signal

import scorefilt_jax as sf
from benchmarks.harness import peak_megabytes, print_table
from scorefilt_jax import densities

LENGTHS, LATER_ROWS, REPLICATIONS = (25, 100, 1000), 200, 200
BELLMAN_ROWS = 400_000


def _states(kind: str, rng: np.random.Generator, rows: int) -> np.ndarray:
    shocks = rng.normal(size=(REPLICATIONS, rows + 200))
    if kind == "autoregression":
        return signal.lfilter([0.5], [1, -0.9], shocks)[:, 200:]
    if kind == "random walk":
        return np.cumsum(0.3 * shocks, axis=1)[:, 200:]
    if kind == "rare jumps":
        return np.cumsum(2 * shocks * (rng.random(shocks.shape) < 0.02), axis=1)[:, 200:]
    return 2 * np.sin(2 * np.pi * (np.arange(rows) / 60 + rng.random((REPLICATIONS, 1))))


def _later_error(model: Any, y: np.ndarray, states: np.ndarray) -> float:
    """The error after the rows that were learnt from. A Gaussian mean's filter is linear."""
    rate, mean = float(model.learning_rate), float(model.mean)
    gain = rate / (rate + float(model.density.variance))
    filtered = mean + signal.lfilter([gain], [1, (gain - 1) * float(model.persistence)], y - mean)
    return float(np.mean((filtered - states)[-LATER_ROWS:] ** 2))


def rivals() -> None:
    model, rng, rows = sf.ScoreFilter(densities.Normal()), np.random.default_rng(0), []
    for kind in ("autoregression", "random walk", "rare jumps", "sine wave"):
        for length in LENGTHS:
            states = _states(kind, rng, length + LATER_ROWS)
            ys = states + rng.normal(size=states.shape)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", sf.ConvergenceWarning)  # counted in the table
                fits = sf.fit_many(model, ys[:, :length])
            errors = np.zeros((REPLICATIONS, 3))
            for index, (y, truth) in enumerate(zip(ys, states, strict=True)):
                found = sf.bounds.estimate(model, y[:length])
                known = (found.correct, found.misspecified)
                tuned = [fits[index].model, *(sf.bounds.tune(found.model, k) for k in known)]
                errors[index] = [_later_error(one, y, truth) for one in tuned]
            spreads = errors.std(axis=0) / np.sqrt(REPLICATIONS)
            means = [
                f"{m:.3f} ({s:.3f})" for m, s in zip(errors.mean(axis=0), spreads, strict=True)
            ]
            wins = [f"{np.mean(errors[:, k] < errors[:, 0]):.0%}" for k in (1, 2)]
            rows.append([kind, length, *means, " / ".join(wins), np.sum(~fits.converged)])
    header = ["state", "rows", "likelihood", "bound, Correct", "bound, Misspecified"]
    title = f"Mean squared error (s.e.) over the next {LATER_ROWS} rows; noise variance 1"
    print_table(title, [*header, "bounds win", "fits failed"], rows)


def bellman() -> None:
    # The family, the state's mean and noise, published state / our state, and the published error.
    cases = {
        "Poisson": (densities.Poisson(), 0, 0.15, 1, 0.360),
        "negative binomial": (densities.NegativeBinomial(size=4), 0, 0.15, 1, 0.379),
        "exponential": (densities.Exponential(), 0, 0.15, 1, 0.361),
        "gamma": (densities.Gamma(shape=1.5), 0, 0.15, 1, 0.326),
        "Weibull": (densities.Weibull(shape=1.2), 0, 0.15, 1, 0.332),
        "normal volatility": (densities.Normal("variance"), 0, 0.15, 1, 0.425),
        "t volatility": (densities.StudentT(df=10), 0, 0.15, 2, 0.442),
        "normal correlation": (densities.MultivariateNormal(2, "correlation"), 1, 0.10, 1, 0.362),
        "t location": (
            densities.StudentT("location", df=3, scale=0.45 / 3**0.5),
            0,
            0.15,
            1,
            0.204,
        ),
    }
    rows = []
    for seed, (name, (density, mean, noise, unit, published)) in enumerate(cases.items()):
        models = [
            sf.bellman.BellmanFilter(density, mean, 0.98, (noise / unit) ** 2, estimate=estimate)
            for estimate in ("mode", "mean")
        ]
        draw = sf.simulate(models[0], BELLMAN_ROWS, key=seed)
        states, row = np.asarray(draw.states), [name, f"{published:.3f}"]
        for model in models:
            result = sf.filter(model, draw.y)
            error = unit * np.sqrt(np.mean((np.asarray(result.filtered) - states) ** 2))
            row.append(f"{error:.3f} ({error / published - 1:+.1%})")
        lower, upper = map(np.asarray, result.band(0.95))
        rows.append([*row, f"{np.mean((lower < states) & (states < upper)):.1%}"])
    header = ["density", "published", "mode", "mean", "95% band covers"]
    print_table(f"Root mean squared error of the filtered state, {BELLMAN_ROWS} rows", header, rows)


_PROGRAM = """
import equinox as eqx, jax, numpy as np, scorefilt_jax as sf
from scipy.signal import lfilter
rng, counts = np.random.default_rng(0), sf.densities.Poisson()
states = lfilter([0.15], [1, -0.98], rng.normal(size={rows}))
network = eqx.nn.MLP(3, "scalar", 16, 1, jax.nn.tanh, key=jax.random.key(0))
assert np.isfinite(sf.tune({model}, rng.poisson(np.exp(states)), truth=states, steps=3).loss)
"""


def memory() -> None:
    cases = [
        ("score filter", "sf.ScoreFilter(counts)", 1000),
        ("score filter", "sf.ScoreFilter(counts)", 10**6),
        ("with a network of width 16", "sf.ScoreFilter(counts, learning_rate=network)", 10**6),
        ("Bellman filter", "sf.bellman.BellmanFilter(counts)", 10**6),
        ("Kalman local level", "sf.kalman.LocalLevel()", 10**6),
    ]
    rows = [
        [name, rows, round(peak_megabytes(_PROGRAM.format(model=model, rows=rows)))]
        for name, model, rows in cases
    ]
    print_table(
        "Peak memory of a process that tunes against the true states", ["model", "rows", "MB"], rows
    )


def main() -> None:
    for part in (rivals, bellman, memory):
        part()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rivals, bellman, memory)}
    for chosen in [parts[name] for name in sys.argv[1:]] or [main]:
        chosen()
