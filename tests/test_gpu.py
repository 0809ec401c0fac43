"""Whole results on a GPU against the same on the CPU, and which of the two does the work."""

import jax
import numpy as np
import pytest

import scorefilt_jax as sf
from benchmarks import gpu_work
from scorefilt_jax._backend import devices
from scorefilt_jax._backend.kernels import launch, source
from scorefilt_jax._backend.kernels.operations import UnsupportedError

pytestmark = pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX sees no GPU")


@pytest.mark.parametrize("name", gpu_work.CHECKED)
def test_results_agree_with_the_cpu(name):
    assert gpu_work.difference(name) <= gpu_work.TOLERANCE


def test_a_short_fit_runs_on_the_cpu_unless_its_model_was_put_on_the_gpu():
    model, y = sf.kalman.LocalLevel(), sf.io.nile()[1]
    for given, platform in ((model, "cpu"), (jax.device_put(model, launch.device()), "gpu")):
        fit = sf.fit(given, y)
        assert {device.platform for device in fit.model.state_variance.devices()} == {platform}
        assert sf.log_likelihood(fit.model, y) == pytest.approx(fit.log_likelihood, abs=1e-6)


def test_a_large_batch_has_the_fits_of_single_series():
    count = devices.FEWEST_A_CORE * devices.cores()
    moves, noise = np.random.default_rng(0).normal(size=(2, count, 90))
    ys = moves.cumsum(axis=1) + noise
    fits = sf.fit_many(sf.kalman.LocalLevel(), ys)
    one = sf.fit(sf.kalman.LocalLevel(), ys[-1])
    assert fits.log_likelihood[-1] == pytest.approx(one.log_likelihood, abs=1e-6)


def test_a_kernel_that_the_driver_refuses_is_found_out_and_harms_nothing(monkeypatch):
    text = f'extern "C" __global__ void {source.NAME}(const int* sizes, int* result) {{}}'
    with monkeypatch.context() as patch, pytest.raises(UnsupportedError, match="does not load"):
        patch.setattr(launch, "PTX_VERSION", "99.0")
        launch.require_loading(text, 1, 1, launch.device())
    launch.require_loading(text + "\n", 1, 1, launch.device())
