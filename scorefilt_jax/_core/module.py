"""An Equinox module with ordinary methods, which prints its values."""

import abc
from typing import TYPE_CHECKING, Any

import equinox as eqx
from jax import Array

from scorefilt_jax._core import printing


class Module(eqx.Module):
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

else:
    SharedInit, Converted = Module, Array
