"""Forecasts and refits of robust fits."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import scorefilt_jax as sf
from scorefilt_jax.densities.gaussian_mixture import GaussianMixture
from scorefilt_jax.forecasting import bootstrap, rolling

LEVEL = sf.kalman.LocalLevel()


def series(seed, n=200):
    rng = np.random.default_rng(seed)
    return np.cumsum(rng.normal(0, 0.3, n)) + rng.normal(size=n)


def test_a_mixture_matches_integrals_of_its_density():
    means, deviations, weights = np.array([0.0, 6.0]), np.array([1.0, 2.0]), np.array([0.7, 0.3])
    values = {"mean": means[None], "variance": deviations[None] ** 2, "weight": weights[None]}
    mixture, parts = (
        GaussianMixture(np.ones(1, bool), values, None, []),
        stats.norm(means, deviations),
    )
    y, limit = np.array([2.0]), mixture.quantile(0.9).item()
    assert parts.cdf(limit) @ weights == pytest.approx(0.9)
    assert mixture.tail(y, 1).item() == pytest.approx(parts.sf(2.0) @ weights)
    beyond = integrate.quad(lambda z: z * parts.pdf(z) @ weights, limit, 40)[0] / 0.1
    assert mixture.shortfall(0.1, 1).item() == pytest.approx(beyond)
    score = integrate.quad(lambda z: (parts.cdf(z) @ weights - (z > 2)) ** 2, -20, 40, points=[2])
    assert mixture.crps(y).item() == pytest.approx(score[0])

    def quantile(move):
        moved = values | {"mean": values["mean"] + move * np.array([1.0, 3.0])}
        return GaussianMixture(np.ones(1, bool), moved, None, []).quantile(0.7)[0]

    assert jax.grad(quantile)(0.0) == pytest.approx((quantile(1e-5) - quantile(-1e-5)) / 2e-5, 1e-5)


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_a_shift_in_the_last_rows_gets_both_stories(count):
    for seed in range(6):
        y = series(seed)
        old = y[-count - 6 : -count].mean()
        y[-count:] += 15
        ahead = sf.forecast(sf.robust.fit(LEVEL, y), 2)
        assert np.all(ahead.upper > old + 11)
        assert count > 2 or ahead.lower[0] < old
        assert count > 1 or abs(ahead.median[0] - old) < 2
    assert ahead.paths[:, 0].mean() == pytest.approx(ahead.mean[0], abs=0.25)


def test_last_rows_that_disagree_or_may_not_break_are_only_outliers():
    y = series(0)
    y[-2:] += 15
    fit = sf.robust.fit(LEVEL, y, breaks=False)
    plain = sf.forecast(fit.model, y=np.where(fit.outliers, np.nan, y))
    at_estimates = sf.forecast(fit, parameter_uncertainty=False)
    np.testing.assert_allclose(at_estimates.interval(0.9), plain.interval(0.9))
    y[-2] -= 30
    assert sf.forecast(sf.robust.fit(LEVEL, y)).lower[0] > plain.lower[0] - 1


def test_a_forecast_keeps_the_last_scale():
    y = series(1) * np.geomspace(1, 30, 200)
    fit = sf.robust.fit(LEVEL, y)
    lower, upper = sf.forecast(fit).interval(0.9)
    assert (upper - lower)[0] / 3.29 == pytest.approx(30 * 1.16, rel=0.4)
    assert 0.85 < np.nanstd(sf.forecasting.predictive(fit).quantile_residuals()) < 1.1


@pytest.mark.parametrize("every", [1, 4])
def test_rolling_predictions_are_the_forecasts_of_robust_fits_to_earlier_rows(every):
    y = series(2, 160)
    y[[20, 80, 153]] += 12
    rolled = rolling(LEVEL, y, window=150, refit_every=every, robust=True)
    for row in (150, 154, 157):
        first = (row - 150) // every * every
        fit = sf.robust.fit(LEVEL, y[first : first + 150])
        fit = fit if row == first + 150 else sf.resume(fit, y[first + 150 : row])
        for probability in (0.5, 0.97):
            expected = sf.forecast(fit, parameter_uncertainty=False).quantile(probability)[0]
            assert rolled.predictive.quantile(probability)[row - 150] == pytest.approx(expected)


@pytest.mark.parametrize("method", ["parametric", "block"])
def test_the_bootstrap_of_a_robust_fit_is_not_swayed_by_its_outliers(method):
    y = series(3)
    y[5::12] += 15
    fit = sf.robust.fit(LEVEL, y)
    found, name = bootstrap(fit, 60, method=method), "observation_variance"
    assert found.converged.all()
    assert np.mean(found.estimates[name]) == pytest.approx(fit.parameters[name], rel=0.1)
    assert found.std_errors[name] == pytest.approx(fit.std_errors[name], rel=0.35)


def test_a_robust_score_filter_is_forecast_rolled_and_drawn_without_its_outliers():
    model = sf.ScoreFilter(sf.densities.Poisson())
    y = np.random.default_rng(0).poisson(np.exp(2 + np.sin(np.arange(200) / 9))).astype(float)
    y[[60, 196, 199]] = 500
    fit = sf.robust.fit(model, y)
    kept = np.where(y == 500, np.nan, y)
    assert sf.forecast(fit).mean == pytest.approx(sf.forecast(fit.model, y=kept).mean)
    assert np.all(rolling(model, y, window=195, robust=True).predictive.mean() < 20)
    drawn, told = (bootstrap(f, 5).estimates["persistence"] for f in (fit, sf.fit(model, kept)))
    np.testing.assert_allclose(drawn, told, atol=0.01)
    assert np.isfinite(fit.sandwich_std_errors["persistence"])
    assert sf.plots.robust_fit(fit).axes[0].lines[-1].get_xdata().tolist() == [60, 196, 199]
