"""Operations on whole pytrees."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Tree = TypeVar("Tree")
ARRAYS = (jax.Array, np.ndarray, np.generic)


def select(condition: ArrayLike, if_true: Tree, if_false: Tree) -> Tree:
    """``jnp.where`` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def blanked(condition: ArrayLike, tree: Tree) -> Tree:
    """With NaN in every float array, if the condition holds."""
    return jax.tree.map(
        lambda a: jnp.where(condition, jnp.nan, a) if eqx.is_inexact_array(a) else a, tree
    )


def member(stacked: Tree, index: object) -> Tree:
    """Index the leading axis of every array."""
    return jax.tree.map(lambda a: a[index] if isinstance(a, ARRAYS) else a, stacked)  # type: ignore[index, call-overload]


def without_gradient(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: jax.lax.stop_gradient(a) if isinstance(a, ARRAYS) else a, tree)


class Static:
    """The part of a pytree that is not arrays. It is a pytree with no leaves, hashed once."""

    def __init__(self, structure: Any, constants: tuple[object, ...]) -> None:
        self.structure, self.constants = structure, constants
        self._hash = hash((structure, constants))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and vars(self) == vars(other)

    def __reduce__(self) -> tuple[object, ...]:
        # Equinox's modules survive pickling, but their structures do not.
        return Static.like, (self.structure.unflatten([0] * len(self.constants)), self.constants)

    @classmethod
    def like(cls, tree: object, constants: tuple[object, ...]) -> Self:
        return cls(jax.tree.structure(tree), constants)

    def join(self, arrays: Sequence[object]) -> Any:
        """The inverse of ``split``."""
        rest = iter(arrays)
        return self.structure.unflatten([next(rest) if c is None else c[1] for c in self.constants])  # type: ignore[index]


jax.tree_util.register_static(Static)


def split(tree: object) -> tuple[list[Any], Static]:
    """The arrays of a pytree, and all the rest."""
    leaves, structure = jax.tree.flatten(tree)
    arrays, constants = [], []
    for leaf in leaves:
        if is_array := isinstance(leaf, ARRAYS):
            arrays.append(leaf)
        # With its type, since 1, 1.0 and True are equal but trace differently.
        constants.append(None if is_array else (type(leaf), leaf))
    return arrays, Static(structure, tuple(constants))
