"""Stability certificates, against the distance between two actual runs."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import optimize

import scorefilt_jax as sf
from scorefilt_jax.bounds import stability
from scorefilt_jax.densities import Custom, MultivariateNormal, Normal, Poisson, StudentT

ROWS = 60


@pytest.mark.parametrize(
    ("density", "update", "persistence", "rate", "expected"),
    [
        (Poisson(), sf.Implicit(), 0.98, 50.0, 0.98),
        (Normal(variance=2.0), sf.Implicit(), 1.0, 2.0, 0.5),
        (Normal(variance=2.0), sf.Explicit(), -1.0, 3.5, 0.75),
        (Normal(variance=2.0), sf.Explicit(1), 1.0, 0.3, 0.7),
        (StudentT("location", df=3), sf.Implicit(), 0.9, 0.3, 0.9 / 0.95),
        (StudentT("location", df=3), sf.Explicit(), 0.9, 0.3, 0.9 * 1.05),
        (StudentT(df=5), sf.Explicit(), 0.9, 0.7, 0.9 * 1.1),
        (Custom(lambda y, m: -((y - m) ** 2), {"m": "real"}, curvature=(2, 2)), None, 1, 1, 1 / 3),
    ],
)
def test_rates_worked_by_hand(density, update, persistence, rate, expected):
    verdict = stability(sf.ScoreFilter(density, update, 0.0, persistence, rate))
    assert verdict.certified is True
    assert verdict.rate == pytest.approx(expected)
    assert verdict.reason.startswith("certified")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (sf.ScoreFilter(Poisson(), sf.Explicit()), "arbitrarily steep"),
        (sf.ScoreFilter(Poisson(), persistence=1.0), "offset the persistence"),
        (sf.ScoreFilter(Poisson(), sf.Implicit(0.5)), "depend on the state"),
        (sf.ScoreFilter(Poisson(link="identity")), "under this link"),
        (sf.ScoreFilter(Normal(("mean", "variance"))), "no bounds on its curvature"),
        (sf.ScoreFilter(Normal(), sf.Explicit(), learning_rate=2.5), "can overshoot"),
        (sf.ScoreFilter(StudentT("location", df=3), learning_rate=20), "several solutions"),
        (sf.ScoreFilter(Normal(), learning_rate=sf.KalmanRate(1.0)), "changes with time"),
        (sf.ScoreFilter(Normal(), sf.Explicit(), regressors="moving"), "needed as x"),
        (sf.ScoreFilter(MultivariateNormal(2), learning_rate=[0, 1]), "positive definite"),
    ],
)
def test_what_the_proof_does_not_cover_is_named(model, cause):
    verdict = stability(model)
    assert verdict.certified is False
    assert verdict.reason.startswith("not certified")
    assert cause in verdict.reason


def test_gaps_in_the_data_count_against_an_explosive_prediction():
    y = np.arange(ROWS, dtype=float)
    gappy = np.where(y == 3, np.nan, y)
    explosive, level = (sf.ScoreFilter(Normal(), None, 0, p, 1.0) for p in (1.2, 1.0))
    assert stability(explosive, y).certified
    assert "skips the update" in stability(explosive, gappy).reason
    assert stability(level, gappy).certified
    assert "(1 at a missing value)" in stability(level, gappy).reason


def test_without_a_certificate_the_rate_along_the_data_is_given_as_empirical():
    y = np.random.default_rng(0).poisson(2.0, ROWS)
    model = sf.ScoreFilter(Poisson(), sf.Explicit(), 0.5, 0.9, 0.1)
    slopes = 0.9 * (1 - 0.1 * np.exp(sf.filter(model, y).predicted))
    verdict = stability(model, y)
    assert verdict.empirical_rate == pytest.approx(np.exp(np.mean(np.log(slopes))))
    assert "Empirical" in verdict.reason
    assert "diverges" in stability(model, np.where(np.arange(ROWS) == 5, 1e5, y)).reason


def test_static_parameters_set_by_row_count_at_their_worst():
    model = sf.ScoreFilter(Normal(), sf.Explicit(), 0, 1.0, 1.0)
    assert stability(model, x={"variance": [0.8, 4.0]}).rate == pytest.approx(0.75)
    assert not stability(model, x={"variance": [0.4, 4.0]}).certified


@eqx.filter_jit
def differences(model, y, x):
    start = model.initial_state()
    other = eqx.tree_at(lambda state: state.deviations, start, start.deviations + 0.7)
    return model.filter(y, x, other).filtered - model.filter(y, x, start).filtered


def scalar(density, update, **options):
    def draw(rng):
        numbers = rng.normal(), rng.uniform(-1.1, 1.1), np.exp(rng.uniform(-3, 1.5))
        return sf.ScoreFilter(density, update, *numbers, **options)

    return draw


def vector(rng):
    factor, persistence = rng.normal(size=(2, 3)), 0.5 * rng.normal(size=(2, 2))
    density = MultivariateNormal(2, variance=np.exp(rng.normal(size=2)), correlation=0.5)
    return sf.ScoreFilter(density, sf.Explicit(), 0, persistence, 0.1 * factor @ factor.T)


def moving(rng):
    numbers = np.zeros(2), rng.uniform(-1, 1, 2), np.exp(rng.uniform(-5, -1, 2))
    return sf.ScoreFilter(Normal(), sf.Explicit(), *numbers, regressors="moving")


@pytest.mark.parametrize(
    "draw",
    [
        scalar(StudentT("location", df=3), sf.Implicit()),
        scalar(StudentT(df=4), sf.Explicit(1)),
        scalar(Normal("variance"), sf.Implicit()),
        vector,
        moving,
    ],
)
def test_certified_filters_contract_at_their_rate_at_every_step(draw):
    rng, closest = np.random.default_rng(1), []
    for _ in range(40):
        model = draw(rng)
        y = rng.standard_t(2, (ROWS, *model.density.row_shape))
        y[rng.random(y.shape) < 0.1] = np.nan
        x = rng.normal(size=(ROWS, 2)) if model.regressors == "moving" else None
        verdict = stability(model, x=x)
        if verdict.certified:
            gaps = np.reshape(differences(model, y, x), (ROWS, -1))
            rate = np.atleast_1d(model.learning_rate)
            weight = np.linalg.inv(rate if rate.ndim == 2 else np.diag(rate))
            lengths = np.sqrt(np.einsum("ti,ij,tj->t", gaps, weight, gaps))
            missing = np.isnan(y).reshape(ROWS, -1).any(axis=1)
            allowed = np.where(missing, verdict.rate_over_gaps, verdict.rate)[1:] * lengths[:-1]
            visible = allowed > 1e-7
            closest.append(np.max(lengths[1:][visible] / allowed[visible]))
    assert len(closest) >= 10
    assert 0.95 < max(closest) < 1 + 1e-6


def test_lags_and_leverage_decay_at_their_rate():
    rng, certified = np.random.default_rng(2), 0
    for _ in range(60):
        model = sf.ScoreFilter(
            StudentT(df=4),
            sf.Explicit(),
            persistence=rng.uniform(-0.7, 0.7, 2),
            learning_rate=rng.uniform(0, 1),
            lags=(1, 3),
            score_lags=(2,),
            score_loadings=rng.normal(0, 0.1),
            leverage=rng.normal(0, 0.3),
        )
        verdict = stability(model)
        if verdict.certified:
            certified += 1
            gaps = np.abs(differences(model, rng.standard_t(3, ROWS), None))
            scaled = gaps / verdict.rate ** np.arange(ROWS)
            assert np.all(scaled[gaps > 1e-10] <= 0.7 * 1.5 * (1 + 1e-6))
    assert 10 < certified < 60


def test_the_rate_with_lags_is_exact_for_a_linear_filter_with_positive_weights():
    model = sf.ScoreFilter(Normal(), None, 0, [0.5, 0.7], 1.0, lags=(1, 3))
    assert stability(model).rate == pytest.approx(np.abs(np.roots([1, -0.25, 0, -0.35])).max())
    levered = sf.ScoreFilter(StudentT(df=3), sf.Explicit(), 0, 0.9, 0.5, leverage=-1.5)
    assert stability(levered).rate == pytest.approx(1.5)  # one update can remove all of an error


def test_certificates_work_under_vmap():
    def rate(learning_rate):
        return stability(sf.ScoreFilter(Normal(), None, 0, 1.0, learning_rate)).rate

    np.testing.assert_allclose(jax.jit(jax.vmap(rate))(np.array([1.0, 3.0])), [0.5, 0.25])


def test_a_certified_fit_is_the_best_certified_filter_and_its_summary_says_so():
    rng = np.random.default_rng(0)
    y = np.cumsum(0.3 * rng.normal(size=300)) + rng.standard_t(3, 300)
    model = sf.ScoreFilter(StudentT("location", df=3), initial="long-run")
    fit = sf.fit(model, y, fixed=("scale", "df"), certified=True)
    assert fit.converged
    assert "certified: two runs" in fit.summary()

    def on_the_edge(numbers):  # where persistence / (1 − rate / 6) is 1
        values = {"mean": numbers[0], "learning_rate": numbers[1]}
        values["persistence"] = 1 - numbers[1] / 6
        return -float(sf.log_likelihood(model.with_parameters(values), y))

    best = optimize.minimize(on_the_edge, [0, 0.3], method="Nelder-Mead")
    assert fit.log_likelihood == pytest.approx(-best.fun, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (sf.ScoreFilter(Poisson(), sf.Explicit()), {}, "arbitrarily steep"),
        (sf.ScoreFilter(Poisson(), sf.Implicit(1)), {}, "depend on the state"),
        (sf.ScoreFilter(Poisson()), {"fixed": ("persistence", "learning_rate")}, "needs a free"),
        (sf.kalman.LocalLevel(), {}, "needs a ScoreFilter"),
    ],
)
def test_a_fit_that_cannot_be_certified_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        sf.fit(model, np.arange(ROWS) % 3, certified=True, **options)
