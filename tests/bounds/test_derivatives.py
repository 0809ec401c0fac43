"""Derivatives of the bounds and of the filters that they tune, and how often they compile."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorefilt_jax as sf
from scorefilt_jax import bounds, densities
from scorefilt_jax.bounds import Correct, Misspecified, minimise
from tests.checks import compilations, differences

# A curvature between two different limits gives an explicit filter's bound a corner.
UNEVEN = densities.Custom(lambda y, m: -((y - m) ** 2), {"m": "real"}, curvature=(1.0, 3.0))
NOISE = np.array([[0.09, 0.03], [0.03, 0.05]])


def level(v, update=None, **options):
    return sf.ScoreFilter(densities.Normal(variance=2 * v[0]), update, 0.0, 0.9 * v[1], **options)


def pair(v, update, rate):
    density = densities.MultivariateNormal(2, variance=v[0] * np.array([1, 2]), correlation=0.3)
    return sf.ScoreFilter(density, update, None, 0.9 * v[1], rate)


# Each maps four numbers near 1 to a model and what is known.
PROBLEMS = {
    "implicit": lambda v: (level(v, sf.Implicit(1)), Correct(0.3 * v[2], 1.7 * v[3])),
    "random walk": lambda v: (level(v), Misspecified(0.04 * v[2], np.inf, 1.7 * v[3], v[1])),
    "confined": lambda v: (level(v), Misspecified(np.inf, 0.5 * v[2], 1.7 * v[3])),
    "explicit": lambda v: (
        sf.ScoreFilter(UNEVEN, sf.Explicit(), 0.0, 0.9 * v[1]),
        Misspecified(0.04 * v[2], np.inf, 1.7 * v[3]),
    ),
    # The two rates are equal, which is a corner of the bound.
    "diagonal": lambda v: (pair(v, sf.Explicit(), 0.1), Correct(NOISE * v[2], 1.7 * v[3])),
    "full": lambda v: (pair(v, None, np.eye(2)), Misspecified(0.04 * v[2], np.inf, 1.7 * v[3])),
}


@pytest.mark.parametrize("case", PROBLEMS)
def test_the_tuned_filter_has_the_derivatives_of_finite_differences(case):
    @jax.jit
    @jax.value_and_grad
    def total(v):
        tuned = bounds.tune(*PROBLEMS[case](v))
        return jnp.sum(tuned.learning_rate) + jnp.sum(tuned.mean)

    expected = differences(lambda v: total(v)[0], np.ones(4), 1e-3)
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(total(np.ones(4))[1], expected, atol=2e-4)


@pytest.mark.parametrize("update", [sf.Implicit(), sf.Explicit()])
def test_the_tuned_local_level_has_two_derivatives_of_the_kalman_variance(update):
    def rate(noise):
        model = sf.ScoreFilter(densities.Normal(variance=2.0), update, persistence=1.0)
        return bounds.tune(model, Correct(noise)).learning_rate

    # The predicted variance is (q + √(q² + 8q)) / 2, and the filtered one is q less.
    root, sign = np.sqrt(4.25), 1 if isinstance(update, sf.Implicit) else -1
    found = jax.jit(lambda q: jax.jvp(jax.grad(rate), (q,), (1.0,)))(0.5)
    np.testing.assert_allclose(found, [(sign + 4.5 / root) / 2, -8 / root**3], 1e-6)


def test_a_descent_that_has_not_arrived_has_no_derivative(monkeypatch):
    def rate(noise):
        model = sf.ScoreFilter(UNEVEN, sf.Explicit(scaling=0), 0.0, 0.9, initial=0.0)
        return bounds.tune(model, Correct(noise, 1.7)).learning_rate

    monkeypatch.setattr(minimise, "_STEPS_PER_UNKNOWN", 0)
    value, slope = jax.jit(jax.value_and_grad(rate))(0.3)
    assert np.isfinite(value)
    assert np.isnan(slope)


def test_a_filter_that_cannot_be_tuned_has_no_derivative():
    def rate(noise):
        return bounds.tune(level(np.ones(2)), Misspecified(noise * np.inf)).learning_rate

    assert np.isnan(jax.jit(jax.value_and_grad(rate))(1.0)).all()


def test_the_bound_has_its_derivatives_where_an_error_is_zero():
    def bound(v):
        model = sf.ScoreFilter(densities.Normal(), None, 0.0, 0.8, 1.0)
        found = bounds.mse(model, Correct(v[0], v[1]), initial_error=v[2])
        return jnp.stack([found.asymptotic, found.filtered(1)])

    # The update halves an error, so f ← (0.64 f + Q + G) / 4.
    expected = [[0.25 / 0.84, 0.25 / 0.84, 0], [0.25, 0.25, 0.16]]
    np.testing.assert_allclose(jax.jit(jax.jacrev(bound))(np.zeros(3)), expected)


def test_rates_and_simulated_errors_have_the_derivatives_of_finite_differences():
    y = np.random.default_rng(0).poisson(3.0, 30)

    @jax.jit
    def results(v):
        lagged = sf.ScoreFilter(
            densities.Normal(variance=v[0]), None, 0, [v[1], 0.2], v[2], lags=(1, 3)
        )
        counts = sf.ScoreFilter(densities.Poisson(), None, v[0], v[1], v[2])
        simulated = bounds.simulated_mse(level(v), Correct(v[2]), 5, paths=20)
        found = bounds.stability(lagged).rate, bounds.empirical_rate(counts, y), simulated[-1]
        return jnp.stack(found)

    point = np.array([1.2, 0.6, 0.3])
    slopes = jax.jit(jax.jacrev(results))(point)
    np.testing.assert_allclose(slopes.T, differences(results, point), 1e-6, 1e-9)


def test_new_lengths_compile_nothing():
    model, known = level(np.ones(2)), Correct(0.5)
    y = np.cumsum(np.random.default_rng(0).normal(size=100))

    def run(n):
        bounds.estimate(model, y[:n])
        path = bounds.mse(model, known).filtered(np.arange(1, n + 1))
        return np.asarray([path, bounds.simulated_mse(model, known, n, paths=10)])

    long = run(100)
    with compilations() as compiled:
        short = run(37)
    assert not compiled
    np.testing.assert_array_equal(short, long[:, :37])
