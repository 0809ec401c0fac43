"""What ``vmap`` should do with a search, whose series need unlike amounts of work."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from scorefilt_jax._backend import devices, one_call
from scorefilt_jax._backend.jaxprs import Closure, Listing, evaluate
from scorefilt_jax._core.trees import Tree, select, without_gradient

# An accelerator takes hardly longer over this many rows, or this much memory, than over one row.
FREE_LANES, FREE_BYTES = 4096, 2**31


def _picked(constants: list[Array], mapped: list[bool], index: Array) -> list[Array]:
    return [value[index] if own else value for value, own in zip(constants, mapped, strict=True)]


def _in_rows(places: Array, width: int) -> Array:
    """With the first repeated to fill the last row."""
    return jnp.append(places, jnp.full(-len(places) % width, places[0])).reshape(-1, width)


def apart(search: Callable[[], Tree], together: int) -> Tree:
    """``search()``, which no derivative enters.

    Under ``vmap`` a CPU takes the series ``together`` at a time. They would otherwise all wait for
    the slowest, and run both sides of every branch.
    """
    closed = Closure(search)

    @custom_vmap
    def run(constants: list[Array]) -> list[Array]:
        return evaluate(closed.jaxpr, *constants)

    @run.def_vmap
    def run_all(count: int, mapped: list[list[bool]], constants: list[Array]) -> Any:
        def one(index: Array) -> list[Array]:
            return evaluate(closed.jaxpr, *_picked(constants, mapped[0], index))

        width, places = devices.suited(together, count), jnp.arange(count)
        if width == 1:
            results = jax.lax.map(lambda index: run(_picked(constants, mapped[0], index)), places)
        elif width >= count:
            results = jax.vmap(one)(places)
        else:
            blocks = jax.lax.map(jax.vmap(one), _in_rows(places, width))
            results = [rows.reshape(-1, *rows.shape[2:])[:count] for rows in blocks]
        return results, [True] * len(results)

    return closed.result.join(run(without_gradient(closed.constants)))


def in_one_piece(function: Callable[[Array], Array], argument: Array) -> Array:
    """``function(argument)``, which no derivative enters: for one series on a CPU, as one call."""
    if not devices.on_cpu():
        return function(argument)
    closed = Closure(function, argument)

    @custom_vmap
    def run(*given: Array) -> Array:
        return one_call.if_possible(closed.jaxpr, *given)[0]

    @run.def_vmap
    def run_all(count: int, mapped: list[bool], *given: Array) -> tuple[Array, bool]:
        axes = [0 if own else None for own in mapped]
        each = jax.vmap(lambda *one: evaluate(closed.jaxpr, *one)[0], axes, axis_size=count)
        return each(*given), True

    return run(*closed.constants, argument)


def _free_lanes(function: Closure) -> int:
    """Going by all the arrays that one call computes, though XLA stores only some."""
    size = sum(kind.size * kind.dtype.itemsize for kind in Listing.of(function.jaxpr).types)
    return min(FREE_LANES, FREE_BYTES // size)


def where_wanted(function: Callable[[Array], Array], rows: Array, wanted: Array) -> Array:
    """The ``rows``, with ``function`` applied to those that are ``wanted``; no other costs a thing.

    Under ``vmap`` the wanted rows of all the series share the vector lanes.
    """
    closed = Closure(function, rows[0])

    def apply(constants: list[Array], row: Array) -> Array:
        return evaluate(closed.jaxpr, *constants, row)[0]

    def pooled(one: Callable[[Array], Array], rows: Array, wanted: Array, lanes: int) -> Array:
        """``one`` takes the number of a row."""
        order = jnp.nonzero(wanted, size=len(wanted), fill_value=jnp.argmax(wanted))[0]
        groups = _in_rows(order, lanes)
        return jax.lax.fori_loop(
            0,
            -(-jnp.sum(wanted) // lanes),
            lambda turn, done: done.at[groups[turn]].set(jax.vmap(one)(groups[turn])),
            rows,
        )

    @custom_vmap
    def run(constants: list[Array], rows: Array, wanted: Array) -> Array:
        if not devices.on_cpu():
            return pooled(lambda place: apply(constants, rows[place]), rows, wanted, len(rows))

        # The lanes of so few rows would gain less than they waste.
        def next_row(state: tuple[Array, Array]) -> tuple[Array, Array]:
            rows, place = state[0], jnp.argmax(state[1])
            row = jax.lax.dynamic_index_in_dim(rows, place, keepdims=False)
            row = one_call.if_possible(closed.jaxpr, *constants, row)[0]
            left = state[1] & (jnp.arange(len(rows)) != place)
            return jax.lax.dynamic_update_index_in_dim(rows, row, place, 0), left

        return jax.lax.while_loop(lambda state: jnp.any(state[1]), next_row, (rows, wanted))[0]

    @run.def_vmap
    def run_all(count: int, mapped: Any, constants: list[Array], *given: Array) -> Any:
        rows, wanted = (
            array if own else jnp.broadcast_to(array, (count, *array.shape))
            for array, own in zip(given, mapped[1:], strict=True)
        )
        flat, each = rows.reshape(-1, rows.shape[2]), rows.shape[1]

        def one(place: Array) -> Array:
            return apply(_picked(constants, mapped[0], place // each), flat[place])

        if devices.on_cpu():
            lanes = min(devices.CPU_LANES, count)
        else:
            lanes = max(count, min(len(flat), _free_lanes(closed)))
        return pooled(one, flat, wanted.ravel(), lanes).reshape(rows.shape), True

    return run(closed.constants, rows, wanted)


@custom_vmap
def least(value: Array) -> Array:
    """The value; under ``vmap``, the least of the batch, on which a branch remains a branch."""
    return value


@least.def_vmap
def _least_of_all(count: int, mapped: list[bool], values: Array) -> tuple[Array, bool]:
    return least(jnp.min(values, axis=0) if mapped[0] else values), False


def if_any(wanted: Array, function: Callable[[], Tree], otherwise: Tree) -> Tree:
    """``function()`` if ``wanted``. Under ``vmap`` it runs only if some series wants it."""
    return jax.lax.cond(
        least(~wanted), lambda: otherwise, lambda: select(wanted, function(), otherwise)
    )
