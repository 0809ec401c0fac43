"""Newton's method in a trust region, from several starts, as a state machine.

Each turn evaluates the cost once, whatever start it is working on. So a batch of searches keeps
every lane busy, and the cost and its Hessian are compiled once.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.loop import select
from scorefilt_jax._core.status import Status

MOST_STARTS = 4
# A start that costs this much more than the best minimum so far is not worth following. Costs
# grow with the length of a series, so short series, which often have several minima, try more.
HOPELESS = 12.0
FIRST_RADIUS = 2.0
RUNNING = -1

Expansion = Callable[[Array], tuple[Array, Array, Array]]


class Point(NamedTuple):
    """A point with its cost, and the gradient and curvature along the Hessian's eigenvectors."""

    vector: Array
    cost: Array
    slopes: Array
    curvatures: Array
    axes: Array
    status: Array


class Search(NamedTuple):
    """``best`` is the answer once ``done``. ``steps`` counts evaluations over all starts."""

    starts: Array
    start_costs: Array
    tried: Array
    current: Point
    best: Point
    proposal: Array
    promise: Array
    radius: Array
    steps_from_start: Array
    steps: Array
    done: Array


def expansion(cost: Callable[[Array], Array]) -> Expansion:
    """A function that gives the cost, its gradient and its Hessian."""

    def gradient(vector: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(cost)(vector)
        return slope, (value, slope)

    def expand(vector: Array) -> tuple[Array, Array, Array]:
        hessian, (value, slope) = jax.jacfwd(gradient, has_aux=True)(vector)
        return value, slope, hessian

    return expand


def begin(starts: Array, costs: Array) -> Search:
    """A search that takes the starts in order of their costs."""
    costs = jnp.where(jnp.isfinite(costs), costs, jnp.inf)
    first = jnp.argmin(costs)
    vector, zero, count = starts[first], jnp.zeros((), costs.dtype), jnp.zeros((), jnp.int32)
    axes = jnp.eye(len(vector), dtype=vector.dtype)
    nowhere = Point(
        vector, zero + jnp.inf, 0 * vector, 0 * vector, axes, count + Status.NO_FINITE_START
    )
    costs = jnp.where(np.arange(len(costs)) == first, jnp.inf, costs)
    return Search(
        starts,
        costs,
        count + 1,
        nowhere,
        nowhere,
        vector,
        zero,
        zero + FIRST_RADIUS,
        count,
        count,
        jnp.asarray(False),
    )


def _step_within(point: Point, radius: Array) -> tuple[Array, Array]:
    """The longest damped Newton step inside the radius, and the fall in cost that it promises."""
    damping = (
        jnp.linalg.norm(point.slopes)
        / radius
        * np.append(0.7 ** np.arange(63.0), 1e-30).astype(radius.dtype)
    )
    steps = -point.slopes / (jnp.maximum(point.curvatures, 0.0) + damping[:, None])
    step = steps[jnp.maximum(jnp.sum(jnp.sum(steps**2, axis=1) <= radius**2) - 1, 0)]
    step = jnp.where(jnp.isfinite(step), step, 0.0)
    # A saddle has no slope to follow, so leave it along the direction that curves down.
    room = jnp.sqrt(jnp.maximum(radius**2 - jnp.sum(step**2), 0.0))
    downhill = (np.arange(len(step)) == 0) & (point.curvatures < -1e-6)
    step += jnp.where(downhill, jnp.where(point.slopes > 0, -room, room), 0.0)
    return linalg.matmul(point.axes, step), -jnp.sum(
        step * (point.slopes + point.curvatures * step / 2)
    )


def _remaining_gain(point: Point) -> Array:
    """What the quadratic model could still gain within a unit step along each axis."""
    size = jnp.abs(point.slopes)
    # Curvature below the rounding error of the largest has no sign.
    noise = 10 * jnp.finfo(size.dtype).eps * jnp.max(jnp.abs(point.curvatures))
    to_edge = size + jnp.maximum(-point.curvatures - noise, 0.0) / 2
    inside = point.curvatures > size
    return jnp.sum(jnp.where(inside, size**2 / (2 * point.curvatures), to_edge))


def advance(search: Search, expand: Expansion, max_steps: int, kinked: bool = False) -> Search:
    """Evaluate the proposal, judge it, and make the next one."""
    cost, gradient, hessian = expand(search.proposal)
    finite = jnp.isfinite(cost) & jnp.all(jnp.isfinite(gradient)) & jnp.all(jnp.isfinite(hessian))
    curvatures, axes = jnp.linalg.eigh(jnp.where(finite, hessian, 0.0))
    slopes = linalg.matmul(axes.T, gradient)
    trial = Point(search.proposal, cost, slopes, curvatures, axes, search.current.status)

    epsilon = jnp.finfo(cost.dtype).eps
    rounding = 4 * epsilon * jnp.abs(cost)
    fall, fresh = search.current.cost - cost, search.steps_from_start == 0
    accepted = finite & (fall > 1e-4 * search.promise - rounding)
    length = jnp.linalg.norm(search.proposal - search.current.vector)
    radius = jnp.where(
        fall > 0.6 * search.promise, jnp.maximum(search.radius, 2 * length), search.radius
    )
    radius = jnp.where(accepted & (fall > 0.1 * search.promise - rounding), radius, length / 3)
    radius = jnp.where(fresh, FIRST_RADIUS, radius)
    current = select(accepted, trial, search.current)
    step, promise = _step_within(current, radius)

    gain, steps_from_start = _remaining_gain(current), search.steps_from_start + 1
    # Where rounding or a corner stops all progress, a negligible gain still marks the minimum.
    negligible = gain < jnp.maximum(0.05 if kinked else 1e-4, 100 * rounding)
    stalled = ~(promise > (1e-6 if kinked else 1e-11)) | (radius < jnp.sqrt(epsilon) / 100)
    status = jnp.select(
        [
            jnp.isinf(current.cost),
            gain < jnp.fmax(1e-8, rounding),
            (stalled | (steps_from_start >= max_steps)) & negligible,
            stalled,
            steps_from_start >= max_steps,
        ],
        [
            Status.NO_FINITE_START,
            Status.CONVERGED,
            Status.CONVERGED,
            Status.STALLED,
            Status.STEP_LIMIT,
        ],
        RUNNING,
    )
    current = current._replace(status=status.astype(jnp.int32))
    search = search._replace(
        current=current,
        proposal=current.vector + step,
        promise=promise,
        radius=radius,
        steps_from_start=steps_from_start,
        steps=search.steps + 1,
    )
    return select((status != RUNNING) | _heading_for_best(search), _next_start(search), search)


def _heading_for_best(search: Search) -> Array:
    """Whether this start is about to find the best minimum over again."""
    offset = linalg.matmul(search.best.axes.T, search.proposal - search.best.vector)
    near = jnp.sum(offset**2 * (jnp.abs(search.best.curvatures) + 1)) < 1
    no_better = search.current.cost - search.promise > search.best.cost - 1
    return (
        (search.best.status == Status.CONVERGED)
        & near
        & no_better
        & (search.current.cost >= search.best.cost)
    )


def _next_start(search: Search) -> Search:
    current, best = search.current, search.best

    def rank(point: Point) -> Array:
        # A true minimum beats a failed run, unless that run got clearly lower.
        return point.cost + 0.01 * (point.status != Status.CONVERGED)

    best = select((current.status != RUNNING) & (rank(current) < rank(best)), current, best)
    following = jnp.argmin(search.start_costs)
    cost = search.start_costs[following]
    # A flat direction means that a parameter ran to its bound, often past a better minimum.
    doubtful = (best.status != Status.CONVERGED) | (best.curvatures[0] < 1e-4)
    worthwhile = jnp.isfinite(cost) & (doubtful | (cost < best.cost + HOPELESS))
    return search._replace(
        start_costs=jnp.where(
            np.arange(len(search.starts)) == following, jnp.inf, search.start_costs
        ),
        tried=search.tried + 1,
        current=current._replace(cost=jnp.full_like(cost, jnp.inf)),
        best=best,
        proposal=search.starts[following],
        steps_from_start=jnp.zeros_like(search.steps),
        done=~worthwhile | (search.tried >= MOST_STARTS),
    )
