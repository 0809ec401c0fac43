"""A loop's step, arranged for the code that XLA:CPU writes.

That code moves nothing out of a loop, and keeps each array in memory behind a pointer of its own.
So what is the same at every row is worked out beforehand, and single numbers share an array.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import jaxprs
from scorefilt_jax._backend.scanning import Loop

# Cheaper to repeat than to read from memory.
_FREE = ("broadcast_in_dim", "iota", "convert_element_type", "reshape", "squeeze")


class _Packing:
    """Stacks the float numbers among some values, each of which has the batch's axes in front."""

    def __init__(self, kinds: Sequence[Any]) -> None:
        floats = [kind.dtype for kind in kinds if jnp.issubdtype(kind.dtype, jnp.floating)]
        self._shapes = [
            kind.shape if kind.size == 1 and kind.dtype in floats[:1] else None for kind in kinds
        ]

    def pack(self, values: Sequence[Array]) -> list[Array]:
        pairs = list(zip(values, self._shapes, strict=True))
        numbers = [
            a.reshape(a.shape[: a.ndim - len(shape)]) for a, shape in pairs if shape is not None
        ]
        others = [a for a, shape in pairs if shape is None]
        return [*others, jnp.stack(numbers)] if numbers else others

    def unpack(self, packed: Sequence[Array]) -> list[Array]:
        others, values, place = iter(packed), [], 0
        for shape in self._shapes:
            if shape is None:
                values.append(next(others))
            else:
                number = jax.lax.index_in_dim(packed[-1], place, keepdims=False)
                values.append(number.reshape(number.shape + shape))
                place += 1
        return values


class Step:
    """A step for the whole batch of a loop, from packed constants, a packed state and a row."""

    def __init__(self, loop: Loop, constants: Sequence[Array]) -> None:
        self._loop, self._listing = loop, jaxprs.Listing.of(loop.step)
        self._everywhere = (True,) * len(loop.batch)
        # What depends on literals alone stays in the loop, where XLA folds it.
        literal, steady = set(self._listing.known), set(range(loop.n_constants))
        before, self.operations = [], []
        for operation in self._listing.operations:
            if literal.issuperset(operation.inputs):
                literal.update(operation.outputs)
            elif not (literal | steady).issuperset(operation.inputs):
                self.operations.append(operation)
                continue
            else:
                steady.update(operation.outputs)
            before.append(operation)
        self._read = self._needed_from(before, literal)
        self._constants = _Packing([self._listing.types[number] for number in self._read])
        self._states = _Packing([result.aval for result in loop.step.outvars[: loop.n_states]])

        def work_out(*constants: Array) -> list[Array]:
            values = jaxprs.run(before, self._listing.known | dict(enumerate(constants)))
            return [values[number] for number in self._read]

        self._of_constants, self._of_states, self._of_rows = loop.split(loop.mapped)
        self.constants = self._constants.pack(
            self._over_batch(work_out, self._of_constants, constants)
        )

    def _needed_from(self, before: list[jaxprs.Operation], literal: set[int]) -> list[int]:
        """The steady values that the loop reads, once it has taken back the work that is free."""
        wanted = {n for operation in self.operations for n in operation.inputs}
        wanted.update(self._listing.results)
        steady = set(range(self._loop.n_constants))
        for operation in reversed(before):
            is_free = operation.equation.primitive.name in _FREE or operation.outputs[0] in literal
            if is_free and wanted.intersection(operation.outputs):
                self.operations.insert(0, operation)
                wanted.update(operation.inputs)
            else:
                steady.update(operation.outputs)
        return sorted(wanted & steady)

    def _over_batch(
        self, function: Any, mapped: Sequence[Any], values: Sequence[Array]
    ) -> list[Array]:
        return list(self._loop.over_batch(function, mapped)(*values)) if values else []

    def packed(self, states: Sequence[Array]) -> list[Array]:
        return self._states.pack(self._over_batch(lambda *given: given, self._of_states, states))

    def unpacked(self, state: Sequence[Array]) -> list[Array]:
        return self._states.unpack(state)

    def __call__(
        self, constants: Sequence[Array], state: Sequence[Array], row: Sequence[Array]
    ) -> tuple[list[Array], list[Array]]:
        """The next packed state, and the outputs."""
        loop, listing = self._loop, self._listing
        numbers = [*self._read, *range(loop.n_constants, len(loop.step.invars))]

        def one(*given: Array) -> list[Array]:
            values = listing.known | dict(zip(numbers, given, strict=True))
            values = jaxprs.run(self.operations, values)
            return [jnp.asarray(values[n], listing.types[n].dtype) for n in listing.results]

        given = [*self._constants.unpack(constants), *self.unpacked(state), *row]
        mapped = [self._everywhere] * (len(given) - len(row)) + self._of_rows
        results = self._over_batch(one, mapped, given)
        return self._states.pack(results[: loop.n_states]), results[loop.n_states :]
