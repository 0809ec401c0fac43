"""A user's functions may close over traced values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import scorefilt_jax as sf

Y = np.random.default_rng(0).normal(size=20)


def expectile(level, update):
    def log_density(y, q):
        return -jnp.where(y > q, level, 1 - level) * (y - q) ** 2

    density = sf.densities.Custom(log_density, {"q": "real"})
    return sf.log_likelihood(sf.ScoreFilter(density, update, 0.0, 0.9, 0.5), Y)


def expectile_by_hand(level, implicit):
    state = total = 0.0
    for y in Y:
        state *= 0.9
        weight = level if y > state else 1 - level
        total -= weight * (y - state) ** 2
        state += weight / (1 + implicit * weight) * (y - state)
    return total


def autoregression(persistence):
    def build(values, x):
        return sf.kalman.System(
            transition=persistence,
            state_covariance=values["noise"],
            observation=1.0,
            observation_covariance=1.0,
            initial_mean=0.0,
            initial_covariance=values["noise"] / (1 - persistence**2),
        )

    return sf.log_likelihood(sf.kalman.LinearGaussian(build, {"noise": 0.5}), Y)


def autoregression_by_hand(persistence):
    lags = np.abs(np.subtract.outer(np.arange(len(Y)), np.arange(len(Y))))
    covariance = 0.5 * persistence**lags / (1 - persistence**2) + np.eye(len(Y))
    return stats.multivariate_normal.logpdf(Y, cov=covariance)


CASES = {
    "implicit": (lambda v: expectile(v, sf.Implicit()), lambda v: expectile_by_hand(v, True)),
    "explicit": (lambda v: expectile(v, sf.Explicit()), lambda v: expectile_by_hand(v, False)),
    "build": (autoregression, autoregression_by_hand),
    "smooth proximal": (
        lambda v: sf.solvers.proximal(lambda x, _: -v * (x - 1) ** 2, None, 0.0, 0.5),
        lambda v: v / (1 + v),
    ),
    "proximal on a corner": (
        lambda v: sf.solvers.proximal(lambda x, _: -jnp.abs(x - v**2), None, 0.0, 1.0),
        lambda v: v**2,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_closure_works_under_grad_jit_and_vmap(case):
    function, by_hand = CASES[case]
    slope = (by_hand(0.8 + 1e-6) - by_hand(0.8 - 1e-6)) / 2e-6
    assert jax.grad(function)(0.8) == pytest.approx(slope)
    assert jax.jit(jax.grad(function))(0.8) == pytest.approx(slope)
    np.testing.assert_allclose(
        jax.vmap(function)(np.array([0.3, 0.8])), [*map(by_hand, (0.3, 0.8))]
    )
