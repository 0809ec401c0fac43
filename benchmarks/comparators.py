"""The published estimator in other units, and the online filters on outliers and on a jump."""

import time
import warnings

import equinox as eqx
import jax
import numpy as np

import scorefilt_jax as sf
from benchmarks.harness import print_table
from scorefilt_jax import robust
from scorefilt_jax.robust import simulators

RULES = {
    "Kalman": robust.Threshold(np.inf),
    "`Threshold()`": robust.Threshold(),
    "`FastUpdating()`": robust.FastUpdating(),
    "`InverseMultiquadric(2)`": robust.InverseMultiquadric(2.0),
    "`Mahalanobis(3)`": robust.Mahalanobis(3.0),
    "`NoiseThreshold(6)`": robust.NoiseThreshold(6.0),
}


def draw(design: str, count: int) -> simulators.Sample:
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(jax.jit(jax.vmap(simulators.DESIGNS[design]))(keys))


def published_units(count: int = 10) -> None:
    samples, rows = draw("base: 10% shifted by 5", count), []
    for scale in (0.01, 1, 10, 100):
        start = time.process_time()
        fits = robust.fit_many(
            sf.kalman.DCRW(), scale * samples.y, method="published", chunk_size=1
        )
        seconds = (time.process_time() - start) / count
        answered = fits.status != sf.Status.HALF_FLAGGED
        flags, truth = fits.outliers[answered], samples.outliers[answered]
        found = [np.mean(flags[truth]), np.mean(np.sum(flags & ~truth, axis=1))]
        rows.append([scale, count - answered.sum(), *(found if answered.any() else "––"), seconds])
    header = ["data multiplied by", "no answer", "outliers found", "false flags", "CPU seconds"]
    print_table(f"Published method, {count} series (the first row compiles)", header, rows)


@eqx.filter_jit
def forecasts(online: robust.OnlineFilter, ys: jax.Array) -> jax.Array:
    return jax.vmap(lambda y: online.filter(y).forecasts)(ys)


def online_errors(count: int = 100) -> None:
    designs = ("clean", "base: 10% shifted by 5", "10% in a cluster", "jump of 15")
    samples = [draw(design, count) for design in designs]
    model = sf.kalman.DCRW(0.8, 0.1, 0.4, initial_mean=np.zeros(4))

    def error(rule: robust.rules.Rule, sample: simulators.Sample) -> float:
        errors = np.asarray(forecasts(robust.OnlineFilter(model, rule), sample.y)) - sample.clean
        return float(np.mean(np.sum(errors**2, axis=2)))

    rows = [[name, *(error(rule, sample) for sample in samples)] for name, rule in RULES.items()]
    print_table(f"Mean squared forecast error, {count} series", ["rule", *designs], rows)


def main() -> None:
    with warnings.catch_warnings(action="ignore"):
        published_units()
    online_errors()


if __name__ == "__main__":
    main()
