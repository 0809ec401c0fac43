"""An Equinox module with ordinary methods, which prints its values."""

import abc
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
from jax import Array

from scorefilt_jax._core import printing
from scorefilt_jax._core.precision import as_single, count_single


class _KeepsFloat32(type(eqx.Module)):  # type: ignore[misc]
    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        """One stray float32 number costs no precision: all must be given so, as JAX arrays."""
        module = super().__call__(*arguments, **options)
        given = [a for a in jax.tree.leaves((arguments, options)) if isinstance(a, jax.Array)]
        if not (count := count_single(given)):
            return module
        parts = jax.tree.leaves(module, is_leaf=lambda part: hasattr(type(part), "DERIVED"))
        floats = sum(map(eqx.is_inexact_array, parts))
        return as_single(module) if count >= floats else module


# Out of sight of type checkers, which would no longer see a module's fields or constructor.
_METACLASS: dict[str, Any] = {"metaclass": _KeepsFloat32}


class Module(eqx.Module, **_METACLASS):
    """Equinox builds a pytree at every method lookup, which costs as much as checking a series.

    Ordinary methods are also hashable, so ``jax.lax.scan(model.step, ...)`` works.
    """

    __getattribute__ = object.__getattribute__

    def __repr__(self) -> str:
        return printing.call(type(self).__name__, self._printed())

    def _printed(self) -> dict[str, object]:
        """The arguments that ``repr`` shows."""
        return printing.given_fields(self)


# Type checkers take every module for a dataclass, and so would refuse correct calls.
if TYPE_CHECKING:

    class SharedInit(abc.ABC):  # noqa: B024
        """A ``Module`` whose subclasses inherit its ``__init__``, not one made from the fields."""

    class Converted:
        """A field that holds an array, and whose converter takes numbers, lists or arrays."""

        def __get__(self, instance: object, owner: object) -> Array: ...
        def __set__(self, instance: object, value: Any) -> None: ...

    class MaybeConverted:
        """The same, if it may also hold ``None``."""

        def __get__(self, instance: object, owner: object) -> Array | None: ...
        def __set__(self, instance: object, value: Any) -> None: ...

else:
    SharedInit, Converted, MaybeConverted = Module, Array, Array | None
