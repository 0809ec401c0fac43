"""On a GPU: the Poisson filter against a hand-written CUDA kernel, and large batches of fits."""

import os
from collections.abc import Callable
from typing import Any

# JAX would otherwise reserve most of the memory, and leave CuPy none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import scorefilt_jax as sf
from benchmarks.harness import print_table, side_by_side
from benchmarks.series import POISSON, poisson_counts
from scorefilt_jax._backend.devices import cores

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


def against_cuda(series: int = 65_536, rows: int = 5000) -> None:
    import cupy

    ys, point = np.tile(poisson_counts(256, rows), (series // 256, 1)), np.array([0.0, 0.98, 0.1])
    by_time, out = cupy.asarray(np.ascontiguousarray(ys.T)), cupy.empty((series, 4))
    kernel, on_device = cupy.RawKernel(KERNEL, "poisson"), jax.device_put(ys)

    def by_hand() -> None:
        kernel((series // 128,), (128,), (by_time, np.int32(rows), np.int32(series), *point, out))
        cupy.cuda.Device().synchronize()

    def one(values: jax.Array, y: jax.Array) -> jax.Array:
        return sf.filter(sf.ScoreFilter(POISSON.density, None, *values), y).log_likelihood

    ours = jax.jit(jax.vmap(jax.value_and_grad(one), (None, 0)))
    mine, peer = side_by_side(lambda: ours(point, on_device), by_hand)
    np.testing.assert_allclose(np.column_stack(ours(point, on_device)), out.get(), 1e-7)
    print_table(
        f"Poisson implicit log-likelihood and gradient, {series} series of {rows}",
        ["ours, ms", "CUDA, ms", "times the kernel's time", "compile, s"],
        [[1e3 * mine.warm, 1e3 * peer.warm, mine.warm / peer.warm, mine.compile]],
    )


def on_cpu(work: Callable[[], Any]) -> Callable[[], Any]:
    def there() -> Any:
        with jax.default_device("cpu"):
            return work()

    return there


def fits() -> None:
    counts = poisson_counts(10_000, 5000)
    returns = np.sqrt(1 + counts[0]) * np.random.default_rng(1).standard_t(7, 5000)
    keys = jax.random.split(jax.random.key(0), 1000)
    tracks = np.asarray(jax.jit(jax.vmap(sf.robust.simulators.track))(keys).y)
    works: dict[str, Callable[[], Any]] = {
        "10,000 Poisson fits, T = 5000": lambda: sf.fit_many(
            sf.ScoreFilter(POISSON.density), counts
        ),
        "1000 robust fits, n = 200": lambda: sf.robust.fit_many(sf.kalman.DCRW(), tracks),
        "one Student-t fit, T = 5000": lambda: sf.fit(
            sf.ScoreFilter(sf.densities.StudentT()), returns
        ),
    }
    rows = []
    for name, work in works.items():
        gpu, cpu = side_by_side(work, on_cpu(work), repeats=2)
        converged = np.mean(work().converged)
        rows.append([name, gpu.warm, cpu.warm, cpu.warm / gpu.warm, converged, gpu.compile])
    header = [
        "work",
        "GPU, s",
        f"{cores()} CPU cores, s",
        "times faster",
        "converged",
        "compile, s",
    ]
    print_table("Fits", header, rows)


def main() -> None:
    if jax.default_backend() != "gpu":
        print("\nJAX sees no GPU, so the GPU benchmarks were not run.")
        return
    against_cuda()
    fits()
    print(f"\nPeak device memory: {jax.devices()[0].memory_stats()['peak_bytes_in_use'] >> 20} MB")


if __name__ == "__main__":
    main()
