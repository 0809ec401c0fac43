"""The mixture filter, against sums and integrals worked out in full."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import scorefilt_jax as sf
from scorefilt_jax.robust import mixture


@pytest.mark.parametrize("p", [2, 5])
def test_the_ring_term_is_the_mean_over_a_sphere(p):
    def mean(pull):
        return integrate.quad(
            lambda angle: np.exp(pull * (np.cos(angle) - 1)) * np.sin(angle) ** (p - 2), 0, np.pi
        )[0]

    pulls = np.array([0.01, 1, 4, 30, 300])
    exact = [pull + np.log(mean(pull) / mean(0)) for pull in pulls]
    ours = jax.jit(mixture.ring_term, static_argnums=1)(pulls, p)
    np.testing.assert_allclose(ours, exact, atol=0.005)


def test_a_row_gets_the_exact_density_and_passes_on_the_exact_moments():
    """In one dimension a ring is two points, so the noise is three Gaussians."""
    weights, means, variances = np.array([[0.3, 0.35, 0.35], [-1, -1.5, 2.5], [0.2, 0.7, 0.7]])
    y, level, spread, deviance, odds = np.array([[1.4], [-0.3]]), 0.1, 1.5, 0.0, []
    for value in y[:, 0]:
        parts = weights * stats.norm.pdf(value, level + means, np.sqrt(spread + variances))
        deviance -= 2 * np.log(parts.sum()) + np.log(2 * np.pi)
        odds.append(np.log(parts[1:].sum() / parts[0]))
        chances, gains = parts / parts.sum(), spread / (spread + variances)
        levels = level + gains * (value - level - means)
        level = chances @ levels
        spread = chances @ ((1 - gains) * spread + (levels - level) ** 2) + 0.5 * 0.4 + 2 * 0.1

    @jax.jit
    def run():
        system = sf.kalman.System(1, 0.4, 1, 1, initial_mean=0.1, initial_covariance=1.5)
        ones = np.ones((2, 1, 1))
        series = mixture.Series(y, ones, ones[:, 0], system, 0 * ones, np.array([[0.1]]))
        noise = np.log([0.3, 0.7]), [[-1], [0.5]], [[[0.2]], [[0.7]]], [[4.0]], [0.5, 2]
        return mixture.run(series, mixture.Mixture(*map(np.array, noise)))

    np.testing.assert_allclose(np.hstack(run()), [deviance, *odds], atol=0.01)
