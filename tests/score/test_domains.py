"""What a fit may choose by default: its start, its leverage, its lags and its rate."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from arch import arch_model
from arch.data import nasdaq, sp500
from scipy import stats

import scorefilt_jax as sf
from scorefilt_jax.score import lags
from tests.checks import differences

RETURNS = 100 * np.log(sp500.load()["Adj Close"]).diff().dropna()
VARIANCE = sf.densities.Normal("variance", link="identity")


def test_the_first_rows_do_not_bend_the_long_run():
    y = RETURNS["2006":"2008"]
    peer = arch_model(y).fit(disp="off").params
    long_run = peer["omega"] / (1 - peer["alpha[1]"] - peer["beta[1]"])
    fit = sf.fit(sf.ScoreFilter(VARIANCE, sf.Explicit(1)), y)
    assert fit.parameters["mean"] == pytest.approx(long_run, rel=0.05)
    assert abs(fit.log_likelihood - sf.filter(fit.model, y).log_likelihood) < 1e-4


def test_each_rule_gives_its_start():
    y = np.random.default_rng(0).poisson(np.linspace(2, 20, 200)).astype(float)
    y[:3] = np.nan

    def first(rule):
        model = sf.ScoreFilter(sf.densities.Poisson(), sf.Explicit(), 1.0, 0.9, 0.05, initial=rule)
        return float(sf.filter(model.started(jnp.asarray(y)), y).predicted[0])

    state = 1.0
    for count in y[3:83][::-1]:
        state = 1 + 0.9 * (state - 1)
        state += 0.05 * (count - np.exp(state))
    assert first("first-rows") == pytest.approx(1 + 0.9 * (state - 1))
    assert first("sample") == pytest.approx(1 + 0.9 * (np.log(np.nanmean(y)) - 1))
    assert first("long-run") == 1.0


def test_leverage_stays_off_its_ridge():
    for y in RETURNS.to_numpy()[:2000].reshape(8, 250):
        fit = sf.fit(sf.ScoreFilter(sf.densities.StudentT(), leverage=True), y)
        assert fit.converged
        assert abs(fit.parameters["leverage"]) <= abs(fit.parameters["persistence"])


@pytest.mark.parametrize("first", [860, 920])
def test_a_calm_year_whose_maximum_lies_along_a_ridge_converges(first):
    y = 100 * np.diff(np.log(nasdaq.load()["Adj Close"].to_numpy()))[first : first + 250]
    assert sf.fit(sf.ScoreFilter(sf.densities.StudentT(), leverage=True), y).converged


def test_a_fitted_variance_stays_positive_on_any_data():
    fit = sf.fit(sf.ScoreFilter(VARIANCE, sf.Explicit(1), leverage=True), RETURNS.iloc[750:1250])
    wild = np.r_[np.full(100, 30.0), np.zeros(300), 100.0, 0.0]
    assert np.all(sf.filter(fit.model, wild).predicted > 0)


@pytest.mark.parametrize("chosen", [(1, 2), (1, 12, 13), (3,)])
def test_any_free_lags_are_stationary(chosen):
    domain = lags.domain(chosen, jnp.zeros(len(chosen)), is_positive=False)
    constrain, random = jax.jit(domain.constrain), np.random.default_rng(0)
    for size in (0.3, 1, 10, 1e4):
        coefficients = np.zeros(max(chosen))
        coefficients[np.array(chosen) - 1] = constrain(size * random.normal(size=len(chosen)))
        assert np.abs(np.roots([1, *-coefficients])).max() < 1
    free = np.array([1.05, 0.2, -0.2])[: len(chosen)]
    np.testing.assert_allclose(domain.unconstrain(constrain(free)), free, rtol=1e-8)
    slopes = jax.jit(jax.jacfwd(domain.constrain))(free)
    np.testing.assert_allclose(slopes.T, differences(constrain, free), atol=1e-7)


def test_a_fit_of_two_lags_is_stationary():
    model = sf.ScoreFilter(sf.densities.Normal("variance"), lags=(1, 2))
    fit = sf.fit(model, RETURNS.to_numpy()[:250])
    assert fit.converged
    assert np.abs(np.roots([1, *-fit.parameters["persistence"]])).max() < 1


@pytest.mark.parametrize(
    ("column", "rows"), [("unemp", slice(120, 180)), ("tbilrate", slice(0, 96))]
)
def test_a_moving_t_centre_fits_as_well_as_a_gaussian_one(column, rows):
    """The second likelihood peaks on a jump."""
    y = sm.datasets.macrodata.load_pandas().data[column].to_numpy()[rows]
    normal = sf.fit(sf.ScoreFilter(sf.densities.Normal()), y)
    student = sf.fit(sf.ScoreFilter(sf.densities.StudentT("location")), y)
    assert student.converged
    assert student.log_likelihood >= normal.log_likelihood


def test_a_driver_moves_the_state_and_the_density_scores_it():
    y, values = RETURNS.to_numpy()[:100], (1.5, 0.9, 0.1)
    student = sf.densities.StandardisedT(link="identity", df=5.0)
    driven = sf.filter(sf.ScoreFilter(student, sf.Explicit(1, driver=VARIANCE), *values), y)
    gaussian = sf.filter(sf.ScoreFilter(VARIANCE, sf.Explicit(1), *values), y)
    np.testing.assert_allclose(driven.predicted, gaussian.predicted)
    law = stats.t(5, scale=np.sqrt(gaussian.predicted * 3 / 5))
    np.testing.assert_allclose(driven.log_densities, law.logpdf(y))
