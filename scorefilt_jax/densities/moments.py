"""Starting values that one wild row cannot spoil, found without a sort."""

import jax
import jax.numpy as jnp
from jax import Array


def centre_and_spread(y: Array) -> tuple[Array, Array]:
    """A mean and standard deviation of the rows after pulling in those far from the rest."""

    def pull_in(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        pulled = jnp.clip(y, pair[0] - 4 * pair[1], pair[0] + 4 * pair[1])
        return jnp.nanmean(pulled, axis=0), jnp.nanstd(pulled, axis=0)

    unbounded = (jnp.zeros(y.shape[1:], y.dtype), jnp.full(y.shape[1:], jnp.inf, y.dtype))
    return jax.lax.fori_loop(0, 4, pull_in, unbounded)
