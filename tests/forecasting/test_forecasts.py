import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import scorefilt_jax as sf
from scorefilt_jax import densities, kalman
from scorefilt_jax.forecasting import simulated

N, STEPS = 60, 4
NOISE = np.random.default_rng(0).normal(size=(N, 3))
DATES = pd.date_range("2020-01-31", periods=N + STEPS, freq="ME")
Z = stats.norm.ppf(0.95)


def volatility(df):
    return sf.ScoreFilter(
        densities.StudentT(location=0.05, df=df), sf.Explicit(), learning_rate=0.05
    )


def test_a_local_level_matches_its_closed_form_and_keeps_its_labels():
    model, y = kalman.LocalLevel(0.3, 2.0), pd.Series(NOISE[:, 0].cumsum(), DATES[:N])
    forecast, last = sf.forecast(model, STEPS, y=y), sf.filter(model, y).last
    spread = np.sqrt(last.covariance[0, 0] + 0.3 * np.arange(1, STEPS + 1) + 2.0)
    np.testing.assert_allclose(forecast.mean, last.mean[0])
    np.testing.assert_allclose(forecast.upper, last.mean[0] + Z * spread)
    assert forecast.table().index.equals(DATES[N:])
    assert forecast.paths.shape == (10_000, STEPS)
    np.testing.assert_allclose(forecast.paths.std(axis=0), spread, rtol=0.03)
    with pytest.raises(ValueError, match="too few observed"):
        sf.forecast(model, STEPS, y=y * np.nan)


def test_a_robust_forecast_ignores_a_flagged_last_row():
    model, y = kalman.LocalLevel(0.3, 2.0), np.append(NOISE[1:, 0], 50.0)
    fit = sf.robust.fit(model, y, method="oracle", outliers=y > 40, fixed=model.parameters())
    expected = sf.forecast(model, STEPS, y=np.where(y > 40, np.nan, y))
    np.testing.assert_allclose(sf.forecast(fit, STEPS).table(), expected.table())
    assert np.isnan(sf.forecasting.predictive(fit).pit()[-1])
    with pytest.raises(ValueError, match="did not converge"):
        sf.forecast(dataclasses.replace(fit, status=sf.Status.STALLED))


def test_a_gaussian_score_filter_is_exact_at_every_step():
    model = sf.ScoreFilter(densities.Normal(variance=2.0), mean=1.0, learning_rate=3.0)
    forecast, last = sf.forecast(model, STEPS, y=NOISE[:, 0]), sf.filter(model, NOISE[:, 0])
    decay = 0.9 ** np.arange(1, STEPS + 1)
    variance = 2.0 * (1 + np.cumsum(np.append(0, (decay[:-1] * 3 / 5) ** 2)))
    np.testing.assert_allclose(forecast.mean, 1 + decay * (last.filtered[-1] - 1))
    np.testing.assert_allclose(forecast.upper - forecast.mean, Z * np.sqrt(variance))
    np.testing.assert_allclose(forecast.paths.var(axis=0), variance, rtol=0.05)


def test_a_gaussian_bellman_model_agrees_with_the_kalman_filter():
    model = sf.bellman.BellmanFilter(
        densities.Normal(variance=0.01), 2.0, 0.8, 0.5, estimate="mode"
    )
    forecast, mean, variance, exact = sf.forecast(model, STEPS, y=NOISE[:, 0]), 2.0, 1.0, []
    for y in [*NOISE[:, 0], *[None] * STEPS]:
        exact.append(stats.norm.ppf(0.95, mean, np.sqrt(variance + 0.01)))
        if y is not None:
            gain = variance / (variance + 0.01)
            mean, variance = mean + gain * (y - mean), (1 - gain) * variance
        mean, variance = 2 + 0.8 * (mean - 2), 0.64 * variance + 0.5
    np.testing.assert_allclose(forecast.upper, exact[N:], atol=1e-4)
    np.testing.assert_allclose(np.quantile(forecast.paths, 0.95, axis=0), exact[N:], atol=0.08)


def test_volatility_has_an_exact_first_step_and_a_centre_free_of_noise():
    model, y = volatility(5.0), NOISE[:, 0]
    forecast, scale = sf.forecast(model, STEPS, y=y), np.exp(0.9 * sf.filter(model, y).filtered[-1])
    assert forecast.lower[0] == pytest.approx(stats.t.ppf(0.05, 5, 0.05, scale))
    np.testing.assert_allclose([forecast.mean, forecast.median], 0.05, rtol=1e-12)
    np.testing.assert_array_equal(forecast.mean_error, 0)
    assert forecast.parameter("scale").mean[0] == pytest.approx(scale)
    np.testing.assert_array_equal(forecast.paths, sf.forecast(model, STEPS, y=y).paths)
    assert np.any(forecast.lower != sf.forecast(model, STEPS, y=y, key=1).lower)
    # The raw quantiles of the paths are about five times as lopsided.
    np.testing.assert_allclose(forecast.upper - 0.05, 0.05 - forecast.lower, rtol=0.01)


def test_no_mean_is_reported_where_there_is_none():
    forecast = sf.forecast(volatility(0.9), STEPS, y=NOISE[:, 0])
    assert np.isnan(forecast.mean).all()
    assert np.isfinite([forecast.lower, forecast.median]).all()
    assert "no mean" in forecast.summary()
    generator = np.random.default_rng(0)
    assert not simulated.settles(generator.standard_cauchy((10_000, 1, 50))).any()
    assert simulated.settles(generator.standard_t(3, (10_000, 1, 50))).all()


def test_paths_that_diverge_widen_the_interval_and_warn():
    model = sf.ScoreFilter(densities.Normal("variance"), sf.Explicit(), learning_rate=3000.0)
    with pytest.warns(RuntimeWarning, match="paths diverged"):
        forecast = sf.forecast(model, STEPS, y=np.ones(N))
    assert np.isnan(forecast.mean[-1])
    assert forecast.upper[-1] == np.inf


@pytest.fixture(scope="module")
def regression():
    model = sf.ScoreFilter(densities.Poisson(), sf.Explicit(), 1.0, coefficients=[0.5, -0.2])
    x = pd.DataFrame(NOISE[:, 1:], DATES[:N], ["price", "rain"])
    y = pd.Series(np.floor(np.exp(1 + NOISE[:, 0] / 2)), DATES[:N])
    future = pd.DataFrame({"rain": [0.0, 1, 0, 1], "price": [2.0, 0, 0, 1]}, DATES[N:])
    return model, y, x, future


def test_future_regressors_are_matched_by_name(regression):
    model, y, x, future = regression
    forecast = sf.forecast(model, STEPS, y=y, x=x, future_x=future)
    deviation = sf.filter(model, y, x).filtered.iloc[-1] - 1 - x.iloc[-1] @ [0.5, -0.2]
    first = np.exp(1 + 0.5 * 2 + 0.9 * deviation)
    assert forecast.mean.iloc[0] == pytest.approx(first)
    assert forecast.upper.iloc[0] == stats.poisson.ppf(0.95, first)
    np.testing.assert_allclose(forecast.mean, forecast.paths.mean(axis=0), rtol=0.03)
    assert forecast.mean.index.equals(DATES[N:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: None, r"inputs x \(price, rain\).*future_x with 4 rows"),
        (lambda x: x[:3], "future_x has 3 rows, but 4 are needed"),
        (lambda x: x[["rain"]], "no column 'price'"),
        (lambda x: x.to_numpy()[:, :1], r"must have shape \(4, 2\)"),
        (lambda x: x.replace(2.0, np.nan), "future_x at row 0, column 'price'"),
        (lambda x: x.set_axis(DATES[:STEPS]), "must go on from the end of y"),
        (lambda x: x.shift(1, DATES.freq), "future_x has no row for"),
    ],
)
def test_bad_future_regressors_are_named(regression, change, message):
    model, y, x, future = regression
    with pytest.raises(ValueError, match=message):
        sf.forecast(model, STEPS, y=y, x=x, future_x=change(future))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": None}, "holds no data"),
        ({"horizon": 0}, "horizon"),
        ({"horizon": NOISE[:, 0]}, "goes in y"),
        ({"level": 90}, "between 0 and 1"),
        ({"future_x": [1.0]}, "no inputs"),
        ({"index": [1, 2]}, "2 labels"),
        ({"horizon": STEPS, "paths": 10**7 + 1}, "paths"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        sf.forecast(volatility(5.0), **{"y": NOISE[:, 0]} | options)
