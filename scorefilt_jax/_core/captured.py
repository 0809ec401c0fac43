"""The values that a user's function reads from outside itself.

Compiled code keeps them as they were when it was traced. A model that records them when it is
built differs from one built before they changed, and so gets code of its own.
"""

import contextlib
import functools
import hashlib
import inspect
import numbers
from collections.abc import Iterator
from types import CodeType, FunctionType

import jax
import numpy as np

from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.trees import ARRAYS


def digest(function: object) -> str:
    """Of the numbers, arrays and strings that it names, and those of helpers in its own module."""
    total, seen = hashlib.sha256(), set()

    def visit(value: object, home: object) -> None:
        value = value.func if isinstance(value, functools.partial) else value
        if isinstance(value, numbers.Number | str):
            total.update(repr(value).encode())
        elif isinstance(value, ARRAYS) and not is_traced(value):
            with contextlib.suppress(TypeError):  # A random key is no NumPy array.
                total.update(np.asarray(value).tobytes())
        elif inspect.isfunction(value) and value not in seen and home in (None, value.__module__):
            seen.add(value)
            total.update(value.__code__.co_code + repr(value.__code__.co_consts).encode())
            for leaf in _read_by(value):
                visit(leaf, value.__module__)

    visit(function, None)
    return total.hexdigest()


def _read_by(function: FunctionType) -> Iterator[object]:
    for name in _names(function.__code__):
        with contextlib.suppress(ValueError):  # JAX cannot order the keys of every dict.
            yield from jax.tree.leaves(function.__globals__.get(name))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The cell may not be filled yet.
            yield from jax.tree.leaves(cell.cell_contents)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
