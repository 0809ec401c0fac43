"""Many series through one compiled function, in chunks, on every core and local device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import numpy as np
from tqdm import tqdm

from scorefilt_jax._backend import devices
from scorefilt_jax._backend.devices import cores
from scorefilt_jax._backend.old_devices import Resident
from scorefilt_jax._backend.threads import in_threads
from scorefilt_jax._core.model import Model

# Rows of data in a chunk. On a CPU, each core works on a chunk of its own.
CPU_CHUNK_ROWS = 2**18
CPU_CHUNK_SERIES = 256
# The series that a core evaluates at once, on its vector units.
CPU_LANES = 8
# A chunk's share of an accelerator's memory, which holds two at a time.
MEMORY_SHARE = 0.25
# Series share a shape, and so a compilation, if none is this many times longer than another.
LENGTH_RATIO = 4

Series = tuple[Model, Any, Any]  # a prepared model, y and x


@dataclass(frozen=True)
class Batch:
    """Checked series. One that failed its checks has ``None`` and an entry in ``errors``.

    Chunks are sized for series ``like`` the one given, or else like the first.
    """

    series: list[Series | None]
    errors: dict[int, str]
    like: Series | None = None

    @classmethod
    def of(
        cls, prepare: Callable[[Any, Any, Any], Series], models: Any, ys: Any, xs: Any = None
    ) -> "Batch":
        """Run ``prepare(model, y, x)`` on each series, keeping each ``ValueError`` as a message.

        ``models`` is one model or a list. ``ys`` is an array with a series per row, a list of
        series, or a DataFrame with a series per column. ``xs`` has an entry for each series.
        """
        ys = split_series(ys)
        if not isinstance(models, Sequence):
            models = [models] * len(ys)
        xs = split_inputs(xs) or [None] * len(ys)
        for name, given in (("models", models), ("x", xs)):
            if len(given) != len(ys):
                raise ValueError(f"there are {len(ys)} series, but {name} has {len(given)} entries")
        batch = cls([], {})
        for index, given in enumerate(zip(models, ys, xs, strict=True)):
            try:
                batch.series.append(prepare(*given))
            except ValueError as error:
                batch.series.append(None)
                batch.errors[index] = str(error)
        if len(batch.errors) == len(ys):
            raise ValueError(f"no series can be used; for the first, {batch.errors[0]}")
        return batch

    @property
    def lengths(self) -> np.ndarray:
        return np.array([0 if series is None else len(series[1]) for series in self.series])

    def map(
        self,
        function: Callable[..., Any],
        *options: Any,
        chunk_size: int | None = None,
        progress: bool = False,
    ) -> Any:
        """``apply`` for ``function(models, ys, xs, *options)``, compiled and run on all devices.

        Define ``function`` at module level, or every call compiles it again.
        """
        return self.apply(
            lambda *stacked: Resident(stacked).run(function, *options), chunk_size, progress
        )

    def apply(
        self,
        function: Callable[..., Any],
        chunk_size: int | None = None,
        progress: bool = False,
        shape: tuple[int, int] | None = None,
    ) -> Any:
        """Call ``function(models, ys, xs)`` on stacked chunks, and join the results.

        Series are padded with missing rows. Results come back as NumPy arrays in the order of
        the series, filled with NaN (or 0) for a series with an error and for rows beyond a
        chunk's length. ``shape`` fixes the series and rows of every chunk, so that several
        batches share a compilation.
        """
        if shape is None:
            chunks = list(
                _chunks(self.lengths, chunk_size, self.like or next(filter(None, self.series)))
            )
        else:
            waiting = np.flatnonzero(self.lengths)
            chunks = [(waiting[i : i + shape[0]], *shape) for i in range(0, len(waiting), shape[0])]

        def run(chunk: tuple[np.ndarray, int, int]) -> Any:
            indices, size, length = chunk
            filled = [self.series[i] for i in np.resize(indices, size)]
            return jax.device_get(function(*stack(filled, length)))

        joined = None
        with tqdm(total=len(self.series), unit="series", disable=not progress) as bar:
            for (indices, _, _), result in zip(chunks, in_threads(run, chunks), strict=True):
                joined = _place(joined, result, indices, len(self.series))
                bar.update(len(indices))
        return joined


def split_series(data: Any) -> list[Any]:
    if hasattr(data, "columns"):
        return [column for _, column in data.items()]
    if hasattr(data, "shape"):
        if len(data.shape) < 2:
            raise ValueError(f"a batch needs one series per row, but its shape is {data.shape}")
        data = np.asanyarray(data)
    if isinstance(data, dict) or len(data) == 0:
        raise ValueError("a batch must be an array, a DataFrame or a list with at least one series")
    return list(data)


def split_inputs(xs: Any) -> list[Any] | None:
    if isinstance(xs, dict):
        columns = map(split_series, xs.values())
        return [dict(zip(xs, rows, strict=True)) for rows in zip(*columns, strict=True)]
    return None if xs is None else split_series(xs)


def rows_at_once(model: Model, y: Any, x: Any) -> int:
    """How many rows of series like this one make a chunk."""
    if devices.on_cpu():
        return CPU_CHUNK_ROWS
    memory = jax.local_devices(backend=devices.platform())[0].memory_stats() or {}
    # For each row, a gradient keeps about eight matrices and four copies of the inputs.
    numbers = 8 * (model.state_size(x) + y[0].size) ** 2
    numbers += 4 * sum(inputs[0].size for inputs in jax.tree.leaves(x))
    return int(MEMORY_SHARE * memory.get("bytes_limit", 2**33) / (numbers * y.itemsize))


def _chunks(
    lengths: np.ndarray, size: int | None, example: Series
) -> Iterator[tuple[np.ndarray, int, int]]:
    """The members of each chunk, longest series first, with the shape that it is padded to."""
    if size is not None and size < 1:
        raise ValueError(f"chunk_size must be at least 1, but it is {size}")
    waiting = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
    n_dev = devices.count()
    while len(waiting):
        length = int(lengths[waiting[0]])
        group, waiting = np.split(waiting, [np.sum(lengths[waiting] * LENGTH_RATIO > length)])
        fitting = rows_at_once(*example) // length
        if devices.on_cpu():
            fitting += -fitting % CPU_LANES if fitting > CPU_LANES else 0
            fitting = min(fitting, CPU_CHUNK_SERIES, -(-len(group) // cores()))
        members = min(size or max(fitting, 1) * n_dev, len(group))
        for start in range(0, len(group), members):
            yield group[start : start + members], -(-members // n_dev) * n_dev, length


def stack(series: list[Any], length: int) -> Series:
    """Prepared series as one, with a leading axis on every array."""

    def padded(rows: np.ndarray, **how: Any) -> np.ndarray:
        if len(rows) == length:
            return rows
        return np.pad(rows, [(0, length - len(rows))] + [(0, 0)] * (rows.ndim - 1), **how)

    def stack_leaves(*leaves: Any) -> Any:
        if not eqx.is_array(leaves[0]):
            return leaves[0]
        if all(leaf is leaves[0] for leaf in leaves):
            return np.repeat(np.asarray(leaves[0])[None], len(leaves), axis=0)
        return np.stack(leaves)

    models, ys, xs = zip(*series, strict=True)
    return (
        jax.tree.map(stack_leaves, *models),
        np.stack([padded(y, constant_values=np.nan) for y in ys]),
        jax.tree.map(lambda *inputs: np.stack([padded(x, mode="edge") for x in inputs]), *xs),
    )


def member(stacked: Any, index: Any) -> Any:
    """Index the leading axis of every array in a pytree."""
    return jax.tree.map(lambda leaf: leaf[index] if eqx.is_array(leaf) else leaf, stacked)


# Several times faster than ``device_put`` for a few small arrays.
_to_device = jax.jit(lambda arrays: arrays)


def take(models: Any, index: int) -> Any:
    """One model of a stack, on the device."""
    leaves, structure = jax.tree.flatten(models)
    arrays = iter(_to_device([np.asarray(a)[index, ...] for a in leaves if eqx.is_array(a)]))
    return jax.tree.unflatten(structure, [next(arrays) if eqx.is_array(a) else a for a in leaves])


def _place(joined: Any, result: Any, indices: np.ndarray, count: int) -> Any:
    """Write a chunk's results into arrays for the whole batch, which the first chunk shapes."""

    def blank(leaf: Any) -> Any:
        fill = np.nan if eqx.is_inexact_array(leaf) else 0
        return np.full((count, *leaf.shape[1:]), fill, leaf.dtype) if eqx.is_array(leaf) else leaf

    joined = jax.tree.map(blank, result) if joined is None else joined
    for whole, part in zip(jax.tree.leaves(joined), jax.tree.leaves(result), strict=True):
        if eqx.is_array(part):
            whole[(indices, *map(slice, part.shape[1:]))] = part[: len(indices)]
    return joined
