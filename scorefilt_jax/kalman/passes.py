"""One forward and one backward pass, which give the likelihood, its gradient and the smoother.

Results that go unused are not computed, and nothing is kept for their sake. JAX sees to that under
``jit``, but not inside a ``while_loop``, where a ``Closure`` must.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from scorefilt_jax._backend import loop
from scorefilt_jax._backend.jaxprs import Closure
from scorefilt_jax._core.arrays import extent
from scorefilt_jax._core.linalg import SMALL, decorrelate, diagonal, inverse_root, matmul, product
from scorefilt_jax._core.special import LOG_TWO_PI
from scorefilt_jax._core.trees import select
from scorefilt_jax.kalman import columns, parallel
from scorefilt_jax.kalman.columns import Evidence, Kept, Moments
from scorefilt_jax.kalman.steps import State
from scorefilt_jax.kalman.structure import View, spread_rows
from scorefilt_jax.kalman.system import Matrices, Row, System, observed_part

# Columns of means, and their covariance.
Columns = tuple[Array, Array]


class Sweep(NamedTuple):
    """The results of both passes.

    Attributes:
        rows: The ``Evidence`` of each row, but of the step that leads to it.
        states: The smoothed states. Their covariances alone take m² numbers for each row.
        signal: The smoothed Z state + d.
    """

    log_likelihood: Array
    system_gradient: System
    rows: Evidence
    states: Moments
    signal: Moments
    identified: Array
    row_deviances: Array


def _loop(
    system: System, y: Array, length: Array | None, views: frozenset[View]
) -> tuple[Columns, Kept]:
    """Also gives the filtered means and covariance of the last row."""

    def step(states: tuple[Columns, Columns], row: tuple[Array, Row, Array]) -> tuple[Any, Kept]:
        matrices = system.matrices(row[1])
        updated = columns.update(*states[0], observed_part(row[0], matrices), system.structure)
        following = columns.predict(*updated[:2], matrices, system.structure)
        last = select(row[2], updated[:2], states[1])
        return (following, last), Kept.of(updated, matrices.observation, views)

    first, live = columns.start(system), jnp.arange(len(y)) < (len(y) if length is None else length)
    (_, last), kept = loop.scan(step, (first, first), (y, system.per_row(), live), count=length)
    return last, kept


def _forward(system: System, y: Array, length: Array | None, views: frozenset[View]) -> Kept:
    if parallel.is_chosen(system, len(y)):
        return parallel.forward(system, y, columns.start(system), views)
    return _loop(system, y, length, views)[1]


def last_state(system: System, y: Array, length: Array | None = None) -> State:
    """The filtered state of the last row, several times sooner than row by row."""
    (means, covariance), kept = _loop(system, y, length, frozenset())
    mixed, errors = means @ _settle_start(kept, y)[1], kept.white_errors.reshape(y.size, -1)[:, 1:]
    diffuse = means[:, 1:]
    if diffuse.size:
        unmix, variances = decorrelate(errors.T @ errors)
        diffuse = diffuse @ unmix.T * (variances == 0)
    return State(mixed[:, 0], covariance + mixed[:, 1:] @ mixed[:, 1:].T, diffuse)


def _settle_start(kept: Kept, y: Array) -> tuple[Array, Array, Array]:
    """Each row's share of -2 log-likelihood, the columns' mix, and whether δ is identified."""
    errors = kept.white_errors.reshape(y.size, -1)
    mix, identified = jnp.ones((1, 1), errors.dtype), jnp.asarray(True)
    log_determinant = jnp.zeros((), errors.dtype)
    if errors.shape[1] > 1:
        moments = errors[:, 1:].T @ errors
        root, log_determinant = inverse_root(moments[:, 1:])
        estimate = -matmul(root.T, matmul(root, moments[:, 0]))
        top = jnp.eye(1, errors.shape[1], dtype=errors.dtype)
        mix = jnp.concatenate([top, jnp.concatenate([estimate[:, None], root.T], axis=1)])
        identified = jnp.all(diagonal(root) > 0)
    # Squaring the residuals at δ̂ avoids subtracting two huge sums when the data are far from 0.
    scales = jnp.where(jnp.isnan(y), 1.0, diagonal(kept.whiten))
    terms = (errors @ mix[:, 0]).reshape(y.shape) ** 2 - 2 * jnp.log(scales)
    deviances = jnp.sum(jnp.where(jnp.isnan(y), 0.0, terms + LOG_TWO_PI), axis=1)
    return deviances + jnp.where(jnp.arange(len(y)) == 0, log_determinant, 0.0), mix, identified


def _mixed(kept: Kept, mix: Array) -> Kept:
    def times(rows: Array) -> Array:
        return matmul(rows.reshape(-1, len(mix)), mix).reshape(rows.shape)

    views = {view: (times(means), cross) for view, (means, cross) in kept.views.items()}
    return kept._replace(white_errors=times(kept.white_errors), views=views)


def _backward(
    system: System, y: Array, kept: Kept, length: Array | None
) -> tuple[tuple[Array, Array], dict[str, Array], Evidence]:
    def step(carry: Any, row: tuple[Kept, Array, Row]) -> tuple[Any, Any]:
        own, gradients, evidence = columns.step_back(carry[0], *row[:2], system, row[2])
        totals = {name: total + gradients[name] for name, total in carry[1].items()}
        return (own, totals), ({name: gradients[name] for name in row[2]}, evidence)

    (m, k), p, structure = system.diffuse.shape, system.n_series, system.structure
    noise = jax.eval_shape(structure.noise_entries, system.initial_covariance).shape
    shapes = (len(structure.moving), m), (m,), noise, (len(structure.loaded), p), (p,), (p, p)
    zeros = partial(jnp.zeros, dtype=kept.gain.dtype)
    totals = {
        name: zeros(shape)
        for name, shape in zip(Matrices._fields, shapes, strict=True)
        if name not in system.varying
    }
    last, rows = (zeros((m, 1 + k)), zeros((m, m))), (kept, y, system.per_row())
    (first, totals), (varying, evidence) = loop.scan(step, (last, totals), rows, True, length)
    return first, totals | varying, evidence


def _in_full(system: System, gradients: dict[str, Array]) -> dict[str, Array]:
    """With zeros for the entries that never vary."""
    structure, m = system.structure, system.n_states
    fills = {
        "transition": lambda rows: spread_rows(rows, structure.moving, m).T,
        "observation": lambda rows: spread_rows(rows, structure.loaded, m).T,
        "state_covariance": structure.noise_matrix,
    }
    return gradients | {
        name: (jax.vmap(fill) if name in system.varying else fill)(gradients[name])
        for name, fill in fills.items()
    }


def _path(system: System, first: Array, scores: Array, length: Array | None) -> Array:
    """The smoothed states from the first, by Koopman's rule that each disturbance is Q r."""

    def step(state: Array, row: tuple[Array, Row]) -> tuple[Array, Array]:
        transition, offset = system.plain_matrices(row[1])[:2]
        return system.structure.move(transition, state[:, None])[:, 0] + offset + row[0], state

    return loop.scan(step, first, (system.times_noise(scores), system.per_row()), count=length)[1]


def viewed(system: System, view: View, columns: Array) -> Array:
    """The view of each row's ``columns`` (n, m, c) of states."""
    return jax.vmap(view.of, (0, 0 if "observation" in system.varying else None))(
        columns, system.observation
    )


def moments_of(system: System, view: View, states: Moments) -> Moments:
    cross = viewed(system, view, states.covariance)
    mean = viewed(system, view, states.mean[:, :, None])[:, :, 0]
    return Moments(mean, viewed(system, view, cross.mT))


def sweep(
    system: System, y: Array, length: Array | None = None, views: Collection[View] = ()
) -> Sweep:
    """Run both passes over ``y`` (n, p), for a system in the form of ``looking_ahead``.

    The rows from ``length`` on must be missing, and their results mean nothing.
    """
    structure, states = system.structure, View(tuple(range(system.n_states)))
    needed = states, structure.signal, View(structure.moving), View(structure.loaded)
    kept = _forward(system, y, length, frozenset([*views, *needed]))
    deviances, mix, identified = _settle_start(kept, y)
    is_parallel = parallel.is_chosen(system, len(y))
    backward = parallel.backward if is_parallel else partial(_backward, length=length)
    (scores, precision), gradients, rows = backward(system, y, _mixed(kept, mix))
    gradient = system.changed(
        initial_mean=scores[:, 0],
        initial_covariance=(matmul(scores, scores.T) - precision) / 2,
        diffuse=matmul(scores, mix[1:].T),
        **_in_full(system, gradients),
    )
    smoothed, found = rows.views[states], rows.views
    if system.n_states <= SMALL:
        found = {view: moments_of(system, view, smoothed) for view in [*views, structure.signal]}
    elif not system.keeps_covariances:
        means, covariance = columns.start(system)
        first = product(means, mix[:, :1]) + product(covariance, scores[:, :1])
        smoothed = smoothed._replace(mean=_path(system, first[:, 0], rows.state_score, length))
    signal = found[structure.signal]
    signal = signal._replace(mean=signal.mean + system.observation_offset)
    # The last row leads nowhere, and so gives the first its zeros.
    steps = "state_score", "break_precision", "noise_traces"
    rows = rows._replace(
        **{name: jnp.roll(getattr(rows, name), 1, axis=0) for name in steps},
        views={view: found[view] for view in views},
    )
    return Sweep(-jnp.sum(deviances) / 2, gradient, rows, smoothed, signal, identified, deviances)


@jax.jit
def _value_and_gradient(system: System, y: Array) -> tuple[Array, tuple[System, Array]]:
    def both() -> tuple[Array, tuple[System, Array]]:
        result = sweep(system, y, extent(y))
        return result.log_likelihood, (result.system_gradient, -result.rows.error_score)

    return Closure(both)()


@jax.custom_jvp
def log_likelihood(system: System, y: Array) -> Array:
    """The diffuse log-likelihood. Its gradient is the backward pass, not automatic."""
    return -jnp.sum(_settle_start(_forward(system, y, extent(y), frozenset()), y)[0]) / 2


def _log_likelihood_jvp(primals: tuple[System, Array], tangents: Any) -> tuple[Array, Array]:
    value, gradients = _value_and_gradient(*primals)
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(tangents), strict=True)
    moves = (jnp.sum(slope * move) for slope, move in pairs if not isinstance(move, SymbolicZero))
    return value, sum(moves, jnp.zeros_like(value))


log_likelihood.defjvp(_log_likelihood_jvp, symbolic_zeros=True)
