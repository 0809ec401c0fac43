"""Means that have a closed form are exact, and others are withheld only when they must be."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import scorefilt_jax as sf
from scorefilt_jax import densities
from scorefilt_jax.forecasting import simulated

NOISE = np.random.default_rng(0).normal(size=(60, 2))
Y, STEPS = NOISE[:, 0], 16
GARCH = densities.Normal("variance", link="identity")


def reverting(first, level, persistence, steps=STEPS):
    return level + persistence ** np.arange(steps) * (first - level)


def test_a_garch_variance_is_exact_however_heavy_its_tail():
    model = sf.ScoreFilter(GARCH, sf.Explicit(1), 2.0, 0.99, 0.5)
    forecast = sf.forecast(model, 64, y=Y, paths=1000)
    variance = forecast.parameter("variance")
    assert not simulated.settles(variance.paths)[-1]
    np.testing.assert_allclose(variance.mean, reverting(variance.paths[0, 0], 2, 0.99, 64), 1e-12)
    np.testing.assert_array_equal([variance.mean_error, forecast.mean], 0)
    np.testing.assert_allclose(variance.cumulative().mean, np.cumsum(variance.mean))
    assert not forecast.notes


@pytest.mark.parametrize("df", [2.3, 8.0])
def test_gjr_with_skewed_errors_gains_persistence_from_its_falls(df):
    errors = densities.HansenSkewT("variance", link="identity", skew=-0.4, df=df)
    rate, leverage = 0.1, 0.6

    def variances(persistence):
        model = sf.ScoreFilter(
            errors, sf.Explicit(1, GARCH), 2.0, persistence, rate, leverage=leverage
        )
        return sf.forecast(model, STEPS, y=Y, paths=100).parameter("variance").mean

    law = errors.distribution(errors.at(np.float64(1.0)))
    falls = 2 * integrate.quad(lambda z: z * law.cdf(-z), 0, np.inf)[0]
    total = 0.9 + leverage * rate * (2 * falls - 1)
    found = variances(0.9)
    np.testing.assert_allclose(found, reverting(found[0], 0.2 / (1 - total), total), 1e-5)
    if df > 4:
        slope = (variances(0.9 + 1e-6) - variances(0.9 - 1e-6)) / 2e-6
        np.testing.assert_allclose(jax.jit(jax.jacrev(variances))(0.9), slope, 1e-5)


@pytest.mark.parametrize(
    ("density", "y", "factor"),
    [
        (densities.Poisson(link="identity"), np.round(3 * Y**2), 1.0),
        (densities.Gamma(link="identity", shape=0.5), Y**2, 0.5),
    ],
    ids=["INGARCH", "ACD"],
)
def test_a_mean_that_is_linear_in_the_state_follows_lags_and_regressors(density, y, factor):
    x, ahead = NOISE[:, 1] ** 2, np.arange(STEPS) % 3
    model = sf.ScoreFilter(
        density, sf.Explicit(1), 3.0, [0.5, 0.3], 0.4, lags=(1, 2), coefficients=[0.5]
    )
    forecast = sf.forecast(model, STEPS, y=y, x=x, future_x=ahead, paths=500)
    deviations = list(np.asarray(sf.filter(model, y, x).filtered) - 3 - 0.5 * x)
    for _ in range(STEPS):
        deviations.append(0.5 * deviations[-1] + 0.3 * deviations[-2])
    np.testing.assert_allclose(forecast.mean, factor * (3 + 0.5 * ahead + deviations[60:]), 1e-10)
    np.testing.assert_array_equal(forecast.mean_error, 0)


def test_a_log_variance_has_the_product_of_its_responses_as_its_mean():
    model = sf.ScoreFilter(densities.Normal("variance"), sf.Explicit(), 0.3, 0.9, 0.9)
    variance = sf.forecast(model, STEPS, y=Y, paths=100).parameter("variance")
    weights = 0.45 * 0.9 ** np.arange(1, STEPS)  # of z² − 1
    factors = np.cumprod(np.append(1, np.exp(-weights) / np.sqrt(1 - 2 * weights)))
    expected = np.exp(reverting(np.log(variance.paths[0, 0]), 0.3, 0.9)) * factors
    np.testing.assert_allclose(variance.mean, expected, 1e-9)
    # This one's mean is infinite, which no closed form may hide.
    wild = sf.forecast(model.with_parameters({"learning_rate": 1.5}), STEPS, y=Y)
    assert np.isnan(wild.parameter("variance").mean[-1])


def test_a_heavy_tail_that_has_a_mean_settles():
    draws = stats.pareto(1.8).rvs((10_000, 1, 50), random_state=0)
    assert simulated.settles(draws).all()
    assert not simulated.settles(draws**1.8).any()


def test_a_negative_variance_is_no_prediction():
    model = sf.ScoreFilter(GARCH, sf.Explicit(1), 1.0, 0.9, 1.5)
    predictions = sf.forecasting.predictive(model, [0.0, 1.0])
    np.testing.assert_array_equal(np.isnan(predictions.value_at_risk()), [False, True])
