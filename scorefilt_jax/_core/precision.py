"""Running a model in float32 while JAX is in float64, if its user has cast it so.

Data are always converted to JAX's default type first, so only a model can ask for float32.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import numpy as np

from scorefilt_jax._core.trees import Tree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def count_single(tree: object) -> int:
    """How many leaves are float32 arrays."""
    return sum(getattr(leaf, "dtype", None) == np.float32 for leaf in jax.tree.leaves(tree))


def asks_for_single(tree: object) -> bool:
    return bool(jax.enable_x64.value and count_single(tree))


def as_single(tree: Tree) -> Tree:
    def cast(leaf: Any) -> Any:
        return leaf.astype(np.float32) if eqx.is_inexact_array(leaf) else leaf

    return jax.tree.map(cast, tree)


def in_single(function: Callable[..., Result], *arguments: object, **options: object) -> Result:
    arguments, options = as_single((arguments, options))
    with jax.enable_x64(False):
        return function(*arguments, **options)


def in_own_precision(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function whose first argument is a model."""

    @functools.wraps(method)
    def run(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if asks_for_single(arguments[0]):
            return in_single(method, *arguments, **options)
        return method(*arguments, **options)

    return run
