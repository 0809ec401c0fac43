"""Risk over several steps, its losses and tests, and the forecasts of a batch."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.regression.linear_model import OLS

import scorefilt_jax as sf
from scorefilt_jax import forecasting
from scorefilt_jax.forecasting import backtest, compare, diebold_mariano, many, rolling

WINDOW, STEPS, LATER = 400, 3, 60
TRUTH = sf.ScoreFilter(sf.densities.Normal(variance=4.0), mean=-1.0, learning_rate=3.0)
MODEL = sf.ScoreFilter(sf.densities.Normal())


@pytest.fixture(scope="module")
def y():
    rows = np.array(sf.simulate(TRUTH, WINDOW + LATER, key=0).y)
    return pd.Series(rows, pd.date_range("2020", periods=len(rows)))


def law_of_sums(model, y):
    """The normal distributions of the running sums of the next rows."""
    mean, persistence, variance = map(
        float, (model.mean, model.persistence, model.density.variance)
    )
    decay, rate = persistence ** np.arange(1, STEPS + 1), float(model.learning_rate)
    centres = mean + decay * (np.asarray(sf.filter(model, y).filtered)[-1] - mean)
    weights = np.cumsum(np.append(1, decay[:-1] * rate / (rate + variance)))
    return stats.norm(np.cumsum(centres), np.sqrt(variance * np.cumsum(weights**2)))


def normal_shortfall(law, level, side=-1):
    return law.mean() + side * law.std() * stats.norm.pdf(stats.norm.ppf(level)) / level


def test_cumulative_risk_matches_that_of_a_gaussian_sum(y):
    law, total = law_of_sums(TRUTH, y), sf.forecast(TRUTH, STEPS, y=y, paths=40_000).cumulative()
    table, close = total.table(0.05), 0.04 * law.std()
    np.testing.assert_allclose(total.mean, law.mean())
    assert np.all(abs(table.value_at_risk - law.ppf(0.05)) < close)
    assert np.all(abs(table.expected_shortfall - normal_shortfall(law, 0.05)) < close)
    assert np.all(
        abs(total.expected_shortfall(0.05, "upper") - normal_shortfall(law, 0.05, 1)) < close
    )
    assert table.expected_shortfall.iloc[0] == pytest.approx(normal_shortfall(law, 0.05)[0])
    assert "5%, in the lower tail" in total.summary(0.05)


def test_cumulative_risk_has_the_derivative_of_its_finite_differences(y):
    def risk(rate):
        model = TRUTH.with_parameters({"learning_rate": rate})
        total = sf.forecast(model, STEPS, y=y.to_numpy()[:40], paths=1000).cumulative()
        return total.value_at_risk(0.05)[-1] + 2 * total.expected_shortfall(0.05)[-1]

    slope = (risk(3 + 1e-6) - risk(3 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(risk))(3.0) == pytest.approx(slope, rel=1e-5)


def test_sums_of_counts_are_counts():
    model = sf.ScoreFilter(sf.densities.Poisson(), sf.Explicit(), np.log(2.0), learning_rate=0.0)
    total = sf.forecast(model, STEPS, y=np.ones(9)).cumulative()
    law, levels = stats.poisson([[2], [4], [6]]), np.linspace(0.9, 1, 2001)[:-1] + 2.5e-5
    np.testing.assert_array_equal(total.value_at_risk(0.1, "upper"), law.ppf(0.9)[:, 0])
    np.testing.assert_allclose(
        total.expected_shortfall(0.1, "upper"), law.ppf(levels).mean(1), 0.02
    )


@pytest.fixture(scope="module")
def summed(y):
    return rolling(MODEL, y, window=WINDOW, refit_every=20, horizon=STEPS, cumulative=True)


def refit(result, place):
    return MODEL.with_parameters({name: rows[place] for name, rows in result.parameters.items()})


def test_rolling_predicts_each_sum_from_the_rows_before_it(y, summed):
    predictions = summed.predictive
    pd.testing.assert_series_equal(predictions.y, y.rolling(STEPS).sum()[WINDOW + STEPS - 1 :])
    laws = [
        law_of_sums(refit(summed, k // 20), y[k // 20 * 20 : WINDOW + k])
        for k in range(LATER - STEPS + 1)
    ]
    law = stats.norm([one.mean()[-1] for one in laws], [one.std()[-1] for one in laws])
    z = (predictions.y - law.mean()) / law.std()
    crps = law.std() * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    for found, expected in [
        (predictions.mean(), law.mean()),
        (predictions.value_at_risk(0.05), law.ppf(0.05)),
        (predictions.value_at_risk(0.05, "upper"), law.isf(0.05)),
        (predictions.expected_shortfall(0.05), normal_shortfall(law, 0.05)),
        (predictions.crps(), crps),
    ]:
        errors = (found - expected) / law.std()
        assert abs(errors).max() < 0.2
        assert abs(errors.mean()) < 0.025
    np.testing.assert_allclose(predictions.pit(), stats.norm.cdf(z), atol=0.04)
    beyond = predictions.y > predictions.value_at_risk(0.3, "upper")
    assert predictions.backtest(0.3, "upper").exceedances == beyond.sum()
    with pytest.raises(ValueError, match="paths=5000 or more"):
        predictions.value_at_risk(0.001)


def test_a_prediction_several_steps_ahead_uses_no_later_row(y, summed):
    changed = y.where(np.arange(len(y)) < WINDOW + 25, 3 * y)
    other = rolling(MODEL, changed, window=WINDOW, refit_every=20, horizon=STEPS, cumulative=True)
    same = other.predictive.value_at_risk() == summed.predictive.value_at_risk()
    np.testing.assert_array_equal(same, np.arange(len(same)) <= 25)


def test_a_gaussian_row_several_steps_ahead_is_exact_and_has_its_own_inputs(y):
    x = np.cos(np.arange(len(y)))
    result = rolling(MODEL, y + x, x, window=WINDOW, refit_every=LATER, horizon=STEPS)
    model = sf.fit(MODEL, (y + x)[:WINDOW], x[:WINDOW]).model
    own = sf.forecast(model, STEPS, y=(y + x)[:-STEPS], x=x[:-STEPS], future_x=x[-STEPS:])
    assert result.predictive.quantile(0.95).iloc[-1] == pytest.approx(own.upper.iloc[-1], abs=1e-3)
    assert result.predictive.y.index[-1] == own.index[-1]


def test_compare_tests_each_loss_against_the_best(y, summed):
    options = {"window": WINDOW, "refit_every": 20, "horizon": STEPS, "cumulative": True}
    rival = rolling(MODEL, y, fixed={"persistence": -0.5, "mean": -4.0}, **options)
    table = compare({"rival": rival, "right": summed}, 0.1, loss="quantile_loss")
    losses = [result.predictive.quantile_loss(0.1) for result in (rival, summed)]
    assert list(table.index) == ["right", "rival"]
    assert table.quantile_loss["rival"] == pytest.approx(losses[0].mean())
    assert table.dm_statistic["rival"] == pytest.approx(diebold_mariano(*losses, STEPS).statistic)
    assert table.dm_statistic["rival"] > 0
    assert compare([rival, summed], benchmark=0).dm_statistic[1] < 0
    single = dataclasses.replace(summed.predictive, cumulative=False)
    with pytest.raises(ValueError, match="differ in their horizon"):
        compare([rival, dataclasses.replace(summed, predictive=single)])
    with pytest.raises(ValueError, match="need a level"):
        compare([rival, summed], loss="joint_loss")


def test_the_losses_are_least_at_the_true_risk():
    y = stats.t(5).ppf((np.arange(20_000) + 0.5) / 20_000)
    limit, shortfall = stats.t(5).ppf(0.05), y[:1000].mean()

    def joint(v, e, unit=1.0, tail="lower"):
        return forecasting.joint_loss(unit * y, unit * v + 0 * y, unit * e + 0 * y, 0.05, tail)

    def pinball(v):
        return forecasting.quantile_loss(y, v + 0 * y, 0.05).mean()

    written = (y <= limit) * (y - limit) / (0.05 * shortfall) + limit / shortfall - 1
    np.testing.assert_allclose(joint(limit, shortfall), written + np.log(-shortfall))
    np.testing.assert_allclose(joint(limit, shortfall, -1.0, "upper"), joint(limit, shortfall))
    for a, b in [(0.95, 1), (1.05, 1), (1, 0.95), (1, 1.05)]:
        assert joint(a * limit, b * shortfall).mean() > joint(limit, shortfall).mean()
    assert pinball(limit) == pytest.approx(-0.05 * shortfall, rel=1e-3)
    assert pinball(limit) < min(pinball(0.95 * limit), pinball(1.05 * limit))
    with pytest.raises(ValueError, match="below zero"):
        joint(limit, -shortfall)


def overlapping(seed, rows, horizon):
    noise = np.random.default_rng(seed).normal(size=rows + horizon - 1)
    return np.convolve(noise, np.ones(horizon) / horizon**0.5, "valid")


def test_diebold_mariano_matches_statsmodels_and_holds_its_size():
    d, n = overlapping(0, 80, 4) + 0.3, 80
    options = {"maxlags": 3, "kernel": "uniform", "use_correction": False}
    plain = OLS(d, np.ones(n)).fit(cov_type="HAC", cov_kwds=options).tvalues[0]
    found = diebold_mariano(d + 5, np.full(n, 5.0), 4)
    assert found.statistic == pytest.approx(plain * np.sqrt((n + 1 - 8 + 12 / n) / n))
    assert diebold_mariano(d, 0 * d).p_value == pytest.approx(stats.ttest_1samp(d, 0).pvalue)
    assert diebold_mariano(d, d).p_value == 1
    # Its autocovariances sum to less than zero.
    assert 0.1 < diebold_mariano(np.resize([1.01, -1.0], n), 0 * d, 2).p_value < 1
    tests = [diebold_mariano(overlapping(k, 200, 5), np.zeros(200), 5) for k in range(500)]
    assert 0.03 < np.mean([test.p_value < 0.05 for test in tests]) < 0.085


def test_a_backtest_of_overlapping_sums_holds_its_size_and_finds_a_wrong_level():
    def rejects(limit, horizon):
        limits, options = np.full(1000, limit), {"horizon": horizon, "simulations": 99}
        tests = [backtest(overlapping(k, 1000, 4), limits, 0.05, **options) for k in range(30)]
        return np.mean([test.kupiec.p_value < 0.05 for test in tests]), np.mean(
            [test.independence.p_value < 0.05 for test in tests]
        )

    assert max(rejects(-1.645, 4)) <= 0.1
    assert rejects(-1.645, 1)[1] > 0.9
    assert rejects(-1.1, 4)[0] > 0.9


def test_a_backtest_warns_of_missing_forecasts_but_not_of_missing_data():
    y, limits = overlapping(0, 100, 1), np.full(100, -1.0)
    y[:5], limits[3:7], limits[9] = np.nan, np.nan, -np.inf
    with pytest.warns(RuntimeWarning, match="3 of 95 observed rows have no value at risk"):
        result = backtest(y, limits, 0.1)
    assert (result.n_missing, result.n_skipped) == (3, 8)
    assert "3 of 95" in result.summary()


@pytest.mark.parametrize("kept", [many._MOST_KEPT, 0])
def test_a_batch_gives_each_series_its_own_forecast(y, kept, monkeypatch):
    monkeypatch.setattr(many, "_MOST_KEPT", kept)
    with pytest.warns(sf.ConvergenceWarning):
        fits = sf.fit_many(MODEL, {"a": y[:WINDOW], "flat": 0 * y, "b": y[20:]})
    with pytest.warns(RuntimeWarning, match="1 of 3 series have no forecast.*'flat'"):
        forecasts = sf.forecast(fits, STEPS, paths=500)
    risks = forecasts.cumulative().expected_shortfall(0.05)
    for place, name in ((0, "a"), (2, "b")):
        own = sf.forecast(fits[name], STEPS, paths=500)
        np.testing.assert_array_equal(risks[place], own.cumulative().expected_shortfall(0.05))
        np.testing.assert_array_equal(forecasts.upper[place], own.upper)
        pd.testing.assert_frame_equal(forecasts.table().loc[name], own.table(), check_freq=False)
    assert np.isnan(risks[1]).all()
    with pytest.raises(ValueError, match="'flat' has no forecast"):
        forecasts["flat"]
    with pytest.raises(ValueError, match="3 fits, but y has 2"):
        sf.forecast(fits, y=[y, y])
