"""Starting values from the moments of the data, found without a sort."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core.arrays import as_parameter

if TYPE_CHECKING:
    from scorefilt_jax.densities.base import Density


def centre_and_spread(y: Array) -> tuple[Array, Array]:
    """A mean and standard deviation of the rows after pulling in those far from the rest."""

    def pull_in(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        pulled = jnp.clip(y, pair[0] - 4 * pair[1], pair[0] + 4 * pair[1])
        return jnp.nanmean(pulled, axis=0), jnp.nanstd(pulled, axis=0)

    unbounded = (jnp.zeros(y.shape[1:], y.dtype), jnp.full(y.shape[1:], jnp.inf, y.dtype))
    return jax.lax.fori_loop(0, 4, pull_in, unbounded)


def search_moments(density: "Density", y: Array) -> dict[str, Array]:
    """Try moments of the data for each parameter in turn, keeping what raises the likelihood."""
    observed = jax.vmap(density.is_observed)(y)
    mean, spread = jnp.nanmean(y), jnp.nanstd(y)
    moments = jnp.stack([mean, spread, spread**2, 1 / mean, 1 / spread, 1 / spread**2])
    moments = jnp.concatenate([moments, jnp.log(moments[:3])])
    unknown = [p for p in density.declared().values() if not p.known]
    values = {p.name: density.values.get(p.name, as_parameter(p.default)) for p in unknown}

    def fitness(values: dict[str, Array]) -> Array:
        rows = jax.vmap(density.with_values(values).log_density, (0, None))
        total = jnp.sum(jnp.where(observed, rows(y, density.state_of(values)), 0.0))
        return jnp.where(jnp.isnan(total), -jnp.inf, total)

    def sweep(_: int, values: dict[str, Array]) -> dict[str, Array]:
        for name in [p.name for p in unknown if np.ndim(p.default) == 0]:
            options = jnp.append(values[name], moments)
            tried = jax.vmap(lambda v, held=values, name=name: fitness(held | {name: v}))(options)
            values = values | {name: options[jnp.argmax(tried)]}
        return values

    return jax.lax.fori_loop(0, 2, sweep, values)
