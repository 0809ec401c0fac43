"""Whole results on a GPU against the same on the CPU."""

import jax
import numpy as np
import pytest

import scorefilt_jax as sf

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU")
RANDOM = np.random.default_rng(0)
STATES = np.sin(np.arange(2500) / 40) + np.sin(np.arange(2500) / 11) / 2
COUNTS = RANDOM.poisson(np.exp(STATES), (6, 2500)).astype(float)
RETURNS = np.exp(STATES) * RANDOM.standard_t(6, 2500)
TRACKS = RANDOM.normal(size=(3, 200, 2)).cumsum(axis=1) + RANDOM.normal(size=(3, 200, 2))
TRACKS[:, 5::20] += 12


def fitted(fit):
    return fit.converged, fit.log_likelihood, fit.parameters, fit.std_errors


def robustly_fitted():
    fits = sf.robust.fit_many(sf.kalman.DCRW(), TRACKS)
    return fits.converged, fits.log_likelihood, fits.outliers, fits.fitted


WORK = {
    "Poisson fits": lambda: fitted(sf.fit_many(sf.ScoreFilter(sf.densities.Poisson()), COUNTS)),
    "volatility fit": lambda: fitted(sf.fit(sf.ScoreFilter(sf.densities.StudentT()), RETURNS)),
    "Kalman fits": lambda: fitted(sf.fit_many(sf.kalman.LocalLevel(), TRACKS[..., 0])),
    "robust fits": robustly_fitted,
}


@pytest.mark.parametrize("name", WORK)
def test_fits_agree_with_the_cpu(name):
    with jax.default_device("cpu"):
        expected = WORK[name]()
    found = WORK[name]()
    assert np.all(found[0])
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-8)
