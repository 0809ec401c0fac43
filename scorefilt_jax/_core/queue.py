"""Running many searches of unequal length side by side, inside compiled code."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from scorefilt_jax._core.loop import select


def run_until_done(
    advance: Callable[[Any, Any], Any], states: Any, problems: Any, lanes: int
) -> Any:
    """Apply ``advance(state, problem)`` to each state until its ``done`` field is true.

    States and problems have a leading axis. Each turn fills the lanes with unfinished searches,
    so a finished one costs nothing more and a slow one holds up only its own lane.
    """
    count = len(states.done)
    arrays, others = eqx.partition(problems, eqx.is_array)

    def advance_lane(state: Any, problem: Any) -> Any:
        return select(state.done, state, advance(state, eqx.combine(problem, others)))

    def turn(states: Any) -> Any:
        if lanes >= count:
            return jax.vmap(advance_lane)(states, arrays)
        (active,) = jnp.nonzero(~states.done, size=lanes, fill_value=count)
        taken = jax.tree.map(lambda leaf: leaf.at[active].get(mode="clip"), (states, arrays))
        moved = jax.vmap(advance_lane)(*taken)
        return jax.tree.map(lambda old, new: old.at[active].set(new, mode="drop"), states, moved)

    return jax.lax.while_loop(lambda states: ~jnp.all(states.done), turn, states)
