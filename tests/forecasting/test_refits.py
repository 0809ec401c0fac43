"""Rolling refits, the bootstrap and the comparison of fits."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import scorefilt_jax as sf
from scorefilt_jax.forecasting import bootstrap, compare, rolling

WINDOW, LATER = 400, 30
# A Gaussian mean compiles quickly. Batches here have eight series a chunk, or one.
TRUTH = sf.ScoreFilter(sf.densities.Normal(variance=4.0), mean=5.0, learning_rate=3.0)
MODEL = sf.ScoreFilter(sf.densities.Normal())


@pytest.fixture(scope="module")
def y():
    rows = np.array(sf.simulate(TRUTH, WINDOW + LATER, key=0).y)
    return pd.Series(rows, pd.date_range("2020", periods=len(rows)))


@pytest.fixture(scope="module")
def rolled(y):
    return rolling(MODEL, y, window=WINDOW)


@pytest.fixture(scope="module")
def fit(y):
    return sf.fit(MODEL, y[:WINDOW])


def test_each_window_gets_the_optimum_and_prediction_of_its_own_fit(y, rolled):
    assert rolled.converged.all()
    assert rolled.table().index.equals(y.index[WINDOW:])
    for first in (0, 19, LATER - 1):
        own = sf.fit(MODEL, y[first : first + WINDOW])
        assert rolled.log_likelihood[first] == pytest.approx(own.log_likelihood, abs=1e-5)
        state = own.model.mean + own.model.persistence * (
            sf.filter(own.model, own.y).filtered.iloc[-1] - own.model.mean
        )
        limit = stats.norm.ppf(0.01, state, own.model.density.variance**0.5)
        assert rolled.predictive.value_at_risk().iloc[first] == pytest.approx(limit, abs=2e-3)


def test_no_result_depends_on_later_rows(y, rolled):
    changed = rolling(MODEL, y.where(np.arange(len(y)) < WINDOW + 10, 3 * y), window=WINDOW)
    limits, original = changed.predictive.value_at_risk(), rolled.predictive.value_at_risk()
    np.testing.assert_array_equal(limits[:11], original[:11])
    assert np.all(limits[11:] != original[11:])


def test_a_failed_refit_is_named_and_predicts_nothing(y):
    rows = np.concatenate([y[:WINDOW], np.full(WINDOW, 5.0), y[:WINDOW], y[:7]])
    with pytest.warns(sf.ConvergenceWarning, match="1 of 3 refits failed.*row 800.*constant"):
        result = rolling(MODEL, rows, window=WINDOW, refit_every=WINDOW)
    assert list(result.converged) == [True, False, True]
    assert np.isnan(result.parameters["mean"][1])
    missing = np.arange(2 * WINDOW + 7) // WINDOW == 1
    for values in (result.predictive.value_at_risk(), result.predictive.log_score()):
        np.testing.assert_array_equal(np.isnan(values), missing)
    with pytest.warns(RuntimeWarning, match="400 of 807 observed rows have no value at risk"):
        assert result.predictive.backtest().n_skipped == WINDOW
    with pytest.warns(RuntimeWarning, match="400 of 807 observed rows lack a prediction"):
        assert compare([result]).missing[0] == WINDOW


def test_expanding_windows_keep_every_row_and_filter_between_refits(y, fit):
    result = rolling(MODEL, y[: WINDOW + 1], window=WINDOW - 6, expanding=True, refit_every=3)
    assert list(result.origins) == [WINDOW - 6, WINDOW - 3, WINDOW]
    assert result.log_likelihood[-1] == pytest.approx(fit.log_likelihood, abs=1e-5)
    model = MODEL.with_parameters({name: rows[1] for name, rows in result.parameters.items()})
    expected = sf.filter(model, y[:WINDOW]).predicted[-3:]
    pd.testing.assert_series_equal(result.predictive.mean()[3:6], expected)


def test_a_warm_start_reaches_the_same_optimum_in_fewer_steps(y, fit):
    cold, warm = (sf.fit(fit.model, y[1 : WINDOW + 1], starts=s) for s in ("all", "model"))
    assert warm.log_likelihood == pytest.approx(cold.log_likelihood, abs=1e-6)
    assert warm.steps < cold.steps


@pytest.mark.parametrize("method", ["parametric", "block"])
def test_bootstrap_errors_agree_with_the_hessian(fit, method):
    result = bootstrap(fit, 60, method=method)
    # Quartiles, since estimates of a learning rate have a long right tail.
    for name, estimates in result.estimates.items():
        spread = stats.iqr(estimates, scale="normal")
        assert spread == pytest.approx(fit.std_errors[name], rel=0.4)
    assert result.std_errors["mean"] == pytest.approx(fit.std_errors["mean"], rel=0.25)
    for name, (lower, upper) in result.interval().items():
        assert lower < fit.parameters[name] < upper
    assert "all converged" in result.summary()


def test_the_bootstrap_searches_where_the_fit_did(y):
    capped = sf.fit(MODEL, y[:WINDOW], constraints={"persistence": sf.constraints.Interval(0, 0.5)})
    assert np.max(bootstrap(capped, 2).estimates["persistence"]) <= 0.5
    with pytest.raises(ValueError, match="certified=True needs"):
        bootstrap(dataclasses.replace(capped, certified=True), method="block")
    with pytest.raises(ValueError, match="certified=True sets the domain"):
        bootstrap(dataclasses.replace(capped, certified=True), 2)


def test_a_bootstrap_of_paths_that_diverge_does_not_pass_for_one_that_worked(fit):
    wild = dataclasses.replace(fit, model=fit.model.with_parameters({"persistence": 50.0}))
    with pytest.raises(ValueError, match="infinite"):
        bootstrap(wild, 60)


def test_compare_ranks_fits_on_common_rows(y, fit):
    worse = dataclasses.replace(fit, model=fit.model.with_parameters({"learning_rate": 0.01}))
    failed = dataclasses.replace(fit, status=sf.Status.STALLED)
    table = compare({"failed": failed, "worse": worse, "best": fit})
    assert list(table.index) == ["best", "worse", "failed"]
    assert table.bic["best"] == pytest.approx(fit.bic)
    assert table.crps["best"] < table.crps["worse"]
    assert not table.converged["failed"]
    assert np.isnan(table.aic["failed"])
    level = dataclasses.replace(fit, model=sf.kalman.LocalLevel())
    assert list(compare([fit, level]).rows) == [WINDOW - 1] * 2


def test_compare_refuses_other_data(y, fit, rolled):
    with pytest.raises(ValueError, match="not of the same data: they differ at row 0"):
        compare([fit, dataclasses.replace(fit, y=y[1 : WINDOW + 1])])
    with pytest.raises(TypeError, match="not both"):
        compare([fit, rolled])
    assert compare([rolled]).log_score[0] == pytest.approx(rolled.predictive.log_score().mean())
