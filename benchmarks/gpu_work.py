"""What the GPU benchmark checks and times."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import scorefilt_jax as sf
from benchmarks.series import POISSON, poisson_counts

Work = Callable[[], Any]

RANDOM = np.random.default_rng(0)
STATES = np.sin(np.arange(2500) / 40) + np.sin(np.arange(2500) / 11) / 2
COUNTS = RANDOM.poisson(np.exp(STATES), (6, 2500)).astype(float)
RETURNS = np.exp(STATES) * RANDOM.standard_t(6, 2500)
TRACKS = RANDOM.normal(size=(3, 200, 2)).cumsum(axis=1) + RANDOM.normal(size=(3, 200, 2))
TRACKS[:, 5::20] += 12
# The mean, persistence and learning rate at which a gradient is taken.
POINT = np.array([0.0, 0.98, 0.1])
TOLERANCE = 1e-8

# A thread per series; time is the slow axis of y, so neighbouring threads read neighbours.
KERNEL = """
extern "C" __global__ void poisson(const double* y, int rows, int series, double mean,
                                   double persistence, double rate, double* out) {
  int i = blockDim.x * blockIdx.x + threadIdx.x;
  if (i >= series) return;
  double deviation = 0, log_rate = log(rate), total = 0, by[3] = {0, 0, 0}, slope[3] = {0, 0, 0};
  for (int t = 0; t < rows; ++t) {
    double count = y[(long long)t * series + i], prediction = mean + persistence * deviation;
    by[0] = 1 + persistence * by[0];
    by[1] = deviation + persistence * by[1];
    by[2] *= persistence;
    double score = count - exp(prediction);
    total += count * prediction + score - count - lgamma(count + 1);
    for (int k = 0; k < 3; ++k) slope[k] += score * by[k];
    double z = log_rate + prediction + rate * count, low = fmax(z + 3.3, 0.0);
    double u = z > 1 ? log(z) * z / (z + 1) : z - low * low * (0.0445 + 0.0022 * low);
    for (int k = 0; k < 2; ++k) {
      double grown = exp(u), inverse = 1 / (1 + grown);
      double newton = (u + grown - z) * inverse, bend = grown * inverse;
      u -= newton * (1 - newton * bend / 2) / (1 - newton * bend * (1 - newton / 6));
    }
    double damping = 1 / (1 + z - u);
    deviation = u - log_rate - mean;
    by[0] = by[0] * damping - 1;
    by[1] *= damping;
    by[2] = (by[2] + count - (z - u) / rate) * damping;
  }
  out[4 * i] = total;
  for (int k = 0; k < 3; ++k) out[4 * i + k + 1] = slope[k];
}
"""


def _poisson(values: jax.Array, y: jax.Array) -> jax.Array:
    return sf.filter(sf.ScoreFilter(POISSON.density, None, *values), y).log_likelihood


def _converged(fits: sf.Fit) -> sf.Fit:
    assert np.all(fits.converged), fits.message
    return fits


def _fitted(fit: sf.Fit) -> Any:
    return _converged(fit).log_likelihood, fit.parameters, fit.std_errors


def _robustly_fitted() -> Any:
    fits = _converged(sf.robust.fit_many(sf.kalman.DCRW(), TRACKS))
    return fits.log_likelihood, fits.outliers, fits.fitted


def _gradients() -> Any:
    """Of short series, and of ones long enough to be divided among threads."""
    score = jax.jit(jax.value_and_grad(_poisson))
    kalman = jax.jit(jax.value_and_grad(lambda model, y: model.log_likelihood(y)))
    return (
        [score(POINT, y) for y in (COUNTS[0], np.tile(COUNTS[0], 8))],
        [kalman(sf.kalman.LocalLevel(), y) for y in (RETURNS, np.tile(RETURNS, 2))],
    )


def _simulated() -> Any:
    models = POISSON, sf.ScoreFilter(sf.densities.Normal()), sf.kalman.DCRW()
    return [sf.simulate(model, 300, key=1) for model in models]


CHECKED: dict[str, Work] = {
    "Poisson fits": lambda: _fitted(sf.fit_many(POISSON, COUNTS)),
    "volatility fit": lambda: _fitted(sf.fit(sf.ScoreFilter(sf.densities.StudentT()), RETURNS)),
    "Kalman fits": lambda: _fitted(sf.fit_many(sf.kalman.LocalLevel(), TRACKS[..., 0])),
    "robust fits": _robustly_fitted,
    "gradients": _gradients,
    "simulation": _simulated,
}


def difference(name: str) -> float:
    """The largest between the first device's numbers and the CPU's, relative to 1 + their size."""
    results = []
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        with jax.default_device(device):
            leaves = jax.tree.leaves(CHECKED[name]())
        results.append(np.concatenate([np.ravel(leaf).astype(float) for leaf in leaves]))
    found, expected = results
    same = (found == expected) | (np.isnan(found) & np.isnan(expected))
    return float(np.max(np.where(same, 0, abs(found - expected) / (1 + abs(expected)))))


def _by_time(series: int, rows: int) -> jax.Array:
    return jnp.tile(poisson_counts(256, rows).T, (1, series // 256))


def gradient(series: int, rows: int, by_time: bool = True) -> Work:
    ys = _by_time(series, rows) if by_time else _by_time(series, rows).T
    program = jax.jit(jax.vmap(jax.value_and_grad(_poisson), (None, int(by_time))))
    return lambda: program(POINT, ys)


def gradient_by_hand(series: int, rows: int) -> Work:
    import cupy

    ys, out = cupy.from_dlpack(_by_time(series, rows)), cupy.empty((series, 4))
    kernel = cupy.RawKernel(KERNEL, "poisson")

    def work() -> None:
        kernel((series // 128,), (128,), (ys, np.int32(rows), np.int32(series), *POINT, out))
        cupy.cuda.Device().synchronize()

    work()
    np.testing.assert_allclose(np.column_stack(gradient(256, rows)()), out.get()[:256], 1e-7)
    return work


def fits(series: int, rows: int) -> Work:
    counts = np.resize(poisson_counts(min(series, 5000), rows), (series, rows))
    return lambda: _converged(sf.fit_many(POISSON, counts)).log_likelihood


def robust_fits(series: int, rows: int) -> Work:
    keys = jax.random.split(jax.random.key(0), series)
    ys = np.asarray(jax.jit(jax.vmap(lambda key: sf.robust.simulators.track(key, rows).y))(keys))
    return lambda: sf.robust.fit_many(sf.kalman.DCRW(), ys).log_likelihood
