"""Forecasts and predictive distributions under jit, vmap and grad."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

import scorefilt_jax as sf
from scorefilt_jax import densities, kalman
from scorefilt_jax.forecasting import predictive
from tests.checks import differences

RANDOM = np.random.default_rng(0)
REALS, COUNTS = RANDOM.normal(size=12), RANDOM.poisson(3, 12).astype(float)
REALS[4] = COUNTS[4] = np.nan
FIRST = np.array([np.nan])


def volatility(p):
    # The location is in the units of the data, which are tiny.
    density = densities.StudentT(df=6.0, location=1e-6 * p[0])
    return sf.ScoreFilter(density, sf.Explicit(), np.log(1e-6), p[1], 0.1)


def counts(p):
    return sf.ScoreFilter(densities.Poisson(), sf.Explicit(), p[0], 0.9, p[1])


FAMILIES = {
    "score": (volatility, 1e-6 * REALS),
    "kalman": (lambda p: kalman.LocalLevel(p[0], p[1]), REALS),
    "bellman": (lambda p: sf.bellman.BellmanFilter(densities.Poisson(), p[0], p[1]), COUNTS),
    "online": (
        lambda p: sf.robust.OnlineFilter(kalman.LocalLevel(p[0]), sf.robust.Mahalanobis(p[1])),
        REALS,
    ),
}
POINT = np.array([0.6, 0.8])


def one_step_figures(model, y):
    rows = predictive(model, y)
    return {
        "mean": rows.mean(),
        "value at risk": rows.value_at_risk(0.05),
        "shortfall": rows.expected_shortfall(0.05, "upper"),
        "pit": rows.pit(),
        "residuals": rows.quantile_residuals(),
        "log score": rows.log_score(),
        "crps": rows.crps(),
    }


def forecast_figures(model, y):
    forecast = sf.forecast(model, 3, y=y, paths=500)
    figures = {name: getattr(forecast, name) for name in ("mean", "median", "upper")}
    for name in getattr(getattr(model, "density", None), "varying", ()):
        figures |= {name: forecast.parameter(name).mean, "limit": forecast.parameter(name).lower}
    return figures


@pytest.mark.parametrize("figures", [one_step_figures, forecast_figures])
@pytest.mark.parametrize(("build", "y"), FAMILIES.values(), ids=FAMILIES)
def test_values_are_the_plain_ones_and_derivatives_match_differences(build, y, figures):
    def totals(p):
        found = figures(build(p), y)
        return {name: jnp.nansum(rows) for name, rows in found.items()}, found

    slopes, traced = jax.jit(jax.jacrev(totals, has_aux=True))(POINT)
    for name, plain in totals(POINT)[1].items():
        assert_allclose(traced[name], plain, rtol=1e-9, err_msg=name)
    names = list(slopes)
    expected = differences(lambda p: np.array([totals(p)[0][n] for n in names]), POINT, 1e-5)
    for name, column in zip(names, expected.T, strict=True):
        assert_allclose(slopes[name], column, atol=1e-4 * np.abs(column).max(), err_msg=name)


def test_a_batch_of_series_and_keys_gives_the_plain_results():
    def figures(y, key):
        forecast = sf.forecast(counts(POINT / 4), 3, y=y, paths=200, key=key)
        return forecast.paths, forecast.interval(0.8), predictive(counts(POINT / 4), y).pit(key)

    ys, keys = np.stack([COUNTS, COUNTS[::-1]]), jax.random.split(jax.random.key(0))
    batch = jax.jit(jax.vmap(figures))(ys, keys)
    for k in range(2):
        jax.tree.map(lambda a, b, k=k: assert_allclose(a[k], b), batch, figures(ys[k], keys[k]))


def test_derivatives_in_a_shape_and_in_data_near_the_end_of_the_support():
    def score(logs):
        model = sf.ScoreFilter(densities.Gamma(shape=jnp.exp(logs[0])), sf.Explicit())
        rows = predictive(model, jnp.exp(logs[1:]))
        return jnp.sum(rows.crps() + rows.quantile_residuals())

    logs = np.log([0.5, 1e-7, 2.0, 0.7])
    assert_allclose(jax.jit(jax.grad(score))(logs), differences(score, logs), rtol=1e-5)


def test_a_second_derivative_holds_inside_a_loop():
    def risk(persistence):
        model = volatility([0.6, persistence])
        return sf.forecast(model, 2, y=1e-6 * REALS, paths=200).lower.sum() * 1e6

    def in_a_loop(p):
        return jax.lax.scan(lambda total, _: (total + risk(p), None), 0.0, length=1)[0]

    expected = (risk(0.805) - 2 * risk(0.8) + risk(0.795)) / 0.005**2
    assert jax.jit(jax.hessian(in_a_loop))(0.8) == pytest.approx(expected, rel=2e-3)


def test_the_derivative_of_a_count_forecast_weighs_the_draws():
    def exact(p):
        k, mean = np.arange(60), np.exp(p[0])
        return stats.poisson.pmf(k, mean) @ np.exp(p[0] + 0.9 * p[1] * (k - mean))

    def ahead(p):
        forecast = sf.forecast(counts(p), 2, y=FIRST, paths=40_000)
        return forecast.mean[1], forecast.paths.mean()

    point = np.array([1.0, 0.2])
    slopes = jax.jit(jax.jacrev(ahead))(point)
    assert_allclose(slopes[0], differences(exact, point), rtol=0.04)
    assert np.isnan(slopes[1]).all()


def test_the_derivative_in_the_skew_counts_the_draws_that_change_sides():
    def build(skew):
        density = densities.SkewT("location", skew=skew, df=6.0)
        return sf.ScoreFilter(density, sf.Explicit(), learning_rate=1.0)

    def exact(p):
        def cdf(z):
            stretch = 1 + p[0] * np.sign(z)
            return (z > 0) - np.sign(z) * stretch * stats.t.sf(np.abs(z) / stretch, 6)

        def chance(q):
            def side(sign):
                stretch = 1 + sign * p[0]

                def at(t):
                    return stats.t.pdf(t, 6) * cdf(q - 0.9 * sign * 7 * t / (6 + t**2) / stretch)

                return stretch * integrate.quad(at, 0, np.inf)[0]

            return side(1) + side(-1)

        return optimize.brentq(lambda q: chance(q) - 0.5, -3, 3)

    slope = jax.jit(jax.grad(lambda s: sf.forecast(build(s), 2, y=FIRST).median[1]))(0.3)
    assert slope == pytest.approx(differences(exact, [0.3], 1e-3)[0], rel=0.05)


def test_a_traced_failure_gives_nan():
    fit = sf.fit(kalman.LocalLevel(), pd.Series(REALS))

    def figures(status, model):
        traced = dataclasses.replace(fit, status=status, model=model)
        return sf.forecast(traced, 2).upper, predictive(traced).crps()

    statuses = np.array([sf.Status.CONVERGED, sf.Status.STALLED])
    batch = jax.jit(jax.vmap(figures, (0, None)))(statuses, fit.model)
    for both, plain in zip(batch, figures(fit.status, fit.model), strict=True):
        assert_allclose(both[0], plain)
        assert np.isnan(both[1]).all()
    wild = sf.ScoreFilter(densities.Poisson(), sf.Explicit(), learning_rate=1e3)
    assert np.isnan(jax.jit(lambda y: sf.forecast(wild, 2, y=y, paths=100).upper)(COUNTS)).all()
    with pytest.raises(TypeError, match="plain number"):
        jax.jit(sf.forecast(fit).quantile)(0.3)


def test_a_traced_robust_fit_leaves_its_outliers_out():
    model, y = kalman.LocalLevel(0.3, 2.0), np.append(REALS, 50.0)

    def figures(y):
        fit = sf.robust.fit(model, y, method="oracle", outliers=y > 40, fixed=model.parameters())
        return sf.forecast(fit, 2).upper, predictive(fit).pit()

    clean = np.where(y > 40, np.nan, y)
    expected = sf.forecast(model, 2, y=clean).upper, predictive(model, clean).pit()
    jax.tree.map(assert_allclose, eqx.filter_jit(figures)(y), expected)


def test_a_plain_forecast_keeps_no_tracer():
    forecast = sf.forecast(kalman.LocalLevel(), 2, y=REALS, paths=100)
    inside = jax.jit(lambda: forecast.paths)()
    assert_allclose(forecast.paths, inside)


def test_a_long_series_passes_through_the_callback():
    """With one core, ``jax.pure_callback`` would wait for ever."""
    y = RANDOM.normal(size=30_000)
    model = sf.ScoreFilter(densities.Logistic(), sf.Explicit())
    assert_allclose(jax.jit(lambda y: predictive(model, y).pit())(y), predictive(model, y).pit())
