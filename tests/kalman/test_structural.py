import jax
import numpy as np
import pytest
import statsmodels.api as sm

import scorefilt_jax as sf
from scorefilt_jax._core.constraints import Stationary
from scorefilt_jax.kalman import Autoregression, LocalLinearTrend, Regression, Seasonal

RNG = np.random.default_rng(0)
N = 80
X = RNG.normal(size=(N, 2))
Y = RNG.normal(size=N).cumsum() + np.tile([3.0, -1, 0, -2], N // 4) + RNG.normal(size=N)
Y[[1, 30, 31]] = np.nan


def components(y, level, **options):
    return sm.tsa.UnobservedComponents(y, level, use_exact_diffuse=True, **options)


def moving_regression(y):
    peer = sm.tsa.statespace.MLEModel(y, k_states=3, initialization="diffuse")
    peer["design"] = sm.add_constant(X).T[None]
    peer["transition"] = peer["selection"] = np.eye(3)
    peer["state_cov"], peer["obs_cov"] = np.diag([0.5, 0.1, 0.0]), [[2.0]]
    return peer


CASES = {
    "trend": (LocalLinearTrend(0.5, 0.1, 2.0), None, components(Y, "lltrend"), [2.0, 0.5, 0.1]),
    "seasonal with a slope": (
        Seasonal(4, 0.5, 0.2, 2.0, slope_variance=0.1),
        None,
        components(Y, "lltrend", seasonal=4),
        [2.0, 0.5, 0.1, 0.2],
    ),
    "AR plus noise": (
        Autoregression(2, (0.9, -0.3), mean=2.0, state_variance=1.5, observation_variance=0.7),
        None,
        sm.tsa.SARIMAX(Y, np.ones(N), order=(2, 0, 0), measurement_error=True),
        [2.0, 0.9, -0.3, 0.7, 1.5],
    ),
    "regression": (Regression((0.5, 0.1, 0.0), 2.0), X, moving_regression(Y), []),
}


@pytest.mark.parametrize("name", CASES)
def test_likelihood_matches_statsmodels(name):
    model, x, peer, values = CASES[name]
    peer.ssm.tolerance = 0
    expected = peer.filter(values, return_ssm=True).llf_obs.sum()
    np.testing.assert_allclose(sf.log_likelihood(model, Y, x), expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", CASES)
def test_starts_follow_the_units_of_the_data(name):
    model, _, x = CASES[name][0].prepare(Y, CASES[name][1])
    starts = jax.jit(lambda y, x: model.starts(y, x, frozenset()))
    plain, scaled = starts(Y, x), starts(1e6 * Y + 1e8, None if x is None else x * [1e3, 1e-3])
    back = {
        "mean": lambda value: (value - 1e8) / 1e6,
        "coefficients": lambda value: value,
        "coefficient_variance": lambda value: value * [1e-12, 1e-6, 1e-18],
    }
    for key, value in scaled.items():
        value = back.get(key, lambda value: value / 1e12)(np.asarray(value))
        np.testing.assert_allclose(value, plain[key], rtol=1e-6)


def test_several_series_are_separate_blocks_or_share_one():
    one = Seasonal(3, 0.5, 0.2, 2.0).system()
    own = Seasonal(3, (0.5, 1.0), (0.2, 0.4), 2.0).system()
    shared = Seasonal(3, 0.5, 0.2, (2.0, 3.0), shared=True).system()
    np.testing.assert_array_equal(one.transition, [[1, 0, 0], [0, -1, -1], [0, 1, 0]])
    np.testing.assert_array_equal(own.transition, np.kron(np.eye(2), one.transition))
    np.testing.assert_array_equal(np.diag(own.state_covariance), [0.5, 0.2, 0, 1.0, 0.4, 0])
    np.testing.assert_array_equal(own.observation, np.kron(np.eye(2), [1, 1, 0]))
    np.testing.assert_array_equal(shared.observation, [[1, 1, 0], [1, 1, 0]])
    np.testing.assert_array_equal(shared.state_covariance, one.state_covariance)


def test_autoregression_reaches_the_maximum_of_statsmodels_in_any_units():
    peer = sm.tsa.ARIMA(Y, order=(2, 0, 0)).fit()
    fit = sf.fit(Autoregression(2), 1e4 * Y + 1e6)
    assert fit.converged
    assert fit.log_likelihood + (N - 3) * np.log(1e4) == pytest.approx(peer.llf, abs=1e-4)
    np.testing.assert_allclose(fit.model.coefficients, peer.arparams, atol=1e-3)


def test_every_free_vector_gives_stationary_coefficients():
    rule, free = Stationary(), np.random.default_rng(1).normal(size=(50, 4))
    values = jax.jit(jax.vmap(rule.constrain))(free)
    assert all(rule.violation(value) is None for value in np.asarray(values))
    np.testing.assert_allclose(jax.jit(jax.vmap(rule.unconstrain))(values), free, atol=1e-8)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Seasonal(1), "period must be"),
        (lambda: Seasonal(4, slope_variance=-1.0), "slope_variance must be"),
        (lambda: Autoregression(coefficients=(0.6, 0.5)), "stationary"),
        (lambda: Autoregression(3, (0.1, 0.1)), "2 coefficients"),
        (lambda: sf.fit(Seasonal(4), np.where(np.arange(N) % 4 == 2, np.nan, Y)), "season 2"),
        (lambda: sf.fit(Regression(), Y), "needs x"),
        (lambda: sf.fit(Regression(), Y, sm.add_constant(X[:, 0])), "intercept=False"),
        (lambda: sf.fit(LocalLinearTrend(), Y, X), "no inputs"),
    ],
)
def test_bad_input_is_named(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()
