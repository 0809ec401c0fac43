"""A model that its user has cast to float32 runs in float32, while JAX stays in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorefilt_jax as sf

RANDOM = np.random.default_rng(0)
COUNTS = RANDOM.poisson(np.exp(1 + np.sin(np.arange(120) / 6))).astype(float)
COUNTS[7] = np.nan
MODELS = {
    "score": sf.ScoreFilter(sf.densities.Poisson(), mean=1.0),
    "kalman": sf.kalman.LocalLevel(),
    "bellman": sf.bellman.BellmanFilter(sf.densities.Poisson(), 1.0),
}


def single(model):
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32), model)


def float_types(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree) if leaf.dtype.kind == "f"}


@pytest.mark.parametrize("name", MODELS)
def test_a_cast_model_filters_in_float32(name):
    model = MODELS[name]
    rough, exact = sf.filter(single(model), COUNTS), sf.filter(model, COUNTS)
    assert (float_types(rough), float_types(exact)) == ({"float32"}, {"float64"})
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), rough, exact)
    assert float_types(jax.eval_shape(sf.filter, single(model), COUNTS)) == {"float32"}


def test_its_gradient_is_float32_inside_a_float64_program():
    slope = jax.jit(jax.grad(lambda model: sf.log_likelihood(model, COUNTS)))
    rough, exact = slope(single(MODELS["score"])), slope(MODELS["score"])
    assert float_types(rough) == {"float32"}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-3), rough, exact)


def test_it_fits_in_float32_within_a_small_part_of_a_standard_error():
    model = MODELS["kalman"]
    rough, exact = sf.fit(single(model), COUNTS), sf.fit(model, COUNTS)
    fits = sf.fit_many(single(model), [COUNTS, COUNTS[:100]])
    for fit in (rough, fits[0]):
        assert fit.converged
        assert float_types(fit.model) == {"float32"}
        assert fit.log_likelihood == pytest.approx(exact.log_likelihood, abs=0.01)
        for name, error in exact.std_errors.items():
            assert abs(fit.parameters[name] - exact.parameters[name]) < 0.05 * error
            assert fit.std_errors[name] == pytest.approx(error, rel=0.05)
    assert jnp.zeros(1).dtype == np.float64


def test_float32_data_or_one_stray_number_cost_no_precision():
    stray = sf.kalman.LocalLevel(jnp.float32(1.0))
    assert float_types(sf.filter(stray, COUNTS.astype(np.float32))) == {"float64"}
    assert float_types(sf.kalman.LocalLevel(jnp.float32(1.0), jnp.float32(2.0))) == {"float32"}
