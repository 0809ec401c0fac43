"""Forecasts that allow for the uncertainty of a fit's parameters."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import scorefilt_jax as sf
from scorefilt_jax.fitting import posterior
from scorefilt_jax.forecasting.mixtures import Averaged

LEVEL, AR = sf.kalman.LocalLevel(), sf.kalman.Autoregression(1)
NOISE = np.random.default_rng(0).normal(size=30)
STILL = np.random.default_rng(2).normal(size=30)  # Its level's variance is estimated at 0.
WALK = np.cumsum(NOISE) + STILL


def test_independent_rows_get_students_interval():
    y = 5 + 2 * NOISE[:12]
    ahead = sf.forecast(sf.fit(AR, y, fixed={"coefficients": 0.0}), 3, paths=40_000)
    student = stats.t(11, y.mean(), y.std(ddof=1) * (1 + 1 / 12) ** 0.5)
    tolerance = {"atol": 0.02 * student.std()}
    assert_allclose(ahead.lower, student.ppf(0.05), **tolerance)
    assert_allclose(ahead.value_at_risk(0.025, "upper"), student.ppf(0.975), **tolerance)
    beyond = student.expect(ub=student.ppf(0.1), conditional=True)
    assert_allclose(ahead.expected_shortfall(0.1), beyond, **tolerance)
    # The rows of a path share its mean.
    total = stats.t(11, 3 * y.mean(), y.std(ddof=1) * (3 + 9 / 12) ** 0.5)
    assert_allclose(ahead.cumulative().upper[-1], total.ppf(0.95), atol=0.04 * total.std())


def upper_by_quadrature(y, horizon):
    """For a local level, on a grid of log variances under the reference prior."""
    state, noise = np.exp(np.meshgrid(np.arange(-40, 4, 0.2), np.arange(-30, 4, 0.1)))
    level, spread, logs = y[0], noise, np.log(state * noise) / 4
    for value in y[1:]:
        variance = spread + state + noise
        logs = logs + stats.norm.logpdf(value, level, variance**0.5)
        gain = 1 - noise / variance
        level, spread = level + gain * (value - level), gain * noise
    weights = np.exp(logs - logs.max())
    rows = stats.norm(level, (spread + horizon * state + noise) ** 0.5)
    return optimize.brentq(lambda q: np.average(rows.cdf(q), weights=weights) - 0.95, -30, 30)


@pytest.mark.parametrize("y", [STILL, WALK], ids=["at a bound", "inside"])
def test_limits_match_quadrature_in_any_units_and_points_stay_at_the_estimates(y):
    fit = sf.fit(LEVEL, y)
    assert fit.identified.all() == (y is WALK)
    ahead, bare = sf.forecast(fit, 10), sf.forecast(fit.model, 10, y=y)
    expected = upper_by_quadrature(y, 10)
    assert abs(ahead.upper[-1] - expected) < 0.2 * abs(bare.upper[-1] - expected)
    assert_array_equal([ahead.mean, ahead.median], [bare.mean, bare.median])
    off = sf.forecast(fit, 10, parameter_uncertainty=False)
    assert_array_equal(off.upper, bare.upper)
    assert ahead.parameter_uncertainty and not off.parameter_uncertainty
    assert np.all(np.diff([ahead.quantile(p) for p in (0.4999, 0.5, 0.5001)], axis=0) >= 0)
    assert_allclose(sf.forecast(sf.fit(LEVEL, 1e-7 * y), 10).upper, 1e-7 * ahead.upper, 1e-4)
    if y is STILL:
        on_it = replace(fit, model=fit.model.with_parameters({"state_variance": 0.0}))
        assert_allclose(sf.forecast(on_it, 10).upper, ahead.upper, 1e-4)


def test_loaded_fits_batches_and_new_series_get_the_same_parameters(tmp_path):
    fit = sf.fit(LEVEL, STILL)
    expected = sf.forecast(fit, 4).upper
    sf.save(fit, tmp_path / "fit.json")
    assert_array_equal(sf.forecast(sf.load(tmp_path / "fit.json"), 4).upper, expected)
    assert_allclose(sf.forecast(sf.fit_many(LEVEL, [WALK, STILL]), 4).upper[1], expected, 1e-4)
    # Parameters that were drawn for this series would give a tenfold spread.
    other = sf.forecast(replace(fit), 4, y=10 * STILL)
    assert np.all(other.upper - other.lower < 3 * (expected - sf.forecast(fit, 4).lower))


def test_draws_keep_to_constraints_and_to_a_prior():
    capped = sf.fit(LEVEL, WALK, constraints={"state_variance": sf.constraints.Interval(0, 0.2)})
    drawn = posterior.draws(capped)
    assert np.max(drawn.models.state_variance) <= 0.2
    assert 0.1 < drawn.weights @ np.ravel(drawn.models.state_variance) < 0.195
    shrunk = sf.fit(LEVEL, WALK, prior=lambda model: -((model.state_variance - 0.5) ** 2) / 2e-4)
    assert np.std(posterior.draws(shrunk).models.state_variance) == pytest.approx(0.01, rel=0.02)


def test_a_robust_fit_draws_from_the_rows_that_it_keeps():
    wild = WALK + 100 * (np.arange(30) == 12)
    fit, kept = sf.robust.fit(LEVEL, wild), sf.fit(LEVEL, np.where(wild == WALK, WALK, np.nan))
    ahead, expected = sf.forecast(fit, 10), sf.forecast(kept, 10)
    plain = sf.forecast(fit, 10, parameter_uncertainty=False)
    assert abs(ahead.upper - expected.upper)[-1] < 0.2 * abs(plain.upper - expected.upper)[-1]


def test_a_moving_parameter_has_an_interval_from_the_first_step():
    truth = sf.volatility.GARCH(alpha=0.15, beta=0.8)
    fit = sf.fit(truth, sf.simulate(truth, 300, key=0).y)
    ahead, bare = sf.forecast(fit, 3, paths=500), sf.forecast(fit.model, 3, y=fit.y, paths=500)
    variance, known = ahead.parameter("variance"), bare.parameter("variance")
    assert known.lower[0] == known.upper[0] == variance.median[0]
    assert variance.lower[0] < 0.95 * known.lower[0] < 1.05 * known.upper[0] < variance.upper[0]
    assert_array_equal([variance.mean, ahead.median], [known.mean, bare.median])
    assert_array_equal(sf.forecast(fit, 5, paths=1001).paths[:500, :3], ahead.paths)


@pytest.mark.parametrize(
    ("density", "reference"),
    [
        (sf.densities.Poisson(), lambda q, mean: stats.poisson.cdf(q, mean)),
        (
            sf.densities.ZeroInflated(sf.densities.Exponential(), inflation=0.3),
            lambda q, mean: (q >= 0) * (0.3 + 0.7 * stats.expon.cdf(q, scale=mean)),
        ),
    ],
    ids=["counts", "atom"],
)
def test_an_average_has_the_least_value_that_reaches_a_probability(density, reference):
    signals, weights = np.log([[3.0], [9.0], [80.0]]), np.array([0.5, 0.3, 0.2])
    rows = jax.vmap(jax.vmap(lambda s: sf.forecasting.DensityPrediction(density, s).marginals()))
    parts = jax.device_get(rows(signals))
    means = parts.mean()[:, 0] / (1 - getattr(density, "inflation", 0))
    for probability in (0.02, 0.45, 0.95):
        q = Averaged(parts, weights, parts.take(1)).quantile(probability).item()
        below, above = (weights @ reference(q + move, means) for move in (-1e-6, 1e-6))
        assert below < probability <= above


def test_traced_limits_are_the_plain_ones_and_have_their_derivatives():
    """Scaling a series scales its estimates, which spares compiling a traced fit."""

    def limits(scale, fit):
        model = fit.model.with_parameters({n: scale**2 * v for n, v in fit.parameters.items()})
        covariance = scale**4 * fit.parameter_covariance
        fit = replace(fit, model=model, y=scale * fit.y + 1, parameter_covariance=covariance)
        ahead = sf.forecast(fit, 3, paths=200)
        return ahead.upper[-1] + ahead.cumulative().upper[-1]

    traced = jax.jit(jax.value_and_grad(limits))
    for fit in (sf.fit(LEVEL, y) for y in (STILL, WALK)):
        value, slope = traced(1.0, fit)
        assert_allclose(value, limits(1.0, fit), 1e-6)
        assert_allclose(slope, (limits(1.001, fit) - limits(0.999, fit)) / 0.002, 5e-3)
