"""Score-driven filters against hand-written Numba and against arch."""

import math

import jax
import numba
import numpy as np
from arch import arch_model

import scorefilt_jax as sf
from benchmarks.harness import print_table, side_by_side
from benchmarks.series import POISSON, index_returns, poisson_counts


@numba.njit(error_model="numpy")
def poisson_by_hand(
    y: np.ndarray, mean: float, persistence: float, rate: float
) -> tuple[float, float, float, float]:
    """The implicit Poisson log-likelihood and its gradient, with two fourth-order steps a row."""
    deviation, log_rate, total = 0.0, math.log(rate), 0.0
    by_mean = by_persistence = by_rate = slope_mean = slope_persistence = slope_rate = 0.0
    for count in y:
        prediction = mean + persistence * deviation
        by_mean = 1 + persistence * by_mean
        by_persistence = deviation + persistence * by_persistence
        by_rate *= persistence
        score = count - math.exp(prediction)
        total += count * prediction + score - count - math.lgamma(count + 1)
        slope_mean += score * by_mean
        slope_persistence += score * by_persistence
        slope_rate += score * by_rate

        z = log_rate + prediction + rate * count
        if z > 1:
            u = math.log(z) * z / (z + 1)
        else:
            low = max(z + 3.3, 0.0)
            u = z - low * low * (0.0445 + 0.0022 * low)
        for _ in range(2):
            grown = math.exp(u)
            inverse = 1 / (1 + grown)
            newton, bend = (u + grown - z) * inverse, grown * inverse
            u -= newton * (1 - newton * bend / 2) / (1 - newton * bend * (1 - newton / 6))
        damping = 1 / (1 + z - u)
        deviation = u - log_rate - mean
        by_mean = by_mean * damping - 1
        by_persistence *= damping
        by_rate = (by_rate + count - (z - u) / rate) * damping
    return total, slope_mean, slope_persistence, slope_rate


def gradient_row(length: int) -> list[object]:
    y = poisson_counts(1, length)[0]
    on_device, point = jax.device_put(y), np.array([0.0, 0.98, 0.1])

    @jax.jit
    @jax.value_and_grad
    def ours(values: jax.Array, y: jax.Array) -> jax.Array:
        return sf.filter(sf.ScoreFilter(POISSON.density, None, *values), y).log_likelihood

    mine, peer = side_by_side(
        lambda: ours(point, on_device), lambda: poisson_by_hand(y, *point), repeats=200
    )
    np.testing.assert_allclose(np.append(*ours(point, on_device)), poisson_by_hand(y, *point), 1e-8)
    work = f"Poisson implicit log-likelihood and gradient, T = {length}"
    return [work, 1e3 * mine.warm, "Numba", 1e3 * peer.warm, peer.warm / mine.warm, mine.compile]


def volatility_rows() -> list[list[object]]:
    returns = index_returns()[0]
    rows = []
    for update in (sf.Implicit(), sf.Explicit()):
        model = sf.ScoreFilter(sf.densities.StudentT("scale"), update)
        mine, peer = side_by_side(
            lambda model=model: sf.fit(model, returns).std_errors,
            lambda: arch_model(returns, vol="EGARCH", dist="t").fit(disp="off").std_err,
            repeats=60,
        )
        assert sf.fit(model, returns).converged
        work = f"Student-t volatility fit with errors, S&P 500, {type(update).__name__.lower()}"
        ratio = peer.warm / mine.warm
        rows.append([work, 1e3 * mine.warm, "arch EGARCH-t", 1e3 * peer.warm, ratio, mine.compile])
    return rows


def main() -> None:
    header = ["work", "ours, ms", "peer", "peer, ms", "times faster", "compile, s"]
    rows = [gradient_row(5000), gradient_row(100_000), *volatility_rows()]
    print_table("Score-driven filters", header, rows)


if __name__ == "__main__":
    main()
