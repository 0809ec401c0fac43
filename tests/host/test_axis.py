"""Every verb gives for disordered and incomplete rows what it gives for the whole series."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorefilt_jax as sf
from scorefilt_jax._host.verbs import Timed

RNG = np.random.default_rng(0)
MONTHS = pd.date_range("2015", periods=60, freq="MS", name="month")
WHOLE = pd.Series(RNG.normal(size=60).cumsum() + RNG.normal(size=60), MONTHS, name="v")
WHOLE.iloc[[7, 8, 30, 52]] = np.nan
GIVEN = WHOLE.dropna().sample(frac=1, random_state=0)
X = pd.Series(RNG.normal(size=60), MONTHS, name="price")
LEVEL, SCORE = sf.kalman.LocalLevel(), sf.ScoreFilter(sf.densities.Normal())


def same(found, expected):
    assert found.index.equals(expected.index)
    assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "verb",
    [
        lambda y: sf.filter(LEVEL, y).log_densities,
        lambda y: sf.smooth(LEVEL, y).fitted,
        lambda y: sf.filter(sf.robust.OnlineFilter(LEVEL), y).weights,
        lambda y: sf.fit(LEVEL, y).y,
        lambda y: sf.forecast(sf.fit(LEVEL, y), 3).upper,
        lambda y: sf.forecast(LEVEL, 3, y=y).upper,
        lambda y: sf.forecasting.predictive(LEVEL, y).mean(),
        lambda y: sf.forecasting.rolling(LEVEL, y, window=50, refit_every=5).predictive.mean(),
        lambda y: sf.fit_many(LEVEL, {"a": y, "b": y[::-1]})["b"].y,
        lambda y: (
            sf.resume(sf.fit(LEVEL, y[y.index < MONTHS[52]]), y[y.index > MONTHS[52]]).filtered
        ),
    ],
)
def test_labelled_results(verb):
    same(verb(GIVEN), verb(WHOLE))


@pytest.mark.parametrize(
    "verb",
    [
        lambda y: sf.log_likelihood(LEVEL, y),
        lambda y: sf.fit(LEVEL, y).log_likelihood,
        lambda y: sf.filter_many(LEVEL, pd.DataFrame({"a": y, "b": -y})).filtered,
        lambda y: sf.robust.objective(LEVEL, y, outliers=y > 2, penalty=3.0),
        lambda y: sf.robust.huber_objective(LEVEL, y),
        lambda y: sf.bounds.empirical_rate(SCORE, y),
        lambda y: sf.tune(SCORE, y, truth=y + 1, steps=2).loss,
    ],
)
def test_plain_results(verb):
    assert_array_equal(verb(GIVEN), verb(WHOLE.reset_index(drop=True)))


@pytest.mark.parametrize(
    "labels",
    [
        pd.MultiIndex.from_arrays([MONTHS.year, MONTHS.month]),
        pd.MultiIndex.from_frame(
            pd.date_range("2020-09", periods=60, freq="W").isocalendar()[["year", "week"]]
        ),
        pd.interval_range(MONTHS[0], periods=60, freq="MS"),
        MONTHS.to_period().astype(object),
        MONTHS.tz_localize("Europe/Berlin").strftime("%Y-%m-%d %H:%M:%S %Z"),
        MONTHS.strftime("%b %Y").str.replace("Dec", "Dez"),
    ],
)
def test_other_kinds_of_label_are_times_and_are_kept(labels):
    given = WHOLE.set_axis(labels).dropna().sample(frac=1, random_state=0)
    found = Timed.of(LEVEL, given).y
    assert_array_equal(found, WHOLE)
    assert_array_equal(found.loc[given.index], given)
    assert_array_equal(Timed.of(LEVEL, found[::-1]).y, WHOLE)


def test_labels_that_only_resemble_times_move_no_row():
    shops = pd.MultiIndex.from_product([range(2020, 2015, -1), range(1, 13)], names=["year", "id"])
    assert_array_equal(Timed.of(LEVEL, WHOLE.set_axis(shops)).y, WHOLE)
    with pytest.warns(UserWarning, match="cannot be read as dates"):
        Timed.of(LEVEL, WHOLE.set_axis(MONTHS.strftime("%Y-%m-%d %d:00 IST")[::-1] + " (est.)"))


def test_a_batch_labels_its_rows_and_keeps_a_fault_to_its_series():
    with pytest.warns(RuntimeWarning, match="series 1: the time .* is repeated"):
        found = sf.filter_many(LEVEL, [GIVEN, pd.concat([GIVEN, GIVEN]), np.ones(9)])
    assert found.indexes[0].equals(MONTHS)
    assert found.indexes[2] is None


def test_inputs_follow_their_rows():
    carried = X.where(WHOLE.notna()).ffill()
    for x in (X[GIVEN.index], X[GIVEN.index].to_numpy(), X.where(WHOLE.notna())):
        assert_array_equal(Timed.of(SCORE, GIVEN, {"offset": x}).x["offset"], carried)
    for y in (WHOLE, WHOLE[::-1]):
        assert_array_equal(Timed.of(SCORE, y, X.where(WHOLE.notna())).x, carried)
    with pytest.raises(ValueError, match=r"row 9 .*is missing"):
        sf.filter(SCORE, WHOLE, X.where(WHOLE.notna() & (MONTHS[9] != MONTHS)))
    for x in (X, X[::-1], X.to_numpy()):
        assert_array_equal(Timed.of(SCORE, GIVEN, x).x, X)
    for x in (X[1:], X.reset_index(drop=True), X.tz_localize("UTC")):
        with pytest.raises(ValueError, match="different indexes"):
            sf.filter(SCORE, GIVEN, x)
    with pytest.warns(UserWarning, match="4 absent rows take the inputs"):
        Timed.of(sf.ScoreFilter(sf.densities.Normal(), regressors="inside"), GIVEN, X[GIVEN.index])


def test_traced_inputs_get_the_derivatives_of_their_own_rows():
    def likelihood(x):
        return sf.log_likelihood(SCORE, GIVEN, {"offset": x})

    x, step = X[GIVEN.index].to_numpy(), 1e-5 * np.eye(len(GIVEN))[3]
    slope = (likelihood(x + step) - likelihood(x - step)) / 2e-5
    assert_allclose(jax.grad(likelihood)(x)[3], slope, rtol=1e-6)


def test_marks_follow_their_rows():
    marks = pd.Series(GIVEN.index == MONTHS[20], GIVEN.index)
    for given in (marks, marks.sort_index(), list(marks), marks.reset_index(drop=True)):
        fit = sf.robust.fit(LEVEL, GIVEN, method="oracle", outliers=given)
        same(fit.outliers, pd.Series(MONTHS[20] == MONTHS, MONTHS))
    fits = sf.robust.fit_many(LEVEL, [GIVEN], method="oracle", outliers=[marks.to_numpy()])
    same(fits[0].outliers, fit.outliers)


def test_a_refusal_says_that_its_rows_were_moved():
    with pytest.raises(ValueError, match=r"row 9 .*time order, with 4 absent"):
        sf.filter(
            sf.ScoreFilter(sf.densities.Poisson()),
            1.0 - 2 * (GIVEN * 0 + (GIVEN.index == MONTHS[9])),
        )


def test_a_loaded_fit_keeps_the_rows_that_it_was_made_from(tmp_path):
    y = WHOLE.dropna().to_numpy()
    fit = sf.robust.fit(LEVEL, y, method="oracle", outliers=y == y.max())
    for index in (WHOLE.dropna().index, MONTHS[:28].repeat(2)):
        sf.save(replace(fit, y=pd.Series(fit.y, index)).presented(), tmp_path / "fit.json")
        loaded = sf.load(tmp_path / "fit.json")
        assert_array_equal(sf.forecast(loaded, 3).upper, sf.forecast(fit, 3).upper)
    assert "Stability" in replace(sf.fit(SCORE, fit.y), y=loaded.y).summary()


def test_losses_pair_rows_by_their_times():
    limits = sf.forecasting.predictive(LEVEL, GIVEN).value_at_risk(0.1)
    whole, given = (sf.forecasting.quantile_loss(y, limits, 0.1) for y in (WHOLE, GIVEN))
    same(given, whole[GIVEN.index])
    tests = [sf.forecasting.diebold_mariano(rows, X, 3) for rows in (given, given.sort_index())]
    assert tests[0] == tests[1]
    limits = limits.fillna(0.0)
    first, second = (sf.forecasting.backtest(y, limits, 0.1) for y in (GIVEN, GIVEN.sort_index()))
    assert first.summary() == second.summary()


def test_future_inputs_may_skip_no_time():
    model, dates = sf.kalman.Regression(), pd.date_range("2020", periods=4, freq="MS")
    ahead = pd.Series(1.0, dates)
    assert sf.forecast(model, 3, y=GIVEN, x=X, future_x=ahead[:3]).index.equals(dates[:3])
    for skipped in dates[[0, 2]]:
        with pytest.raises(ValueError, match=f"no row for {skipped.date()}"):
            sf.forecast(model, 3, y=GIVEN, x=X, future_x=ahead.drop(skipped))
