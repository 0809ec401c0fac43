"""The families whose errors have mean 0 and variance 1."""

import jax
import numpy as np
import pytest

from scorefilt_jax import densities
from scorefilt_jax.densities.standardised import absolute_mean, lower_half_variance
from tests.densities.cases import CASES, panels

SHAPES = {
    "normal": [{}],
    "standardised-t": [{"df": 3.0}],
    "hansen-skew-t": [
        {"df": 3.0, "skew": -0.9},
        {"df": 40.0, "skew": 0.7},
        {"df": 6.0, "skew": 0.0},
    ],
    "standardised-ged": [{"shape": 0.8}],
}


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("standardised-t", "StudentsT"),
        ("hansen-skew-t", "SkewStudent"),
        ("standardised-ged", "GeneralizedError"),
    ],
)
def test_the_reference_densities_are_those_of_arch(name, peer):
    errors, y = getattr(pytest.importorskip("arch.univariate"), peer)(), np.linspace(-4, 4, 9)
    values, reference = CASES[name]
    mean, variance, *shapes = values.values()
    expected = errors.loglikelihood(shapes, y - mean, np.full(9, variance), individual=True)
    np.testing.assert_allclose(reference(y, **values), expected)


@pytest.mark.parametrize("name", SHAPES)
def test_partial_moments_and_their_derivatives(name):
    def ours(shapes):
        density = densities.BY_NAME[name]("variance", **shapes)
        both = jax.numpy.stack([absolute_mean(density) / 2, lower_half_variance(density)])
        return both, both

    def exact(shapes):
        size, weights = (a.ravel() for a in panels(np.geomspace(1e-6, 1e10, 3000)))
        masses = weights * np.exp(CASES[name][1](-size, mean=0, variance=1, **shapes))
        return np.array([size, size**2]) @ masses

    measure = jax.jit(jax.jacfwd(ours, has_aux=True))
    for shapes in SHAPES[name]:
        slopes, values = measure(shapes) if shapes else ({}, ours(shapes)[0])
        np.testing.assert_allclose(values, exact(shapes), rtol=1e-7)
        for key in list(shapes)[-1:]:
            above, below = (exact(shapes | {key: shapes[key] + step}) for step in (1e-3, -1e-3))
            np.testing.assert_allclose(slopes[key], (above - below) / 2e-3, atol=2e-5)


def test_hansens_draws_are_differentiable_in_the_skew():
    def shortfall(skew):
        density = densities.HansenSkewT(df=8.0, skew=skew)
        keys = jax.random.split(jax.random.key(0), 200_000)
        draws = jax.vmap(density.sample, (0, None))(keys, np.float64(0))
        return jax.numpy.stack([(draws.clip(max=0) ** 2).mean(), lower_half_variance(density)])

    simulated, exact = jax.jit(jax.jacfwd(shortfall))(-0.4)
    np.testing.assert_allclose(simulated, exact, rtol=0.03)


def test_the_ged_has_its_expected_curvature_in_the_mean():
    def log_density(mean):
        return densities.StandardisedGED(mean=mean, shape=1.0).log_density(0.3, np.log(4.0))

    # Laplace's density with variance 4 has scale √2.
    assert jax.jit(jax.hessian(log_density))(0.1) == pytest.approx(-0.5)
