"""Descent on the penalised objective, in the parameters and the events by turns.

Each turn of the loop evaluates one trial point, so the filter is compiled once. A trial is kept
only if it lowers the objective, so the descent cannot cycle.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core.status import Status
from scorefilt_jax._core.trees import select
from scorefilt_jax.kalman.columns import Moments
from scorefilt_jax.robust import moves
from scorefilt_jax.robust.criterion import Prices, is_crowded, row_reference
from scorefilt_jax.robust.evidence import Events, Point, Problem, Smoothed, evaluate
from scorefilt_jax.robust.scales import Scales
from scorefilt_jax.solvers import minimiser
from scorefilt_jax.solvers.minimiser import Hessian

# The events may change once the parameters are within this much deviance of their optimum.
NEARLY_FITTED = 1.0
# A search that stalls with less than this to gain has met rounding error.
NEGLIGIBLE = 1e-3


class Rules(NamedTuple):
    """What one descent may change (``allowed`` is (n, 1 + kinds)), and when it stops.

    ``rates`` are λ² and the price of a break. An infinite ``tolerance`` holds the parameters still.
    With ``verify`` the Hessian is measured.
    """

    rates: Array
    allowed: Array
    tolerance: Array
    limit: Array
    verify: Array


class Descent(NamedTuple):
    """The best point so far, the smoother's results at the last trial, and the next trial.

    The ``rates`` are those of its rules. The first pass sets the ``reference`` of each row's price.
    """

    point: Point
    smoothed: Smoothed
    rates: Array
    reference: Array
    search: minimiser.Search
    events: Events
    changed: Array
    allowed: Array
    only_best: Array
    settled: Array
    passes: Array
    done: Array
    status: Array


def rough_hessian(problem: Problem, vector: Array) -> Hessian:
    """A guess, for half the deviance."""
    return Hessian.uniform(vector, problem.n_observed / 4)


def pick(condition: Array, if_true: Any, if_false: Any) -> Any:
    """One of two pytrees. A ``where`` would compile a kernel for each leaf."""
    return jax.lax.cond(condition, lambda: if_true, lambda: if_false)


def blank(problem: Problem, vector: Array) -> tuple[Point, Smoothed]:
    """Placeholders with the shapes of an evaluation, and an infinite deviance."""
    (n, p), m, events = problem.y.shape, problem.n_states, problem.no_events()

    def zeros(*shape: int) -> Array:
        return jnp.zeros((n, *shape), problem.y.dtype)

    rows, sizes, signal = zeros(), events.sizes, Moments(zeros(p), zeros(p, p))
    worst, no = jnp.asarray(jnp.inf, rows.dtype), jnp.asarray(False)
    covariance = zeros(m, m) if problem.keeps_covariance else None
    smoothed = Smoothed(zeros(m), covariance, signal, *signal, zeros(m), zeros(2))
    evidence = rows, rows, rows, sizes[..., 0], sizes, signal.mean
    return Point(vector, events, Scales.steady(rows), worst, worst, vector, no, *evidence), smoothed


def descend(
    problem: Problem, vector: Array, events: Events, scales: Scales, hessian: Hessian, rules: Rules
) -> Descent:
    """Lower the objective from the given parameters and events until nothing helps."""
    # The minimiser's costs are half of deviances.
    limits = minimiser.Rules(rules.limit, rules.tolerance / 2, rules.verify, 1e-11, NEGLIGIBLE / 2)

    def search_on(state: Descent, trial: Point) -> Descent:
        first, flipped = state.passes == 0, jnp.any(state.changed)
        prices = Prices(rules.rates[0] + state.reference, rules.rates[1])
        fell = prices.objective(trial) < prices.objective(state.point)
        kept = flipped & ~fell
        # With other events the objective is another, and only the Hessian carries over.
        anew = minimiser.init(state.point.vector, state.search.hessian)
        cost, gradient = select(
            kept, (state.point.deviance, state.point.gradient), (trial.deviance, trial.gradient)
        )
        search = minimiser.step(select(flipped, anew, state.search), cost / 2, gradient / 2, limits)
        point = pick(first | (~kept & jnp.all(search.vector == trial.vector)), trial, state.point)
        # A single change that fails had its gain spoilt by rounding; it is not tried again.
        allowed = state.allowed & ~(state.changed & state.only_best & ~fell)

        fitted = search.status != minimiser.RUNNING
        # Once no event wants to change, ask again only when the parameters are fitted.
        ask = fitted | kept | ((2 * search.gain < NEARLY_FITTED) & ~state.settled)
        events, changed = jax.lax.cond(
            ask,
            lambda: moves.flip(problem, point, prices, allowed, kept),
            lambda: (point.events, jnp.zeros_like(allowed)),
        )
        flips = jnp.any(changed)
        endings = [
            (Status.NO_FINITE_START, ~jnp.isfinite(point.deviance)),
            (Status.DEGENERATE, point.collapsed),
            (Status.TOO_MANY_OUTLIERS, is_crowded(problem, point.events) & fitted & ~flips),
            (search.status, fitted & ~flips),
            (Status.STEP_LIMIT, state.passes + 1 >= rules.limit),
        ]
        statuses, ended = (jnp.array(column) for column in zip(*endings, strict=True))
        return state._replace(
            point=point,
            search=search._replace(trial=jnp.where(flips, point.vector, search.trial)),
            events=events,
            changed=changed,
            allowed=allowed,
            only_best=kept,
            settled=jnp.where(ask, ~flips, state.settled),
            done=jnp.any(ended),
            status=statuses[jnp.argmax(ended)].astype(jnp.int32),
        )

    def turn(state: Descent) -> Descent:
        trial, smoothed = evaluate(problem, state.search.trial, state.events, scales)
        first = state.passes == 0
        reference = jnp.where(first, row_reference(problem, trial.spreads), state.reference)
        state = search_on(state._replace(reference=reference), trial)
        return state._replace(smoothed=smoothed, passes=state.passes + 1)

    no, zero = jnp.asarray(False), jnp.zeros((), jnp.int32)
    point, smoothed = blank(problem, vector)
    known = point, smoothed, rules.rates, point.spreads, minimiser.init(vector, hessian), events
    state = Descent(*known, jnp.zeros_like(rules.allowed), rules.allowed, no, no, zero, no, zero)
    return jax.lax.while_loop(lambda state: ~state.done, turn, state)
