"""A compiled loop of BFGS steps, for the estimators that minimise one deviance at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core.status import Status
from scorefilt_jax._core.trees import select
from scorefilt_jax.solvers import quasi_newton

MOST_STEPS = 1000
SHORTEST_REACH = 1e-4
RUNNING = -1


class Minimum(NamedTuple):
    vector: Array
    deviance: Array
    gradient: Array
    status: Array


class _Search(NamedTuple):
    """``anchor`` is the deviance when the curvature was last forgotten."""

    best: Minimum
    curvature: quasi_newton.Curvature
    anchor: Array
    evaluations: Array


def minimise(
    evaluate: Callable[[Array], tuple[Array, Array]],
    start: Array,
    n_rows: Array,
    limit: Any = MOST_STEPS,
    kinked: bool = False,
) -> Minimum:
    """Descend from ``start``, a vector of unit-free parameters, in at most ``limit`` evaluations.

    ``evaluate`` gives a deviance and its gradient. The search ends when starting afresh gains
    nothing. A ``kinked`` deviance has corners or jumps, so a point that no step improves on is
    a minimum whatever its gradient.
    """
    fresh = quasi_newton.begin(start, n_rows / 2)
    tolerance = 1e-5 if kinked else 1e-11

    def advance(search: _Search) -> _Search:
        best, curvature, anchor, evaluations = search
        gradient = best.gradient
        step = quasi_newton.propose(curvature, gradient)
        value, slope = evaluate(best.vector + step)
        fell = (value < best.deviance) & jnp.isfinite(value + jnp.sum(slope))
        # A step that overshoots a corner still shows which way the valley runs.
        instructive = fell | (kinked & (step @ (slope - gradient) > 0))
        curvature = quasi_newton.learn(curvature, step, gradient, slope, instructive)._replace(
            reach=jnp.where(fell, 1.0, curvature.reach / 4)
        )
        vector, value, gradient = select(
            fell, (best.vector + step, value, slope), (best.vector, best.deviance, gradient)
        )
        rounding = 4 * jnp.finfo(value.dtype).eps * jnp.abs(value)
        remaining = quasi_newton.expected_fall(curvature, gradient)
        settled = (remaining < tolerance + rounding) | (curvature.reach < SHORTEST_REACH)
        reached = kinked | (remaining < 1e-4 + 100 * rounding)
        status = jnp.where(evaluations + 1 >= limit, Status.STEP_LIMIT, RUNNING)
        status = jnp.where(
            settled & (anchor - value < 1000 * (tolerance + rounding)),
            jnp.where(reached, Status.CONVERGED, Status.STALLED),
            status,
        )
        status = jnp.where(jnp.isfinite(value), status, Status.NO_FINITE_START)
        return _Search(
            Minimum(vector, value, gradient, status),
            select(settled, fresh, curvature),
            jnp.where(settled, value, anchor),
            evaluations + 1,
        )

    unknown = jnp.full((), jnp.inf, start.dtype)
    first = Minimum(start, unknown, jnp.zeros_like(start), jnp.asarray(RUNNING))
    search = _Search(first, fresh, unknown, jnp.asarray(0))
    return jax.lax.while_loop(lambda search: search.best.status == RUNNING, advance, search).best
