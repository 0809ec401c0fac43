"""Structural models at given parameters, against statsmodels and dense algebra."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.flatten_util import ravel_pytree

import scorefilt_jax as sf
from scorefilt_jax import kalman as k

RNG = np.random.default_rng(0)
N, AHEAD = 90, 6
ALL_X = RNG.normal(size=(N + AHEAD, 2))
X = ALL_X[:N]
Y = RNG.normal(size=N).cumsum() + np.resize([3.0, -1, 0, -2, 1, 2, -3], N) + RNG.normal(size=N)
Y[[1, 30, 31, N - 2]] = np.nan
CLOSE = {"rtol": 1e-7, "atol": 1e-7}


def components(x=None, **options):
    return sm.tsa.UnobservedComponents(
        Y, exog=x, use_exact_diffuse=True, mle_regression=False, **options
    )


CASES = {
    "dummies, AR and regressors": (
        k.Structural(
            k.Trend(0.5, 0.1), k.Season(7, variance=0.2), k.ARMA(ar=[0.5, -0.3]), k.Regressors()
        ),
        components(X, level="lltrend", seasonal=7, autoregressive=2),
        [1.0, 0.5, 0.1, 0.2, 1.0, 0.5, -0.3],
        {"level": "level", "slope": "trend", "season": "seasonal", "arma": "autoregressive"},
    ),
    "harmonics and a cycle": (
        k.Structural(k.Level(0.5), k.Season(7.3, 3, 0.02), k.Cycle(17.0, 0.8, 0.4, diffuse=True)),
        components(
            level="llevel",
            freq_seasonal=[{"period": 7.3, "harmonics": 3}],
            cycle=True,
            stochastic_cycle=True,
            damped_cycle=True,
        ),
        [1.0, 0.5, 0.02, 0.4, 2 * np.pi / 17, 0.8],
        {"level": "level", "season": "freq_seasonal", "cycle": "cycle"},
    ),
    "ARMA": (
        k.Structural(
            k.ARMA(ar=[0.7, 0.1], ma=[0.4, 0, 0, 0, 0, 0, 0, 0.3], variance=2.0),
            observation_variance=None,
        ),
        sm.tsa.SARIMAX(Y, order=(2, 0, 8)),
        [0.7, 0.1, 0.4, 0, 0, 0, 0, 0, 0, 0.3, 2.0],
        {},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_likelihood_components_and_forecasts_match_statsmodels(name):
    model, peer, values, paths = CASES[name]
    x, future = (X, ALL_X[N:]) if peer.k_exog else (None, None)
    peer.ssm.tolerance = 0
    theirs, ours = peer.smooth(values, cov_type="none"), sf.smooth(model, Y, x)
    np.testing.assert_allclose(ours.log_likelihood, theirs.llf_obs.sum(), rtol=0, atol=1e-7)
    np.testing.assert_allclose(ours.smoothed[:, :9], theirs.smoothed_state.T[:, :9], **CLOSE)
    settled = slice(theirs.nobs_diffuse, None)
    for name, their_name in paths.items():
        band, path = ours.components[name], getattr(theirs, their_name)
        path = path[0] if isinstance(path, list) else path
        np.testing.assert_allclose(band.mean, path.smoothed, **CLOSE)
        if their_name != "freq_seasonal":  # whose variance there ignores the covariances
            np.testing.assert_allclose(
                band.std_error[settled] ** 2, path.smoothed_cov[settled], **CLOSE
            )
    forecast = sf.forecast(model, AHEAD, y=Y, x=x, future_x=future)
    ahead = theirs.get_forecast(AHEAD, exog=future)
    np.testing.assert_allclose(
        np.stack([forecast.lower, forecast.upper], 1), ahead.conf_int(alpha=0.1), **CLOSE
    )


LARGE = k.Structural(
    k.Trend(0.5, 0.1, 0.9),
    k.Season(4, variance=0.2),
    k.Season(6, 3, 0.05),
    k.Cycle(17.0, 0.8, 0.4),
    k.ARMA(ar=[0.5], ma=[0.3, -0.2]),
    k.Regressors([0.1, 0.02]),
)


def as_dense(model):
    return k.LinearGaussian(
        lambda values, x: model.with_parameters(values).system(x), model.parameters()
    )


def test_structure_changes_no_result():
    dense = as_dense(LARGE)
    for verb, names in (
        (sf.smooth, ["smoothed", "covariance", "fitted", "fitted_covariance", "log_likelihood"]),
        (sf.filter, ["filtered", "predicted_covariance", "forecast_covariance", "log_densities"]),
    ):
        ours, full = verb(LARGE, Y, X), verb(dense, Y, X)
        for name in names:
            rows = slice(20, None) if verb is sf.filter else ...
            np.testing.assert_allclose(
                getattr(ours, name)[rows], getattr(full, name)[rows], **CLOSE
            )
    assert sf.smooth(LARGE, Y, X).identified, "the seasons share the wave of period 2"


def test_derivatives_match_finite_differences():
    flat, unravel = ravel_pytree((LARGE.parameters(), X))

    def value(flat):
        values, x = unravel(flat)
        return sf.log_likelihood(LARGE.with_parameters(values), Y, x)

    both = jax.jit(jax.value_and_grad(value))
    move = np.random.default_rng(1).normal(size=len(flat))
    (up, above), (down, below) = (both(flat + sign * 1e-6 * move) for sign in (1, -1))
    gradient, bend = jax.jit(lambda: jax.jvp(jax.grad(value), (flat,), (move,)))()
    np.testing.assert_allclose(gradient @ move, (up - down) / 2e-6, rtol=1e-6)
    np.testing.assert_allclose(bend, (above - below) / 2e-6, rtol=1e-4, atol=1e-5)


def test_slow_seasons_are_filtered_as_accurately_as_they_are_smoothed():
    """The first rows leave variances of 1e20 and more, and the regressor is far from zero."""
    rng, hours = np.random.default_rng(2), np.arange(400)
    x = 1.7e9 + rng.normal(size=(len(hours), 1))
    y = 10 * np.sin(2 * np.pi * hours / 168) + (x[:, 0] - 1.7e9) + rng.normal(size=len(hours))
    y[[3, 50]] = np.nan
    model = k.Structural(
        k.Level(0.01), k.Season(24, 4, 1e-4), k.Season(168, 10, 0.0), k.Regressors()
    )
    filtered, smoothed = sf.filter(model, y, x), sf.smooth(model, y, x)
    np.testing.assert_allclose(filtered.filtered[-1, 1:], smoothed.smoothed[-1, 1:], atol=1e-5)
    whole, first = (sf.log_likelihood(model, np.where(hours < n, y, np.nan), x) for n in (400, 200))
    np.testing.assert_allclose(whole, sf.log_likelihood(model, y, x - 1.7e9), atol=1e-4)
    np.testing.assert_allclose(np.sum(filtered.log_densities[200:]), whole - first, atol=1e-4)
    stepped = jax.lax.scan(lambda state, row: model.step(state, *row), model.init(x[0]), (y, x))[1]
    np.testing.assert_allclose(stepped.log_density[200:], filtered.log_densities[200:], atol=1e-5)
    spread = filtered.forecast_covariance[200:, 0, 0]
    squares = (y - filtered.forecasts)[200:] ** 2 / spread + np.log(2 * np.pi * spread)
    np.testing.assert_allclose(-squares / 2, filtered.log_densities[200:], atol=1e-4)


def test_gaps_before_a_damped_trend_change_nothing():
    model = k.Structural(k.Trend(0.5, 0.1, 0.7))
    late = sf.log_likelihood(model, np.append(np.full(20, np.nan), Y))
    np.testing.assert_allclose(late, sf.log_likelihood(model, Y), rtol=1e-12)


def test_nothing_of_the_size_of_a_covariance_is_kept_for_each_row():
    y = np.zeros(2000)
    for model in (k.Seasonal(60), k.Autoregression(50)):
        work = jax.jit(jax.grad(sf.log_likelihood)).lower(model, y).compile()
        assert work.memory_analysis().temp_size_in_bytes < 8 * len(y) * 50 * 50 / 4
    for verb in (sf.filter, sf.smooth):
        shapes = jax.eval_shape(verb, k.Seasonal(60), y)
        assert max(leaf.size for leaf in jax.tree.leaves(shapes)) == 60 * len(y)


def test_components_keep_the_labels_and_add_up_to_the_signal():
    index = pd.date_range("2001-01-01", periods=N, freq="D")
    smoothed = sf.smooth(LARGE, pd.Series(Y, index), pd.DataFrame(X, index, ["price", "tax"]))
    assert "effect of tax" in smoothed.components
    table = smoothed.components.table()
    assert table.index.equals(index) and (table["slope lower"] < table["slope"]).all()
    parts = ["level", "season_4", "season_6", "cycle", "arma", "regressors"]
    np.testing.assert_allclose(table[parts].sum(axis=1), smoothed.fitted, atol=1e-9)


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: k.Season(1.5), "from 2"),
        (lambda: k.Season(12, 7), "from 1 to 6"),
        (lambda: k.Season(8766), "few harmonics"),
        (lambda: k.Structural(k.Season(900), k.Season(901)), "1,799 states"),
        (lambda: sf.fit(k.Seasonal(1000), np.zeros(200_000)), "past the limit"),
        (lambda: k.ARMA(51, 0), "from 0 to 50"),
        (lambda: k.ARMA(ar=[1.2]), "stationary"),
        (lambda: k.Cycle(damping=1.0), "diffuse=True"),
        (lambda: k.Trend(True), "damped=True"),
        (lambda: k.Regressors(X), "as x"),
        (lambda: k.Level(-1.0), "at least 0"),
        (lambda: k.Structural(k.Level(), k.Level()), "only one Level"),
        (lambda: k.Structural(k.Level(), mean=3.0), "no mean"),
        (lambda: k.Structural([k.Level()]), "one by one"),
        (lambda: sf.fit(k.Structural(k.Level()), X), "fit_many"),
        (lambda: sf.fit(k.Structural(k.Level(), k.Regressors()), Y), "needs x"),
        (lambda: sf.fit(k.Structural(k.Trend(), k.Regressors()), Y, np.arange(N)), "collinear"),
        (lambda: sf.fit(k.Structural(k.Trend(), k.Season(2000, 9)), Y), "fewer harmonics"),
    ],
)
def test_bad_input_is_named(attempt, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        attempt()


def test_a_level_beside_a_trend_is_its_level_and_a_model_without_one_has_a_mean():
    both = k.Structural(k.Level(0.5), k.Trend(slope_variance=0.1))
    assert repr(both) == repr(k.Structural(k.Trend(0.5, 0.1)))
    assert "mean" not in both.parameters()
    assert "mean" in k.Structural(k.Cycle()).parameters()


def test_paths_have_the_spread_of_the_exact_forecast():
    forecast = sf.forecast(LARGE, AHEAD, y=Y, x=X, future_x=ALL_X[N:], paths=4000)
    spread = (forecast.upper - forecast.lower) / (2 * 1.644854)
    np.testing.assert_allclose(forecast.paths.std(axis=0), spread, rtol=0.04)
