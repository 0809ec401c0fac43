"""Descent on the penalised objective, in the parameters and the events by turns.

Each turn of the loop evaluates one trial point, so the filter is compiled once. A trial is kept
only if it lowers the objective, so the descent cannot cycle.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core.status import Status
from scorefilt_jax.kalman.passes import Smoothed
from scorefilt_jax.robust import moves
from scorefilt_jax.robust.criterion import Prices, is_crowded
from scorefilt_jax.robust.evidence import Events, Point, Problem, evaluate
from scorefilt_jax.solvers import quasi_newton

# The events may change once the parameters are within this much deviance of their optimum.
NEARLY_FITTED = 1.0
SHORTEST_REACH = 1e-6
# A line search that fails with less than this to gain has met rounding error.
NEGLIGIBLE = 1e-3


class Rules(NamedTuple):
    """What one descent may change (``allowed`` is (n, 1 + kinds)), and when it stops.

    An infinite ``tolerance`` holds the parameters still.
    """

    prices: Prices
    allowed: Array
    flexibility: Array
    tolerance: Array
    limit: Array


class Descent(NamedTuple):
    """The best point so far, the smoother's results at the last trial, and the next trial."""

    point: Point
    smoothed: Smoothed
    curvature: quasi_newton.Curvature
    vector: Array
    events: Events
    changed: Array
    allowed: Array
    only_best: Array
    settled: Array
    passes: Array
    done: Array
    status: Array


def pick(condition: Array, if_true: Any, if_false: Any) -> Any:
    """One of two pytrees. A ``where`` would compile a kernel for each leaf."""
    return jax.lax.cond(condition, lambda: if_true, lambda: if_false)


def blank(problem: Problem, vector: Array) -> tuple[Point, Smoothed]:
    """Placeholders with the shapes of an evaluation, and an infinite deviance."""
    n, m = len(problem.y), problem.directions.shape[1]
    p, events, dtype = problem.y.shape[1], problem.no_events(), problem.y.dtype
    rows, sizes = jnp.zeros(n, dtype), events.sizes
    worst, no = jnp.asarray(jnp.inf, dtype), jnp.asarray(False)
    shapes = (m,), (m, m), (p,), (p, p), (m,), (m, m)
    smoothed = Smoothed(*(jnp.zeros((n, *shape), dtype) for shape in shapes))
    evidence = rows, rows, rows, sizes[..., 0], sizes, smoothed.mean
    return Point(vector, events, worst, worst, vector, no, *evidence), smoothed


def descend(
    problem: Problem, vector: Array, events: Events, curvature: quasi_newton.Curvature, rules: Rules
) -> Descent:
    """Lower the objective from the given parameters and events until nothing helps."""

    def turn(state: Descent) -> Descent:
        trial, smoothed = evaluate(problem, state.vector, state.events, rules.flexibility)
        first, flipped = state.passes == 0, jnp.any(state.changed)
        fell = rules.prices.objective(trial) < rules.prices.objective(state.point)
        point = pick(fell | first, trial, state.point)
        step = trial.vector - state.point.vector
        learnt = quasi_newton.learn(
            state.curvature, step, state.point.gradient, trial.gradient, fell
        )
        renewed = state.curvature._replace(reach=jnp.ones_like(learnt.reach))
        curvature = pick(first | flipped, renewed, learnt)
        # A single change that fails had its gain spoilt by rounding; it is not tried again.
        allowed = state.allowed & ~(state.changed & state.only_best & ~fell)
        only_best = flipped & ~fell

        gap = quasi_newton.expected_fall(curvature, point.gradient)
        noise = 16 * jnp.finfo(gap.dtype).eps * jnp.abs(point.deviance)
        stalled = curvature.reach < SHORTEST_REACH
        fitted = ~(gap > jnp.maximum(rules.tolerance, noise)) | stalled
        # Once no event wants to change, ask again only when the parameters are fitted.
        ask = fitted | only_best | ((gap < NEARLY_FITTED) & ~state.settled)
        events, changed = jax.lax.cond(
            ask,
            lambda: moves.flip(problem, point, rules.prices, allowed, only_best),
            lambda: (point.events, jnp.zeros_like(allowed)),
        )
        flips = jnp.any(changed)
        move = jnp.where(flips, 0.0, quasi_newton.propose(curvature, point.gradient))

        endings = {
            Status.NO_FINITE_START: ~jnp.isfinite(point.deviance),
            Status.DEGENERATE: point.collapsed,
            Status.TOO_MANY_OUTLIERS: is_crowded(problem, point.events) & fitted & ~flips,
            Status.STALLED: stalled & ~flips & (gap > jnp.maximum(NEGLIGIBLE, 100 * noise)),
            Status.CONVERGED: fitted & ~flips,
            Status.STEP_LIMIT: state.passes + 1 >= rules.limit,
        }
        ended = jnp.stack(list(endings.values()))
        return Descent(
            point,
            smoothed,
            curvature,
            point.vector + move,
            events,
            changed,
            allowed,
            only_best,
            jnp.where(ask, ~flips, state.settled),
            state.passes + 1,
            jnp.any(ended),
            jnp.array(list(endings), jnp.int32)[jnp.argmax(ended)],
        )

    no, zero = jnp.asarray(False), jnp.zeros((), jnp.int32)
    unchanged = jnp.zeros_like(rules.allowed)
    point, smoothed = blank(problem, vector)
    state = Descent(
        point, smoothed, curvature, vector, events, unchanged, rules.allowed, no, no, zero, no, zero
    )
    return jax.lax.while_loop(lambda state: ~state.done, turn, state)
