"""Every filter has the same init, step and predictive."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import scorefilt_jax as sf
from scorefilt_jax import densities, kalman
from scorefilt_jax.bellman import BellmanFilter
from scorefilt_jax.robust import Mahalanobis, OnlineFilter
from tests.checks import compilations, differences
from tests.own_models import Constant, Smoothing

N, HALF = 14, 8
RANDOM = np.random.default_rng(0)
PLANE, INPUTS = RANDOM.normal(size=(N, 2)).cumsum(axis=0), RANDOM.normal(size=(N, 2))
COUNTS, GAPS = RANDOM.poisson(3, N).astype(float), RANDOM.uniform(0.5, 2, N)
PLANE[3] = PLANE[6, 1] = COUNTS[3] = np.nan
PLANE[10] += 9
CASES = {
    "score": (
        sf.ScoreFilter(densities.Poisson(), mean=1.0, coefficients=[0.2, 0.1]),
        COUNTS,
        INPUTS,
    ),
    "moving": (sf.ScoreFilter(densities.Normal(), regressors="moving"), PLANE[:, 0], INPUTS),
    # Its first row has no transition before it, and a diffuse forecast.
    "kalman": (kalman.CTCRW(), PLANE, GAPS),
    "kalman with a prior": (kalman.DCRW(initial_mean=np.ones(4)), PLANE, None),
    "bellman": (BellmanFilter(densities.Poisson(), 1.0), COUNTS, None),
    "bellman regression": (
        BellmanFilter(densities.Normal(), initial_covariance=2.0),
        COUNTS,
        INPUTS,
    ),
    "online": (OnlineFilter(kalman.CTCRW(), Mahalanobis(3.0)), PLANE, GAPS),
    "own": (Smoothing(), PLANE[:, 0], None),
}
every_filter = pytest.mark.parametrize(("model", "y", "x"), CASES.values(), ids=CASES)


def at(x, which):
    return None if x is None else x[which]


def scanned(model, state, y, x):
    def advance(state, row):
        quantile = model.predictive(state, row[1]).quantile(0.9)
        state, record = model.step(state, *row)
        return state, (record, quantile)

    return jax.lax.scan(advance, state, (y, x))


@every_filter
def test_steps_give_what_the_whole_series_does(model, y, x):
    whole = sf.filter(model, y, x)
    last, (rows, quantiles) = jax.jit(scanned)(model, model.init(at(x, 0)), y, x)
    assert_allclose(rows.predicted, whole.predicted, atol=1e-9)
    assert_allclose(rows.filtered, whole.filtered, atol=1e-9)
    assert_allclose(rows.log_density, whole.log_densities, atol=1e-9)
    assert_allclose(quantiles, sf.forecasting.predictive(model, y, x).quantile(0.9), atol=1e-7)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-9), last, whole.state)


@every_filter
def test_a_stream_goes_on_from_a_filtered_series(model, y, x):
    whole, early = sf.filter(model, y, x), sf.filter(model, y[:HALF], at(x, slice(HALF)))
    ahead = sf.forecast(model, y=y[:HALF], x=at(x, slice(HALF)), future_x=at(x, [HALF]))
    assert_allclose(model.predictive(early.state, at(x, HALF)).mean(), ahead.mean[0], atol=1e-7)
    state, row = model.step(early.state, y[HALF].tolist(), at(x, HALF))
    with compilations() as events:
        for t in range(HALF + 1, N):
            state, row = model.step(state, y[t].tolist(), at(x, t))
    assert not events
    assert_allclose(row.filtered, whole.filtered[-1], atol=1e-9)


@pytest.mark.parametrize(
    "model",
    [
        sf.ScoreFilter(densities.Poisson()),
        kalman.LocalLevel(),
        BellmanFilter(densities.Poisson()),
        OnlineFilter(kalman.LocalLevel(), Mahalanobis(3.0)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_steps_have_derivatives_and_batches(model):
    name = next(iter(model.parameters()))

    def moved(shift):
        return model.with_parameters({name: model.parameters()[name] + shift[0]})

    def total(shift):
        return jax.lax.scan(moved(shift).step, moved(shift).init(), COUNTS)[1].log_density.sum()

    def reference(shift):
        return sf.filter(moved(shift), COUNTS).log_likelihood

    shifts = np.array([[0.0], [0.1]])
    slopes = jax.jit(jax.vmap(jax.grad(total)))(shifts)
    assert_allclose(slopes, [differences(reference, shift) for shift in shifts], rtol=1e-5)


def test_a_prediction_is_the_distribution_of_its_row():
    model = kalman.LocalLevel(0.5, 2.0)
    assert np.isnan(model.predictive(model.init()).quantile(0.5))
    prediction = model.predictive(model.step(None, 3.0)[0])
    exact = stats.norm(3.0, 4.5**0.5)
    assert prediction.cdf(1.0) == pytest.approx(exact.cdf(1.0))
    draws = jax.vmap(prediction.sample)(jax.random.split(jax.random.key(0), 2000))
    assert stats.kstest(draws, exact.cdf).pvalue > 0.01
    counts = sf.ScoreFilter(densities.Poisson(), mean=1.0)
    assert counts.predictive(counts.init()).cdf(2) == pytest.approx(stats.poisson.cdf(2, np.e))


def test_misuse_of_a_state_or_a_prediction_is_named():
    model = kalman.LocalLevel()
    with pytest.raises(ValueError, match="sized for the data"):
        model.step(model.init(), [1.0, 2.0])
    with pytest.raises(ValueError, match="stacked predictions"):
        sf.forecasting.DensityPrediction(densities.Poisson(), np.zeros(3)).mean()


def test_a_model_with_the_protocol_alone_is_simulated_fitted_and_forecast():
    y = np.asarray(sf.simulate(Smoothing(), 400, key=0).y)
    fit = sf.fit(Smoothing(0.7, 1.0), y)
    gain, variance = fit.parameters["gain"], fit.parameters["variance"]
    assert (gain, variance) == pytest.approx((0.4, 2.0), rel=0.2)
    level = gain * np.sum(y[::-1] * (1 - gain) ** np.arange(400))
    spread = np.sqrt(variance * (1 + gain**2 * np.arange(4)))
    forecast = sf.forecast(fit, 4)
    assert_allclose(forecast.mean, level, atol=0.03)
    assert_allclose(forecast.upper, stats.norm.ppf(0.95, level, spread), atol=0.04)


def test_a_model_without_the_protocol_is_fitted_but_not_forecast():
    fit = sf.fit(Constant(), COUNTS)
    assert_allclose(sf.filter(fit.model, COUNTS).filtered, np.nanmean(COUNTS), rtol=1e-6)
    with pytest.raises(TypeError, match="Constant must define init, step and predictive"):
        sf.forecast(fit)


def test_an_online_forecast_passes_over_a_last_outlier():
    model, y = kalman.LocalLevel(0.3, 2.0), np.append(PLANE[:9, 0], 80.0)
    expected = sf.forecast(model, 3, y=np.where(y > 50, np.nan, y))
    online = OnlineFilter(model, sf.robust.Threshold(5.0))
    assert_allclose(sf.forecast(online, 3, y=y).upper, expected.upper)


def test_an_online_filter_runs_inside_jit_on_concrete_values():
    online = OnlineFilter(kalman.LocalLevel(0.1, 0.3), Mahalanobis(3.0))

    def filtered():
        return sf.filter(online, COUNTS).filtered

    assert_allclose(jax.jit(filtered)(), filtered())


def test_the_forecast_error_is_that_of_the_predictions():
    for model, y in ((kalman.LocalLevel(), PLANE[:, 0]), (Smoothing(), PLANE[:, 0])):
        errors = y - sf.forecasting.predictive(model, y).mean()
        loss = jax.jit(sf.losses.ForecastError())(model, sf.losses.Series(y))
        assert loss == pytest.approx(np.nanmean(errors**2))
