"""Size classes, so that one compiled program serves many lengths."""

from typing import Any

import jax
import numpy as np

SHORTEST_SERIES = 128
# From here on, the work that padding wastes can outweigh compiling.
FINER_FROM = 2**14


def size_class(size: int, smallest: int = SHORTEST_SERIES) -> int:
    """The capacity that holds ``size``: the next power of two, or three quarters of a large one."""
    power = max(1 << (int(size) - 1).bit_length(), smallest)
    return power // 4 * 3 if FINER_FROM < size <= power // 4 * 3 else power


def padded(y: np.ndarray, capacity: int) -> np.ndarray:
    """With missing rows up to the capacity."""
    return _filled(y, capacity, np.nan)


def padded_inputs(x: Any, capacity: int) -> Any:
    """With the last row repeated, since a model can take that one."""
    return jax.tree.map(lambda rows: _filled(rows, capacity, rows[-1]), x)


def _filled(rows: np.ndarray, capacity: int, value: Any) -> np.ndarray:
    if len(rows) == capacity:
        return rows
    # Several times faster than ``np.pad``.
    whole = np.empty((capacity, *rows.shape[1:]), rows.dtype)
    whole[: len(rows)], whole[len(rows) :] = rows, value
    return whole
