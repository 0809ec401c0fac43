"""Regressors, lags and leverage against textbook recursions."""

import jax
import numpy as np
import pandas as pd
import pytest
from arch.univariate import GARCH

import scorefilt_jax as sf
from scorefilt_jax import densities
from tests.checks import differences

RANDOM = np.random.default_rng(0)
Y, X = RANDOM.normal(size=40), RANDOM.normal(size=(40, 2))


def test_leverage_with_an_identity_link_is_gjr_garch():
    mean, persistence, rate, leverage = 1.2, 0.95, 0.1, 0.06 / 0.1
    density = densities.Normal("variance", link="identity")
    model = sf.ScoreFilter(density, sf.Explicit(1), mean, persistence, rate, leverage=leverage)
    found = np.asarray(sf.filter(model, Y).predicted)

    arch = [mean * (1 - persistence), rate * (persistence - leverage), 2 * rate * leverage]
    arch.append(persistence * (1 - rate))
    expected, wide = np.zeros(len(Y)), np.tile([0.0, 1e9], (len(Y), 1))
    GARCH(1, 1, 1).compute_variance(np.array(arch), Y, expected, mean, wide)
    np.testing.assert_allclose(found, expected, 1e-12)


def test_lags_and_score_lags_give_a_seasonal_gas_recursion_with_right_gradients():
    def build(v):
        return sf.ScoreFilter(
            densities.Normal(),
            sf.Explicit(),
            0.5,
            v[:2],
            v[2],
            lags=(1, 12),
            score_lags=(2,),
            score_loadings=v[3:],
        )

    def by_hand(v):
        f, s = np.full(len(Y) + 12, 0.5), np.zeros(len(Y) + 12)
        for t in range(12, len(f)):
            f[t] += v[0] * (f[t - 1] - 0.5) + v[1] * (f[t - 12] - 0.5)
            f[t] += v[2] * (v[0] * s[t - 1] + v[1] * s[t - 12] + v[3] * s[t - 2])
            s[t] = Y[t - 12] - f[t]
        return -np.sum(np.log(2 * np.pi) + s[12:] ** 2) / 2

    point = np.array([0.5, 0.3, 0.4, -0.2])
    value, slope = jax.jit(jax.value_and_grad(lambda v: sf.log_likelihood(build(v), Y)))(point)
    assert value == pytest.approx(by_hand(point), rel=1e-12)
    np.testing.assert_allclose(slope, differences(by_hand, point), 1e-6)


def test_outside_regressors_are_an_offset():
    plain = sf.ScoreFilter(densities.Normal(), None, 0.3, 0.8, 0.5)
    model = sf.ScoreFilter(densities.Normal(), None, 0.3, 0.8, 0.5, coefficients=[2.0, -1.0])
    offset = X @ [2.0, -1.0]
    expected = sf.filter(plain, Y).filtered + offset
    np.testing.assert_allclose(sf.filter(model, Y + offset, X).filtered, expected, atol=1e-12)


def test_moving_coefficients_follow_normalised_least_mean_squares():
    rate = np.array([[0.3, 0.1], [0.1, 0.2]])
    model = sf.ScoreFilter(
        densities.Normal(variance=2.0), None, 0.0, 1.0, rate, regressors="moving"
    )
    state, expected = np.zeros(2), []
    for y, x in zip(Y, X, strict=True):
        state = state + rate @ x * (y - x @ state) / (2.0 + x @ rate @ x)
        expected.append(state)
    np.testing.assert_allclose(sf.filter(model, Y, X).filtered, expected, atol=1e-12)


def test_fit_tracks_moving_coefficients_in_any_units():
    random = np.random.default_rng(1)
    x = np.column_stack([np.ones(600), random.normal(size=600)])
    truth = np.column_stack(
        [1 + 0.5 * np.sin(np.arange(600) / 40), 0.6 * np.cos(np.arange(600) / 60)]
    )
    y = random.poisson(np.exp(np.sum(x * truth, axis=1)))
    model = sf.ScoreFilter(densities.Poisson(), regressors="moving")
    fit, rescaled = sf.fit(model, y, x), sf.fit(model, y, x * [1, 1e4])
    assert fit.converged
    assert rescaled.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-4)
    assert np.sqrt(np.mean((np.asarray(sf.filter(fit.model, y, x).filtered) - truth) ** 2)) < 0.2


def test_a_fitted_initial_state_is_the_weighted_least_squares_one():
    y = Y + 5
    model = sf.ScoreFilter(densities.Normal(), sf.Explicit(), 0.0, 1.0, 0.2, fit_initial=True)
    fit = sf.fit(model, y, fixed=("persistence", "learning_rate", "variance"))
    from_zero = pd.Series([0, *y[:-1]]).ewm(alpha=0.2, adjust=False).mean()
    weights = 0.8 ** np.arange(len(y))
    assert fit.model.initial == pytest.approx(
        weights @ (y - from_zero) / (weights @ weights), abs=1e-4
    )
    assert fit.n_parameters == 1


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (
            pd.DataFrame({"a": X[:, 0], "b": np.where(np.arange(40) == 7, np.nan, 1)}),
            "row 7, column 'b'",
        ),
        (np.column_stack([X, 1 + X @ [1e3, -2]]), "column 2 .*collinear"),
        (np.column_stack([X, np.full(40, 3.0)]), "column 2 .*constant"),
        (X[:-1], "39 rows"),
        ({"regresors": X}, "key 'regresors'"),
    ],
)
def test_bad_regressors_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        sf.fit(sf.ScoreFilter(densities.Normal()), Y, x)


def test_missing_regressors_are_named():
    with pytest.raises(ValueError, match="needs x"):
        sf.filter(sf.ScoreFilter(densities.Normal(), coefficients=[1.0]), Y)


def test_inputs_on_another_index_are_refused():
    y = pd.Series(Y)
    with pytest.raises(ValueError, match="index"):
        sf.fit(sf.ScoreFilter(densities.Normal()), y, pd.DataFrame(X).iloc[::-1])


def test_a_design_that_scaling_must_invert_is_refused_in_any_units():
    density = densities.Normal(("mean", "variance"))
    model = sf.ScoreFilter(density, sf.Implicit(0.5), regressors="moving")
    with pytest.raises(ValueError, match="at least 2 moving coefficients"):
        sf.filter(model, Y, X[:, :, None])
    x = np.tile([[1.0, 1e-20], [1.0, -1e-20]], (40, 1, 1))
    x[7, 1] = 0
    with pytest.raises(ValueError, match=r"row 7 .*rank below 2"):
        sf.filter(model, Y, x)


@pytest.mark.parametrize("regressors", ["outside", "inside", "moving"])
def test_an_offset_shifts_a_mean_without_building_up(regressors):
    options = {} if regressors == "moving" else {"coefficients": [0.5, 0.2]}
    model = sf.ScoreFilter(densities.Normal(), regressors=regressors, **options)
    plain = sf.filter(model, Y, X)
    shifted = sf.filter(model, Y + X[:, 0] ** 2, {"regressors": X, "offset": X[:, 0] ** 2})
    np.testing.assert_allclose(shifted.signal, plain.signal + X[:, 0] ** 2, atol=1e-12)
    np.testing.assert_allclose(shifted.log_densities, plain.log_densities, atol=1e-12)
