"""Searches from several starts, side by side. Each field of a ``Search`` has a row for each."""

import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core.status import Status
from scorefilt_jax.solvers.minimiser import FLAT, RUNNING, Search

MOST_STARTS = 5
# A start that is held in reserve, one that is heading for another's minimum, and one never used.
WAITING, MERGED, UNUSED = -2, -3, -4
# Two steps lead to one minimum if they end within this many standard errors of each other.
SAME_PLACE = 2.0


def chosen(costs: Array, patience: Array) -> Array:
    """The status of each start: those within ``patience`` of the lowest cost go first."""
    places = jnp.arange(len(costs))
    ahead = (costs < costs[:, None]) | ((costs == costs[:, None]) & (places < places[:, None]))
    status = jnp.where(costs < jnp.min(costs) + patience, RUNNING, WAITING)
    return jnp.where(jnp.sum(ahead, axis=1) < MOST_STARTS, status, UNUSED).astype(jnp.int32)


def best(searches: Search) -> Array:
    """A true minimum beats a search that failed, unless that one got clearly lower."""
    ranks = searches.cost + 0.01 * (searches.status != Status.CONVERGED)
    worst = jnp.finfo(ranks.dtype).max
    return jnp.argmin(jnp.where(searches.status >= 0, jnp.minimum(ranks, worst), jnp.inf))


def reviewed(searches: Search) -> Array:
    """The statuses after a round: a search may give way to another, or be called up."""
    status, (curvatures, axes) = searches.status, searches.hessian
    offsets = searches.trial[:, None] - searches.trial
    along = jnp.sum(offsets[..., None] * axes, axis=2)
    near = jnp.sum(along**2 * (jnp.abs(curvatures) + 1), axis=2) < SAME_PLACE**2
    hopes, places = searches.cost - searches.promise, jnp.arange(len(status))
    behind = (searches.cost[:, None] > searches.cost) | (
        (searches.cost[:, None] == searches.cost) & (places[:, None] > places)
    )
    leads = ((status == RUNNING) | (status == Status.CONVERGED)) & jnp.isfinite(searches.cost)
    follows = jnp.any(leads & near & behind & (hopes[:, None] > hopes - 1), axis=1)
    status = jnp.where((status == RUNNING) & follows & jnp.isfinite(searches.cost), MERGED, status)

    # A flat direction means that a parameter ran to its bound, often past a better minimum.
    winner, idle = best(searches), ~jnp.any(status == RUNNING)
    failed = idle & (status[winner] != Status.CONVERGED)
    doubtful = failed | (idle & jnp.any(curvatures[winner] < FLAT))
    called = (doubtful & (status == WAITING)) | (failed & (status == MERGED))
    return jnp.where(called, RUNNING, status)
