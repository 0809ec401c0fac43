"""Maximum likelihood as compiled code, for one series or a stack of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax._core import linalg, loop
from scorefilt_jax._core.model import Model, SearchSpace
from scorefilt_jax._core.queue import run_until_done
from scorefilt_jax._core.space import Coordinates
from scorefilt_jax._core.status import Status
from scorefilt_jax.solvers import trust_region
from scorefilt_jax.solvers.trust_region import Search

# Free values are unit-free, so less curvature than this means that the data do not pin one down.
FLAT = 1e-5
CPU_LANES = 4


@dataclass(frozen=True)
class Settings:
    fixed: frozenset[str]
    max_steps: int


class Optimum(eqx.Module):
    """Where a search ended. Flat arrays run over the entries of the free parameters, by name."""

    model: Any
    log_likelihood: Array
    status: Array
    steps: Array
    n_parameters: Array
    n_observations: Array
    covariance: Array
    identified: Array


def _pose(
    model: Model, y: Array, x: Any, settings: Settings, constraints: SearchSpace
) -> tuple[Search, Callable[..., Any], Callable[[Search], Optimum]]:
    """The search at its start, the expansion of the cost, and what turns a search into a result."""
    coordinates = Coordinates(model, model.search_space(y, x) | constraints, settings.fixed)

    @jax.jit
    def cost(vector: Array) -> Array:
        return -coordinates.to_model(vector).log_likelihood(y, x)

    def conclude(search: Search) -> Optimum:
        return _conclude(search, coordinates, y, x)

    # A start on the edge of the space moves just inside it, and one outside moves to its middle.
    starts = coordinates.start_vectors(model.starts(y, x, settings.fixed))
    starts = jnp.nan_to_num(starts, nan=0.0, posinf=8.0, neginf=-8.0)
    return (
        trust_region.begin(starts, jax.vmap(cost)(starts)),
        trust_region.expansion(cost),
        conclude,
    )


def _conclude(search: Search, coordinates: Coordinates, y: Array, x: Any) -> Optimum:
    best = search.best

    def natural(vector: Array) -> tuple[Array, Any]:
        model = coordinates.to_model(vector)
        values = model.parameters()
        flat = jnp.concatenate([jnp.ravel(values[name]) for name in sorted(coordinates.names)])
        return flat, eqx.filter(model, eqx.is_array)

    slopes, arrays = jax.jacfwd(natural, has_aux=True)(best.vector)
    model = eqx.combine(arrays, coordinates.model)
    loadings = linalg.matmul(slopes, best.axes)
    flat = best.curvatures < FLAT
    spread = loadings * jnp.where(flat, 0.0, jax.lax.rsqrt(best.curvatures))
    on_flat = jnp.sum(loadings**2 * flat, axis=1) >= 1e-4 * jnp.sum(loadings**2, axis=1)
    status = jnp.where(model.is_degenerate(y, x), Status.DEGENERATE, best.status)
    return Optimum(
        model=model,
        log_likelihood=-best.cost,
        status=status,
        steps=search.steps,
        n_parameters=jnp.asarray(coordinates.size),
        n_observations=jnp.sum(~jnp.isnan(y).reshape(len(y), -1).all(axis=1)),
        covariance=linalg.matmul(spread, spread.T),
        identified=~on_flat & (status == Status.CONVERGED),
    )


@eqx.filter_jit
def maximise(
    model: Model, y: Array, x: Any, settings: Settings, constraints: SearchSpace
) -> Optimum:
    search, expand, conclude = _pose(model, y, x, settings, constraints)
    return conclude(
        jax.lax.while_loop(
            lambda search: ~search.done,
            lambda search: trust_region.advance(search, expand, settings.max_steps, model.kinked),
            search,
        )
    )


def maximise_stack(
    models: Model, ys: Array, xs: Any, settings: Settings, constraints: SearchSpace
) -> Optimum:
    """``maximise`` for models and series with a leading axis."""

    def pose(model: Model, y: Array, x: Any) -> tuple[Search, Any, Any]:
        search, expand, conclude = _pose(model, y, x, settings, constraints)
        # As pytrees that hold their data, the functions of different series can be stacked.
        return (
            search,
            eqx.filter_closure_convert(expand, search.proposal),
            eqx.filter_closure_convert(conclude, search),
        )

    searches, expansions, conclusions = eqx.filter_vmap(pose)(models, ys, xs)
    searches = run_until_done(
        lambda search, expand: trust_region.advance(
            search, expand, settings.max_steps, models.kinked
        ),
        searches,
        expansions,
        CPU_LANES if loop.on_cpu() else len(ys),
    )
    return eqx.filter_vmap(lambda conclude, search: conclude(search))(conclusions, searches)


@eqx.filter_jit
def sandwich(model: Model, y: Array, x: Any, covariance: Array, names: tuple[str, ...]) -> Array:
    """The covariance that holds even if the density is wrong, from the spread of the scores."""
    values, unravel = ravel_pytree({name: model.parameters()[name] for name in names})

    def log_densities(values: Array) -> Array:
        return model.with_parameters(unravel(values)).filter(y, x).log_densities

    influence = jax.vmap(lambda row: jax.jvp(log_densities, (values,), (row,))[1])(covariance)
    return influence @ influence.T
