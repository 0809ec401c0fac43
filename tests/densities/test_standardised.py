"""The families whose errors have mean 0 and variance 1."""

import jax
import numpy as np
import pytest

from scorefilt_jax import densities
from tests.densities.cases import CASES, panels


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


def test_hansens_draws_are_differentiable_in_the_skew():
    def shortfall(skew):
        density = densities.HansenSkewT(df=8.0, skew=skew)
        keys = jax.random.split(jax.random.key(0), 200_000)
        draws = jax.vmap(density.sample, (0, None))(keys, np.float64(0))
        return (draws.clip(max=0) ** 2).mean()

    def by_quadrature(skew):
        size, weights = (a.ravel() for a in panels(np.geomspace(1e-6, 1e10, 3000)))
        log_pdf = CASES["hansen-skew-t"][1](-size, mean=0, variance=1, df=8.0, skew=skew)
        return size**2 @ (weights * np.exp(log_pdf))

    simulated = jax.jit(jax.jacfwd(shortfall))(-0.4)
    exact = (by_quadrature(-0.399) - by_quadrature(-0.401)) / 2e-3
    np.testing.assert_allclose(simulated, exact, rtol=0.03)


def test_the_ged_has_its_expected_curvature_in_the_mean():
    def log_density(mean):
        return densities.StandardisedGED(mean=mean, shape=1.0).log_density(0.3, np.log(4.0))

    # Laplace's density with variance 4 has scale √2.
    assert jax.jit(jax.hessian(log_density))(0.1) == pytest.approx(-0.5)
