"""From a user's function to the numbers of a chunk of replications."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend import devices
from scorefilt_jax._backend.programs import Program
from scorefilt_jax._backend.threads import in_threads
from scorefilt_jax._host.summary import entry_names
from scorefilt_jax.experiments.grid import Setting
from scorefilt_jax.experiments.results import Chunk, Columns

# A CPU takes this many replications at a time whatever the chunk, so each one meets the same
# machine code, and the same rounding, under any chunk size and device count.
CPU_LANES = 8
BATCHED_CHUNK, SMALLEST_CHUNK, LARGEST_CHUNK = 32, 32, 4096


class Job(NamedTuple):
    """A chunk to compute."""

    position: int
    start: int
    stop: int


def default_chunk_size(replications: int, batched: bool) -> int:
    """On a CPU, small enough that a kill loses little; elsewhere, enough to fill the device."""
    size = BATCHED_CHUNK if batched else min(max(replications // 32, SMALLEST_CHUNK), LARGEST_CHUNK)
    return devices.suited(size, LARGEST_CHUNK) * devices.count()


def keys_of(seed: Any, replications: Any) -> Array:
    """The random key of each replication, from its number alone."""
    return jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), replications)


def on_host(
    function: Callable[..., Any], settings: list[Setting], seed: int, jobs: Sequence[Job]
) -> Iterator[Chunk]:
    """Call a function of a chunk of keys, for each job in turn."""
    for position, start, stop in jobs:
        keys = _compiled_keys(np.asarray(seed), np.arange(start, stop))
        outputs = _by_label(function(keys, **settings[position]))
        yield Chunk(position, start, _columns(outputs.items(), stop - start))


_compiled_keys = Program(keys_of)


def on_devices(
    function: Callable[..., Any],
    settings: list[Setting],
    seed: int,
    jobs: Sequence[Job],
    traced: Sequence[str],
) -> Iterator[Chunk]:
    """Compile a function of one key, and run the jobs on every core and local device."""
    unit = devices.count() * devices.suited(CPU_LANES, 1)
    capacity = -(-max((job.stop - job.start for job in jobs), default=0) // unit) * unit
    # Each run traces afresh, since the globals that the function reads may have changed.
    compiled = Program(
        lambda *given: devices.over_devices(functools.partial(_replicate, function), *given)
    )

    def compute(job: Job) -> Chunk:
        setting, count = settings[job.position], job.stop - job.start
        values = [np.asarray(v) if name in traced else v for name, v in setting.items()]
        numbers = np.arange(job.start, job.start + capacity)
        labels, outputs = compiled(numbers, (np.asarray(seed), tuple(setting), values))
        used = (np.asarray(output)[:count] for output in outputs)
        return Chunk(job.position, job.start, _columns(zip(labels, used, strict=True), count))

    return in_threads(compute, jobs)


def _replicate(
    function: Callable[..., Any], numbers: Array, shared: tuple[Array, Any, Any]
) -> tuple[list[tuple[str, str]], list[Array]]:
    seed, names, values = shared
    # Apart from the values, because JAX sorts the keys of a dict.
    labels: list[tuple[str, str]] = []

    def one(key: Array) -> list[Array]:
        outputs = _by_label(function(key, **dict(zip(names, values, strict=True))))
        labels[:] = outputs
        return [jnp.asarray(output) for output in outputs.values()]

    blocks = numbers.reshape(-1, devices.suited(CPU_LANES, len(numbers)))
    outputs = jax.lax.map(lambda block: jax.vmap(one)(keys_of(seed, block)), blocks)
    return labels, [output.reshape(len(numbers), *output.shape[2:]) for output in outputs]


def _by_label(returned: Any) -> dict[tuple[str, str], Any]:
    """What the function returned, by method and measure."""
    if not isinstance(returned, Mapping):
        raise ValueError(
            "the function must return a dict of numbers by measure, or a dict of those by "
            f"method, but it returned a {type(returned).__name__}"
        )
    outputs: dict[tuple[str, str], Any] = {}
    for name, value in returned.items():
        if isinstance(value, Mapping):
            outputs |= {(str(name), str(measure)): v for measure, v in value.items()}
        else:
            outputs["", str(name)] = value
    return outputs


def _columns(outputs: Any, count: int) -> Columns:
    """A column for each number; an array of them becomes ``measure[0]``, ``measure[1]``, ..."""
    columns = {}
    for (method, measure), output in outputs:
        values = np.asarray(output)
        if values.shape[:1] != (count,) or not np.can_cast(values.dtype, float):
            raise ValueError(
                f"{method} {measure} must hold real numbers for each of the {count} keys, but it "
                f"has shape {values.shape} and type {values.dtype}".strip()
            )
        names = entry_names(measure, values.shape[1:])
        for name, column in zip(names, values.reshape(count, len(names)).T, strict=True):
            columns[method, name] = column.astype(float)
    if not columns:
        raise ValueError("the function returned no numbers")
    return columns
