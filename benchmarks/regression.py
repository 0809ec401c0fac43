"""An implicit filter of 50 moving coefficients, with 100 observations a step, against NumPy."""

import numpy as np

import scorefilt_jax as sf
from benchmarks.harness import print_table, side_by_side

STEPS, OBSERVATIONS, COEFFICIENTS = 1000, 100, 50
PERSISTENCE, RATE = 0.99, 0.01


def least_squares_by_hand(y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, float]:
    """The filtered coefficients and the log-likelihood."""
    state, filtered, total = np.zeros(COEFFICIENTS), np.empty((len(y), COEFFICIENTS)), 0.0
    penalty = np.eye(COEFFICIENTS) / RATE
    for t, (row, design) in enumerate(zip(y, x, strict=True)):
        state = PERSISTENCE * state
        errors = row - design @ state
        total -= 0.5 * np.sum(np.log(2 * np.pi) + errors**2)
        filtered[t] = state = state + np.linalg.solve(penalty + design.T @ design, errors @ design)
    return filtered, total


def logistic_by_hand(y: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, float]:
    """The same, by Newton's method without a line search."""
    state, filtered, total = np.zeros(COEFFICIENTS), np.empty((len(y), COEFFICIENTS)), 0.0
    penalty = np.eye(COEFFICIENTS) / RATE
    for t, (row, design) in enumerate(zip(y, x, strict=True)):
        state = predicted = PERSISTENCE * state
        total -= np.sum(np.logaddexp(0, (1 - 2 * row) * (design @ predicted)))
        promise = np.inf
        while promise > 1e-11:
            chances = 1 / (1 + np.exp(-design @ state))
            slope = (row - chances) @ design - (state - predicted) / RATE
            step = np.linalg.solve(penalty + design.T * (chances * (1 - chances)) @ design, slope)
            state, promise = state + step, slope @ step
        filtered[t] = state
    return filtered, total


def main() -> None:
    random = np.random.default_rng(0)
    x = random.normal(size=(STEPS, OBSERVATIONS, COEFFICIENTS))
    truth = 0.01 * random.normal(size=(STEPS, COEFFICIENTS)).cumsum(axis=0)
    signals = np.einsum("tnk,tk->tn", x, truth)
    outcomes = (random.logistic(signals) > 0).astype(float)
    rows = []
    for name, density, y, by_hand in (
        ("least squares", sf.densities.Normal(), random.normal(signals), least_squares_by_hand),
        ("logistic", sf.densities.Bernoulli(), outcomes, logistic_by_hand),
    ):
        model = sf.ScoreFilter(
            density, None, np.zeros(COEFFICIENTS), PERSISTENCE, RATE, regressors="moving"
        )
        mine, peer = side_by_side(
            lambda model=model, y=y: sf.filter(model, y, x), lambda f=by_hand, y=y: f(y, x)
        )
        out, (filtered, total) = sf.filter(model, y, x), by_hand(y, x)
        np.testing.assert_allclose(out.filtered, filtered, atol=1e-9)
        np.testing.assert_allclose(out.log_likelihood, total)
        rows.append([name, 1e3 * mine.warm, 1e3 * peer.warm, peer.warm / mine.warm, mine.compile])
    header = ["problem", "ours, ms", "NumPy loop, ms", "times faster", "compile, s"]
    print_table(f"{COEFFICIENTS} moving coefficients, {STEPS} steps", header, rows)


if __name__ == "__main__":
    main()
