"""AIC, BIC and the ranking of fits whose initial states are unknown."""

import jax
import numpy as np
import pandas as pd
import pytest
from statsmodels.tsa.statespace.structural import UnobservedComponents

import scorefilt_jax as sf

NILE = sf.io.nile()[1]
LEVEL, TREND = sf.kalman.LocalLevel(), sf.kalman.LocalLinearTrend()


@pytest.mark.parametrize(("model", "name"), [(LEVEL, "llevel"), (TREND, "lltrend")])
def test_the_criteria_are_those_of_statsmodels(model, name):
    fit = sf.fit(model, NILE)
    names = sorted(fit.parameters, key=lambda name: name != "observation_variance")
    values = np.hstack([fit.parameters[name] for name in names])
    theirs = UnobservedComponents(NILE, name, use_exact_diffuse=True).filter(values)
    np.testing.assert_allclose([fit.aic, fit.bic], [theirs.aic, theirs.bic], 1e-7)


def test_every_kind_of_fit_counts_its_diffuse_states(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    fit = sf.fit(sf.kalman.Regression(), NILE, x)
    assert fit.aic == pytest.approx(2 * (4 + 3) - 2 * fit.log_likelihood)
    sf.save(fit, tmp_path / "fit.json")
    assert sf.load(tmp_path / "fit.json").bic == fit.bic
    stacked = jax.tree.map(lambda value: np.stack([value, value]), fit)
    np.testing.assert_allclose(stacked.bic, fit.bic)
    np.testing.assert_allclose(jax.vmap(lambda one: one.bic)(stacked), fit.bic)
    with pytest.warns(sf.ConvergenceWarning):
        fits = sf.fit_many(LEVEL, [np.full(9, np.nan), NILE])
    assert fits.aic[1] == pytest.approx(2 * 3 - 2 * fits.log_likelihood[1])
    assert sf.robust.OnlineFilter(TREND).n_diffuse(None) == 2


def test_compare_does_not_depend_on_units_where_the_fits_own_criteria_do():
    x = np.random.default_rng(0).normal(size=(100, 2))

    def gaps(y, x):
        models = LEVEL, TREND, sf.kalman.Autoregression(1), sf.ScoreFilter(sf.densities.Normal())
        fits = [*(sf.fit(model, y) for model in models), sf.fit(sf.kalman.Regression(), y, x)]
        table = sf.forecasting.compare(fits).sort_index()
        return np.argsort([fit.bic for fit in fits]), table.bic - table.bic[0]

    own, shared = gaps(NILE, x)
    assert shared[1] > 0
    for y, inputs in [(NILE * 1e-6, x), (NILE, x * [1e-6, 1e-3])]:
        other, same = gaps(y, inputs)
        assert list(other) != list(own)
        np.testing.assert_allclose(same, shared, atol=1e-3)


def test_compare_takes_fits_whose_calendars_differ_only_in_missing_rows():
    y = pd.Series(NILE, pd.bdate_range("2021-01-04", periods=102).delete([20, 61]))
    fits = [sf.fit(LEVEL, y), sf.fit(sf.kalman.Seasonal(5), y)]
    assert [len(fit.y) for fit in fits] == [100, 102]
    table = sf.forecasting.compare(fits)
    for place, fit in enumerate(fits):
        scores = sf.forecasting.predictive(fit).log_score()[y.index[5:]]
        assert table.log_likelihood[place] == pytest.approx(-scores.sum())
