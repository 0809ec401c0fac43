"""Both passes as associative scans, whose depth is the logarithm of the number of rows.

The forward scan is that of Särkkä and García-Fernández (2021). It does several times the work of
the plain loop, so it pays only on an accelerator that a few long series would leave idle.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import devices
from scorefilt_jax._core import linalg
from scorefilt_jax._core.linalg import matmul, sandwich
from scorefilt_jax.kalman import columns
from scorefilt_jax.kalman.columns import Evidence, Kept
from scorefilt_jax.kalman.structure import View
from scorefilt_jax.kalman.system import Matrices, Row, System, observed_part

LONG_SERIES = 4096

_requested = jax.make_user_context(None)


def parallel_in_time(enabled: bool = True) -> AbstractContextManager[Any]:
    """Within a ``with`` block, run likelihoods and smoothers as associative scans, or not.

    By default they are used on an accelerator, for series of 4096 rows or more and up to eight
    states. They need some noise, in the state or the observation, between each row and the next.
    """
    return _requested(enabled)


def is_chosen(system: System, n_rows: int) -> bool:
    if _requested.value is None:
        return devices.suited(False, n_rows >= LONG_SERIES and system.n_states <= linalg.SMALL)
    return _requested.value


class _Span(NamedTuple):
    """What a run of rows does to the state s before it: the state after it is
    N(transition s + means, covariance), and its rows give s this score and information."""

    transition: Array
    means: Array
    covariance: Array
    score: Array
    information: Array


def _join(first: _Span, second: _Span) -> _Span:
    identity = jnp.eye(len(first.transition), dtype=first.means.dtype)
    shrink = jnp.linalg.inv(identity + matmul(first.covariance, second.information))
    onward, back = matmul(second.transition, shrink), matmul(shrink, first.transition).T
    covariance = matmul(matmul(onward, first.covariance), second.transition.T)
    information = matmul(matmul(back, second.information), first.transition)
    return _Span(
        matmul(onward, first.transition),
        matmul(onward, first.means + matmul(first.covariance, second.score)) + second.means,
        linalg.symmetrise(covariance + second.covariance),
        matmul(back, second.score - matmul(second.information, first.means)) + first.score,
        linalg.symmetrise(information + first.information),
    )


def _after(first: Any, rows: Any) -> Any:
    """``rows`` moved one down, with ``first`` on top."""
    return jax.tree.map(lambda top, rest: jnp.concatenate([top[None], rest[:-1]]), first, rows)


def forward(system: System, y: Array, start: tuple[Array, Array], views: frozenset[View]) -> Kept:
    """The results of the forward loop."""
    matrices, structure = jax.vmap(system.at)(jnp.arange(len(y))), system.structure

    def span(transition: Array, means: Array, noise: Array, y: Array, own: Matrices) -> _Span:
        given = observed_part(y, own)
        row, reach = columns.update(means, noise, given, structure), matmul(given[1], transition)
        kept, seen = transition - matmul(row.gain.T, reach), matmul(row.whiten, reach)
        score = matmul(seen.T, row.white_errors)
        return _Span(kept, row.means, row.covariance, score, matmul(seen.T, seen))

    def keep(means: Array, covariance: Array, y: Array, own: Matrices) -> Kept:
        row = columns.update(means, covariance, observed_part(y, own), structure)
        return Kept.of(row, own.observation, views)

    offsets = jax.vmap(columns.in_first_column, (0, None))(matrices.state_offset, start[0])
    moves = matrices.transition, offsets, matrices.state_covariance
    transitions, offsets, noises = _after((jnp.zeros_like(start[1]), *start), moves)
    spans = jax.vmap(span)(transitions, offsets, noises, y, matrices)
    filtered = jax.lax.associative_scan(jax.vmap(_join), spans)
    predict = jax.vmap(columns.predict, (0, 0, 0, None))
    predicted = predict(filtered.means, filtered.covariance, matrices, structure)
    means, covariances = _after(start, predicted)
    return jax.vmap(keep)(means, covariances, y, matrices)


def backward(
    system: System, y: Array, kept: Kept
) -> tuple[tuple[Array, Array], dict[str, Array], Evidence]:
    """The results of the backward loop, in which r and N are affine in those of the next row."""
    rows, (m, k) = system.per_row(), system.diffuse.shape

    def step(ahead: tuple[Array, Array]) -> tuple[tuple[Array, Array], dict[str, Array], Evidence]:
        return jax.vmap(columns.step_back, (0, 0, 0, None, 0))(ahead, kept, y, system, rows)

    def slope(gain: Array, y: Array, row: Row) -> Array:
        own = system.matrices(row)
        lost = matmul(gain.T, observed_part(y, own)[1])
        return (own.transition - matmul(own.transition, lost)).T

    def join(later: tuple[Array, ...], earlier: tuple[Array, ...]) -> tuple[Array, ...]:
        return (
            matmul(earlier[0], later[0]),
            matmul(earlier[0], later[1]) + earlier[1],
            sandwich(earlier[0], later[2]) + earlier[2],
        )

    zeros = jnp.zeros((len(y), m, 1 + k), y.dtype), jnp.zeros((len(y), m, m), y.dtype)
    maps = jax.vmap(slope)(kept.gain, y, rows), *step(zeros)[0]
    own = jax.lax.associative_scan(jax.vmap(join), maps, reverse=True)[1:]
    ahead = jax.tree.map(lambda rows: jnp.concatenate([rows[1:], jnp.zeros_like(rows[:1])]), own)
    _, gradients, evidence = step(ahead)
    totals = {name: gradients[name].sum(axis=0) for name in Matrices._fields}
    return (own[0][0], own[1][0]), totals | {name: gradients[name] for name in rows}, evidence
