"""Size classes, so that one compiled program serves many lengths."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

SHORTEST_SERIES = 128
# From here on, the work that padding wastes can outweigh compiling.
FINER_FROM = 2**14
# Up to this many series, an accelerator takes no longer over more of them.
FINER_CHUNKS_FROM = 2**10
_ALIGNMENT, _LARGE_BYTES = 64, 2**20


def size_class(size: int, smallest: int = SHORTEST_SERIES) -> int:
    """The capacity that holds ``size``: the next power of two, or three quarters of a large one."""
    power = max(1 << (int(size) - 1).bit_length(), smallest)
    return power // 4 * 3 if FINER_FROM < size <= power // 4 * 3 else power


def chunk_class(count: int) -> int:
    """The chunk that holds this many series: a power of two, or whole eighths of a large one."""
    power = 1 << (count - 1).bit_length()
    step = power // 8 if count > FINER_CHUNKS_FROM else power
    return -(-count // step) * step


def padded(y: np.ndarray, capacity: int) -> np.ndarray:
    """With missing rows up to the capacity."""
    return _filled(y, capacity, np.nan)


def padded_inputs(x: Any, capacity: int) -> Any:
    """With the last row repeated, since a model can take that one."""
    return jax.tree.map(lambda rows: _filled(rows, capacity, None), x)


def _filled(rows: np.ndarray, capacity: int, value: Any) -> np.ndarray:
    return rows if len(rows) == capacity else stacked([rows], capacity, value)[0]


def stacked(series: Sequence[np.ndarray], capacity: int, value: Any = None) -> np.ndarray:
    """One array for all, each padded with the value, or by default with its own last row."""
    shape, *others = {rows.shape[1:] for rows in series}
    if others:
        raise ValueError(f"the rows of a batch need one shape, but have {shape} and {others[0]}")
    whole = _aligned((len(series), capacity, *shape), series[0].dtype)
    for place, rows in zip(whole, series, strict=True):
        place[: len(rows)], place[len(rows) :] = rows, rows[-1] if value is None else value
    return whole


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA on a CPU can read where it lies, if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE_BYTES:
        return np.empty(shape, dtype)
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)
