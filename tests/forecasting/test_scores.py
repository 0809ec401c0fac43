"""Predictive distributions, their scores, and the backtests."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import scorefilt_jax as sf
from scorefilt_jax.densities.frozen import Mixture
from scorefilt_jax.densities.integrals import Integrals
from scorefilt_jax.densities.quantiles import Quantiles
from scorefilt_jax.forecasting import backtest, predictive

ONE = np.ones(1)


def bare(distribution, discrete=False):
    """Without SciPy's closed-form mean."""
    return Integrals(Quantiles(distribution.cdf, distribution.sf, distribution.ppf), discrete)


@pytest.mark.parametrize("df", [1.2, 2.5, 7.0, 1e4])
def test_shortfall_of_students_t_matches_its_closed_form(df):
    t = stats.t(df * ONE, 1e3, 1e-2)
    z = stats.t.ppf(0.01, df)
    expected = 1e-2 * ((df + z**2) / (df - 1) * stats.t.pdf(z, df) + 0.01 * z)
    np.testing.assert_allclose(Integrals(t).tail_area(t.ppf(0.01), -1), expected, rtol=1e-4)


def test_a_tail_without_a_mean_has_no_finite_area():
    for df in (0.7, 1.0):
        assert bare(stats.t(df * ONE)).tail_area(0 * ONE, 1) == np.inf
        assert np.isnan(bare(stats.t(df * ONE)).mean())
        assert np.isnan(Integrals(stats.t(df * ONE)).mean())


@pytest.mark.parametrize(
    "distribution",
    [
        stats.gamma(0.3 * ONE),
        stats.lognorm(1.5 * ONE),
        stats.beta(0.4 * ONE, 9),
        stats.lomax(1.5 * ONE),
        stats.poisson([0.01, 4.0, 1e6]),
        stats.nbinom(0.2 * ONE, 0.001),
    ],
    ids=lambda distribution: distribution.dist.name,
)
def test_means_from_the_distribution_function(distribution):
    found = bare(distribution, hasattr(distribution, "pmf")).mean()
    np.testing.assert_allclose(found, distribution.mean(), rtol=2e-4)


def crps(marginals, y):
    return marginals.tail_area(y, -1, 2) + marginals.tail_area(y, 1, 2)


def test_crps_matches_closed_forms_and_sums():
    z = np.array([-40.0, -1.3, 0.0, 0.2, 9.0])
    exact = z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5
    np.testing.assert_allclose(crps(Integrals(stats.norm(0 * z, 3)), 3 * z), 3 * exact, rtol=1e-7)
    y, means, counts = np.array([0.0, 3, 90]), np.array([2.0, 3, 30]), np.arange(300)[:, None]
    exact = np.sum((stats.poisson.cdf(counts, means) - (y <= counts)) ** 2, axis=0)
    np.testing.assert_allclose(crps(Integrals(stats.poisson(means), True), y), exact, rtol=1e-9)


def test_mixture_quantiles_invert_the_distribution_function():
    mixture = Mixture(stats.poisson([[1.0], [20.0]]), np.array([0.7, 0.3]), discrete=True)
    for level in (0.1, 0.5, 0.9):
        count = mixture.ppf(level)
        assert mixture.cdf(count - 1) < level <= mixture.cdf(count)


@pytest.fixture(scope="module")
def counts():
    model = sf.ScoreFilter(sf.densities.Poisson(), sf.Explicit(), 0.3, 0.9, 0.1)
    generator, state, rows = np.random.default_rng(1), 0.3, []
    for row in range(3000):
        rows.append((np.exp(state), np.nan if row == 5 else generator.poisson(np.exp(state))))
        state = 0.3 + 0.9 * (state + 0.1 * np.nan_to_num(rows[-1][1] - rows[-1][0]) - 0.3)
    means, y = (pd.Series(column, np.arange(3000) + 1000) for column in np.transpose(rows))
    return means, y, predictive(model, y)


def test_residuals_of_counts_are_uniform_reproducible_and_labelled(counts):
    _, y, predictions = counts
    pit = predictions.pit()
    assert pit.index.equals(y.index)
    assert pit.isna().equals(y.isna())
    assert stats.kstest(pit.dropna(), "uniform").pvalue > 0.01
    assert pit.equals(predictions.pit())
    assert not pit.equals(predictions.pit(key=1))
    np.testing.assert_allclose(predictions.quantile_residuals(), stats.norm.ppf(pit), atol=1e-9)


def test_scores_and_risk_of_counts_match_sums(counts):
    means, y, predictions = counts
    np.testing.assert_allclose(predictions.log_score(), -stats.poisson.logpmf(y, means))
    assert predictions.crps().isna().equals(y.isna())
    levels = 0.95 + (np.arange(20_000) + 0.5) * 0.05 / 20_000
    shortfall = predictions.expected_shortfall(0.05, "upper").iloc[9]
    assert shortfall == pytest.approx(stats.poisson.ppf(levels, means.iloc[9]).mean(), rel=1e-4)
    # Counting only the rows strictly beyond a whole number would find about half as many.
    assert predictions.backtest(0.05, "upper").exceedances == pytest.approx(150, abs=30)


def test_a_gross_error_keeps_a_finite_residual_and_a_diffuse_row_has_none():
    predictions = predictive(sf.kalman.LocalLevel(1.0, 0.0), np.array([7.0, 8.0, 28.0, 8.0]))
    np.testing.assert_allclose(predictions.quantile_residuals(), [np.nan, 1, 20, -20])
    assert np.isnan(predictions.log_score()[0])


def test_a_bellman_model_integrates_over_its_state():
    model = sf.bellman.BellmanFilter(sf.densities.Poisson(), 4.0, 0.9, 0.05, estimate="mode")
    y = np.array([50.0, 61, 80, 47])
    result, predictions = sf.filter(model, y), predictive(model, y)
    state = stats.norm(result.predicted[2], result.predicted_covariance[2] ** 0.5)

    def cdf(count):
        return integrate.quad(lambda s: stats.poisson.cdf(count, np.exp(s)) * state.pdf(s), 1, 7)[0]

    upper = predictions.quantile(0.95)[2]
    assert cdf(upper - 1) < 0.95 <= cdf(upper)
    assert predictions.mean()[2] == pytest.approx(np.exp(state.mean() + state.var() / 2), rel=1e-4)


def test_backtest_statistics_match_their_textbook_forms():
    generator = np.random.default_rng(0)
    y, limit = generator.normal(size=400), -1.5 + 0.2 * generator.normal(size=400)
    result, hits = backtest(y, limit, 0.05), (y < limit).astype(float)

    def likelihood(rows, share=None):
        return stats.bernoulli.logpmf(rows, rows.mean() if share is None else share).sum()

    assert result.kupiec.statistic == pytest.approx(2 * (likelihood(hits) - likelihood(hits, 0.05)))
    markov = sum(likelihood(hits[1:][hits[:-1] == before]) for before in (0, 1))
    assert result.independence.statistic == pytest.approx(2 * (markov - likelihood(hits[1:])))
    design = np.column_stack([np.ones(396), limit[4:], *(hits[4 - k : -k] for k in range(1, 5))])
    fitted = design @ np.linalg.lstsq(design, hits[4:] - 0.05)[0]
    assert result.dynamic_quantile.statistic == pytest.approx(fitted @ fitted / (0.05 * 0.95))
    assert result.dynamic_quantile.degrees == 6
    assert backtest(-1e6 * y, -1e6 * limit, 0.05, "upper").summary() == result.summary()


def test_backtests_work_without_an_exceedance():
    short, long = (backtest(np.zeros(n), -np.ones(n), 0.01) for n in (100, 2000))
    assert short.exceedances == short.independence.statistic == 0
    assert short.kupiec.statistic == pytest.approx(-200 * np.log(0.99))
    assert min(short.kupiec.p_value, short.dynamic_quantile.p_value) > 0.1
    assert max(long.kupiec.p_value, long.christoffersen.p_value) < 0.01


def test_backtests_hold_their_size_and_find_clusters():
    generator, limit = np.random.default_rng(1), np.full(500, stats.norm.ppf(0.05))
    results = [
        backtest(generator.normal(size=500), limit, 0.05, simulations=99, key=seed)
        for seed in range(200)
    ]
    for name in ("kupiec", "independence", "christoffersen", "dynamic_quantile"):
        assert 0.13 < np.mean([getattr(result, name).p_value <= 0.2 for result in results]) < 0.27
    clustered = backtest(generator.normal(size=250).repeat(2), limit, 0.05)
    assert max(clustered.independence.p_value, clustered.dynamic_quantile.p_value) < 0.01


@pytest.mark.parametrize(
    ("limit", "level", "message"),
    [
        (np.full(50, 2.0), 0.01, "change its sign"),
        (np.full(50, -2.0), 0.99, "0.01 for a 99%"),
        (np.full(49, -2.0), 0.01, "shape"),
        (np.full(50, np.nan), 0.01, "but has 0"),
    ],
)
def test_backtests_name_bad_input(limit, level, message):
    with pytest.raises(ValueError, match=message):
        backtest(np.zeros(50), limit, level)
