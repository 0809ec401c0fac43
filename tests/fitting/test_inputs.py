"""What a fit takes from names, from padding, and from the variables that a user's code reads."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import scorefilt_jax as sf

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(100, 2)), columns=["p", "q"])
Y = X * [1.0, -2.0] + RANDOM.normal(size=X.shape) + 0.3 * RANDOM.normal(size=X.shape).cumsum(0)
LEVEL = sf.ScoreFilter(sf.densities.Normal())
SETTINGS = {"variance": 1.0}


@pytest.fixture(scope="module")
def fits():
    return sf.fit_many(LEVEL, Y, X)


@pytest.mark.parametrize("x", [X[["q", "p"]], dict(X[["q", "p"]]), [X.q, X.p], X.assign(r=0.0)])
def test_a_batch_pairs_inputs_by_name(fits, x):
    again = sf.fit_many(LEVEL, Y, x)
    assert_allclose(fits.model.coefficients.ravel(), [1, -2], atol=0.3)
    assert_allclose(again.log_likelihood, fits.log_likelihood)
    assert again["p"].x.equals(X.p)


def test_filter_many_finds_each_fit_by_name(fits):
    assert_allclose(
        sf.filter_many(fits, Y[["q", "p"]], X).log_likelihood, fits.log_likelihood[::-1]
    )
    assert_allclose(sf.filter_many(fits, Y[["q"]], X).log_likelihood, fits.log_likelihood[1:])


def test_names_that_partly_agree_are_refused_and_other_names_go_by_position(fits):
    with pytest.raises(ValueError, match="series 'p' would be paired with what is named 'r'"):
        sf.fit_many(LEVEL, Y, X.set_axis(["r", "p"], axis=1))
    assert_allclose(sf.fit_many(LEVEL, Y, X.add_prefix("x")).log_likelihood, fits.log_likelihood)


def test_a_fit_reads_new_inputs_by_column_name():
    fit = sf.fit(LEVEL, Y.p, X)
    scores = sf.forecasting.predictive(fit, Y.p, X[["q", "p"]]).log_score()
    assert -scores.sum() == pytest.approx(fit.log_likelihood)


def test_padding_does_not_enter_the_mean_of_inside_regressors():
    model = sf.ScoreFilter(sf.densities.Normal(), regressors="inside", coefficients=[0.5, 0.5])
    y, x = np.append(Y.p, np.full(20, np.nan)), np.vstack([X, np.full((20, 2), 9.0)])
    expected = sf.log_likelihood(model, Y.p, X)
    assert sf.log_likelihood(model, y, x) == pytest.approx(expected)
    assert jax.jit(sf.log_likelihood)(model, y, x) == pytest.approx(expected)


def variance():
    return SETTINGS["variance"]


def normal(y, mean):
    return -(jnp.log(2 * jnp.pi * variance()) + (y - mean) ** 2 / variance()) / 2


def noise(parameters, x):
    return sf.kalman.System(
        transition=0.0, state_covariance=0.0, observation=1.0, observation_covariance=variance()
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: sf.ScoreFilter(sf.densities.Custom(normal, {"mean": "real"}), sf.Explicit(), 0, 0),
        lambda: sf.kalman.LinearGaussian(noise, {}),
    ],
    ids=["density", "system"],
)
def test_a_model_built_again_sees_a_changed_global(build, monkeypatch):
    for value in (1.0, 4.0):
        monkeypatch.setitem(SETTINGS, "variance", value)
        expected = stats.norm.logpdf(Y.p[1:], scale=value**0.5).sum()
        assert sf.filter(build(), Y.p).log_densities[1:].sum() == pytest.approx(expected)
        assert jax.tree.structure(build()) == jax.tree.structure(build())


def test_the_bootstrap_refuses_a_prior_that_has_changed():
    centre = 0.7
    fit = sf.fit(LEVEL, Y.p, prior=lambda model: -500 * (model.persistence - centre) ** 2)
    centre = 0.2
    with pytest.raises(ValueError, match="a variable that it reads has changed"):
        sf.forecasting.bootstrap(fit, 5)


def test_a_float32_model_takes_a_prior_with_float64_numbers():
    def prior(model):
        return -500 * (model.persistence - np.float64(0.7)) ** 2

    single = jax.tree.map(lambda a: a.astype(np.float32), LEVEL)
    rough, exact = (sf.fit(model, Y.p, prior=prior).model.persistence for model in (single, LEVEL))
    assert rough.dtype == np.float32
    assert_allclose(rough, exact, atol=1e-3)


def test_mistaken_constraints_are_named():
    with pytest.raises(
        TypeError, match=r"constraint on persistence must be one of sf\.constraints"
    ):
        sf.fit(LEVEL, Y.p, constraints={"persistence": (0, 0.5)})
    with pytest.raises(ValueError, match="lower end comes first"):
        sf.constraints.Interval(0.9, 0.1)
