"""Work that the tests repeat on several devices and in several processes."""

import json
import os
import sys
from pathlib import Path

import jax
import numpy as np

import scorefilt_jax as sf

SERIES = np.random.default_rng(0).normal(size=(6, 30))


def replicate(key, scale):
    return {"spread": jax.numpy.exp(scale * jax.random.normal(key, (37,))).std()}


def experiment(**options):
    grid = {"scale": [0.5, 1.0, 1.5]}
    results = sf.experiments.run(replicate, grid, traced=["scale"], progress=False, **options)
    return results.rows()["value"].tolist()


def batches():
    """Five series, which three devices cannot share evenly; one is short and one is refused."""
    means = np.exp(1 + np.sin(np.arange(150) / 8))
    ys = list(np.random.default_rng(0).poisson(means, (5, 150)).astype(float))
    ys[1], ys[3] = ys[1][:90], -ys[3]
    fits = sf.fit_many(sf.ScoreFilter(sf.densities.Poisson()), ys, chunk_size=5)
    return {
        "status": fits.status.tolist(),
        "log_likelihood": fits.log_likelihood.tolist(),
        "estimates": list(map(list, fits.parameters.values())),
        "std_errors": list(map(list, fits.std_errors.values())),
        "filtered": sf.filter_many(fits, ys, chunk_size=5).filtered.tolist(),
    }


def listening():
    """The addresses on which this process accepts connections, as Linux writes them."""
    own = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def filters(y):
    models = sf.kalman.LocalLevel(), sf.ScoreFilter(sf.densities.Normal())
    return sum(sf.filter(model, y).log_likelihood for model in models)


def sharded_by_the_user():
    """By each of the three ways that JAX offers."""
    split, kinds = jax.P("series"), jax.sharding.AxisType
    found = []
    for kind in (kinds.Auto, kinds.Explicit):
        with jax.set_mesh(jax.make_mesh((3,), ("series",), axis_types=(kind,))):
            ys = jax.device_put(SERIES, split)
            found.append(jax.jit(jax.vmap(filters))(ys))
            if kind == kinds.Explicit:
                found.append(jax.jit(jax.shard_map(jax.vmap(filters), out_specs=split))(ys))
    return [np.asarray(values).tolist() for values in found]


def on_devices():
    found = {"experiment": experiment(replications=29), "devices": jax.local_device_count()}
    return found | batches() | {"own": sharded_by_the_user()}


def on_hosts(coordinator, process, folder):
    sf.experiments.connect(coordinator, 2, int(process))
    found, path = {}, Path(folder) / f"saved-{process}"
    experiment(replications=11, chunk_size=4, path=path)
    found["experiment"] = experiment(replications=29, chunk_size=8, path=path)

    def whose(keys, fails=False):
        if fails and process == "1":
            raise ValueError("out of luck")
        return {"process": np.full(len(keys), int(process))}

    options = {"batched": True, "replications": 3, "chunk_size": 1, "progress": False}
    found["whose"] = sf.experiments.run(whose, **options).values("process").tolist()
    for name, change in {
        "error": {"grid": {"fails": True}},
        "seeds": {"seed": int(process)},
        "file": {"path": path},
    }.items():
        try:
            sf.experiments.run(whose, **options | change)
        except ValueError as error:
            found[name] = str(error)
    return found | {"listening": listening()}


if __name__ == "__main__":
    print(json.dumps(on_hosts(*sys.argv[1:]) if sys.argv[1:] else on_devices()))
