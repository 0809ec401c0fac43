"""A trust-region Newton method for many small problems at once, each from several starts.

It steers from the host, in NumPy, and asks compiled code only for costs and gradients. So one
small program serves starts, steps and Hessians alike, and a finished problem costs nothing more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from scorefilt_jax._core.status import Status
from scorefilt_jax.solvers.differences import Probes

MOST_STARTS = 5
FIRST_RADIUS = 2.0
TOLERANCE = 1e-8
# With no more than this to gain, and this much curvature, the quadratic model of a long series
# is right to the tolerance, so the last step needs no evaluation.
LAST_GAIN, LAST_CURVATURE = 2e-5, 4.0
# A step that promises no more than this usually ends there, so the Hessian is asked for with it.
CLOSING_GAIN = 1e-3
RUNNING = -1
_DAMPING = np.append(0.7 ** np.arange(63.0), 1e-30)


@dataclass(frozen=True)
class Objective:
    """The costs to minimise: minus log-likelihoods of unit-free vectors.

    Attributes:
        evaluate: Takes the number of a problem and a vector in each row, and gives their costs
            and gradients.
        epsilon: The rounding error of its arithmetic.
        nearly_quadratic: Whether it is, as for a long series. The Hessian at a minimum then comes
            from one-sided differences of the gradient rather than central ones.
        kinked_hessians: For a cost with corners, whose gradient cannot be differenced: like
            ``evaluate``, but giving Hessians.
    """

    evaluate: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
    epsilon: float
    nearly_quadratic: bool = False
    kinked_hessians: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None


@dataclass
class Points:
    """A point for each problem. The Hessian is ``axes @ diag(curvatures) @ axes.T``."""

    vector: np.ndarray
    cost: np.ndarray
    gradient: np.ndarray
    curvatures: np.ndarray
    axes: np.ndarray
    status: np.ndarray

    @classmethod
    def at(cls, vector: np.ndarray, cost: np.ndarray, gradient: np.ndarray) -> Self:
        count, size = vector.shape
        status = np.where(np.isfinite(cost), RUNNING, Status.NO_FINITE_START)
        axes = np.tile(np.eye(size), (count, 1, 1))
        return cls(vector, cost, gradient, np.full((count, size), 100.0), axes, status)

    def __getitem__(self, which: np.ndarray) -> Self:
        return type(self)(*(values[which] for values in vars(self).values()))

    def __setitem__(self, which: np.ndarray, points: Self) -> None:
        for name, values in vars(self).items():
            values[which] = getattr(points, name)


def minimise(
    objective: Objective, starts: np.ndarray, max_steps: int, patience: np.ndarray | float = np.inf
) -> tuple[Points, np.ndarray]:
    """The best minimum of each problem, and the number of steps taken from all its starts.

    ``starts`` has the shape (problems, starts, size). They are followed in order of their costs,
    while those exceed the lowest by less than ``patience`` or no clear minimum has been found.
    """
    count, per_problem, size = starts.shape
    everyone = np.arange(count)
    with np.errstate(all="ignore"):
        costs, gradients = _finite(
            objective, everyone.repeat(per_problem), starts.reshape(-1, size)
        )
        costs, gradients = costs.reshape(count, -1), gradients.reshape(starts.shape)
        order = np.argsort(costs, axis=1, kind="stable")
        best = Points.at(starts[:, 0].copy(), np.full(count, np.inf), np.zeros((count, size)))
        steps = np.zeros(count, int)
        for choice in order.T[:MOST_STARTS]:
            # A flat direction means that a parameter ran to its bound, often past a better minimum.
            doubtful = (best.status != Status.CONVERGED) | (best.curvatures[:, 0] < 1e-4)
            limit = np.where(doubtful, np.inf, costs.min(axis=1) + patience)
            ids = np.flatnonzero(costs[everyone, choice] < limit)
            if not len(ids):
                break
            chosen = (ids, choice[ids])
            points = Points.at(starts[chosen], costs[chosen], gradients[chosen])
            steps[ids] += _descend(objective, ids, points, best[ids], max_steps)
            better = _rank(points) < _rank(best[ids])
            best[ids[better]] = points[better]
    return best, steps


def _rank(points: Points) -> np.ndarray:
    """A true minimum beats a failed run, unless that run got clearly lower."""
    failed = points.status != Status.CONVERGED
    return np.where(points.status == RUNNING, np.inf, points.cost + 0.01 * failed)


def _finite(
    objective: Objective, ids: np.ndarray, vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Costs and gradients, with an infinite cost wherever either is not finite."""
    costs, gradients = objective.evaluate(ids, vectors)
    usable = np.isfinite(costs) & np.isfinite(gradients).all(axis=1)
    return np.where(usable, costs, np.inf), gradients


def _descend(
    objective: Objective, ids: np.ndarray, points: Points, rivals: Points, max_steps: int
) -> np.ndarray:
    """Move ``points`` to their minima in place, and return how many steps each took.

    Between measurements the Hessian follows BFGS updates, for as long as it predicts well. A
    search that is heading for its rival, an earlier minimum, stops with the status RUNNING.
    """
    kinked = objective.kinked_hessians is not None
    steps, taken = np.zeros(len(ids), int), 0
    live, radius = np.arange(len(ids)), np.full(len(ids), FIRST_RADIUS)
    stale, age = np.ones(len(ids), bool), np.zeros(len(ids), int)
    here, has_rivals = points[live], (rivals.status == Status.CONVERGED).any()
    while True:
        rounding = np.minimum(4 * objective.epsilon * np.abs(here.cost), 1e-3)
        goal, gain = np.maximum(TOLERANCE, rounding), _remaining_gain(here)
        # No verdict rests on an updated Hessian: it is measured where a search may end.
        ending = (gain < goal) | ((gain < LAST_GAIN) & _is_bowl(objective, here))
        ending = (ending | (taken >= max_steps)) & (age > 0)
        if (stale | ending).any():
            _measure(objective, ids, here, ending, central=not objective.nearly_quadratic)
            _measure(objective, ids, here, stale & ~ending, central=False)
            age[stale | ending], gain = 0, _remaining_gain(here)
        step, promise = _step_within(here, radius)
        newton = _is_bowl(objective, here) & (promise > 0.99 * gain)

        if not age.all():
            stalled = ~(promise > (1e-6 if kinked else 1e-11))
            stalled |= radius < objective.epsilon**0.5 / 100
            verdict = np.where(stalled, Status.STALLED, Status.STEP_LIMIT)
            stopped = stalled | (taken >= max_steps)
            # Where rounding or a corner stops progress, a negligible gain still marks a minimum.
            negligible = gain < np.maximum(0.05 if kinked else 1e-4, 100 * rounding)
            last = (age == 0) & newton & (gain < LAST_GAIN)
            here.vector[last] += step[last]
            here.cost[last] -= promise[last]
            reached = last | (gain < 10 * goal) | (stopped & negligible)
            verdict[reached] = Status.CONVERGED
            here.status = np.where((age == 0) & (reached | stopped), verdict, RUNNING)
        going = here.status == RUNNING
        if has_rivals:
            going &= ~_heading_for(rivals, here, step, promise)
        if not going.all():
            points[live], steps[live] = here, taken
            if not going.any():
                return steps
            here, rivals = here[going], rivals[going]
            ids, live, radius, age, rounding, goal, step, promise, newton = (
                a[going] for a in (ids, live, radius, age, rounding, goal, step, promise, newton)
            )

        closing = newton & (promise < CLOSING_GAIN)
        cost, gradient, hessians = _try(objective, ids, here, step, closing)
        quality = (here.cost - cost + rounding) / promise
        accepted, length = quality > 1e-4, np.sqrt((step**2).sum(axis=1))
        grown = np.where(quality > 0.6, np.maximum(radius, 2 * length), radius)
        radius = np.where(quality > 0.1, grown, np.where(age, length, length / 3))
        trusted = (np.abs(quality - 1.2) < 0.8) & (not kinked) & ~closing
        if trusted.any():
            change = _change_at_end(here, step, cost, gradient, promise > 1e4 * goal)
            trusted = _update_hessians(here, trusted, step, change)
        np.add(here.vector, step, out=here.vector, where=accepted[:, None])
        np.copyto(here.cost, cost, where=accepted)
        np.copyto(here.gradient, gradient, where=accepted[:, None])
        taken, age = taken + 1, age + accepted
        if (measured := closing & accepted).any():
            _adopt(here, measured, hessians[accepted[closing]])
            age[measured] = 0
        stale = (age > 0) & (~trusted | (age > 10))


def _is_bowl(objective: Objective, points: Points) -> np.ndarray:
    """Whether a short step from each point follows the quadratic model to the tolerance."""
    smooth = objective.nearly_quadratic and not objective.kinked_hessians
    return smooth & (points.curvatures[:, 0] > LAST_CURVATURE)


def _try(
    objective: Objective, ids: np.ndarray, points: Points, step: np.ndarray, closing: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The costs and gradients after a step, and the Hessians there of those that are closing."""
    trials, size = points.vector + step, step.shape[1]
    if not closing.any():
        return *_finite(objective, ids, trials), np.empty((0, size, size))
    probes = Probes.along(points.curvatures[closing], points.axes[closing], objective.epsilon)
    counts = 1 + size * closing
    firsts = np.cumsum(counts) - counts
    vectors, others = trials.repeat(counts, axis=0), firsts[closing, None] + np.arange(1, size + 1)
    vectors[others] += probes.moves
    costs, gradients = _finite(objective, ids.repeat(counts), vectors)
    changes = gradients[others] - gradients[firsts[closing], None]
    return costs[firsts], gradients[firsts], probes.hessians(changes)


def _measure(
    objective: Objective, ids: np.ndarray, points: Points, which: np.ndarray, central: bool
) -> None:
    """Measure the Hessians of some points in place."""
    if not which.any():
        return
    ids, vectors = ids[which], points.vector[which]
    if objective.kinked_hessians:
        _adopt(points, which, objective.kinked_hessians(ids, vectors))
        return
    count, size = vectors.shape
    probes = Probes.along(points.curvatures[which], points.axes[which], objective.epsilon)
    moves = np.concatenate([probes.moves, -probes.moves], axis=1) if central else probes.moves
    vectors = (vectors[:, None] + moves).reshape(-1, size)
    gradients = objective.evaluate(ids.repeat(moves.shape[1]), vectors)[1].reshape(count, -1, size)
    changes = gradients - points.gradient[which, None]
    if central:
        changes = (changes[:, :size] - changes[:, size:]) / 2
    _adopt(points, which, probes.hessians(changes))


def _adopt(points: Points, which: np.ndarray, hessians: np.ndarray) -> None:
    usable, which = np.isfinite(hessians).all(axis=(1, 2)), np.flatnonzero(which)
    points.curvatures[which[usable]], points.axes[which[usable]] = np.linalg.eigh(hessians[usable])
    # With no Hessian, nothing can show that the point is a minimum.
    points.curvatures[which[~usable]] = -1.0


def _change_at_end(
    points: Points, step: np.ndarray, cost: np.ndarray, gradient: np.ndarray, reliable: np.ndarray
) -> np.ndarray:
    """The change in the gradient over a step, scaled from its mean curvature to its last.

    That is the curvature of a cubic through both ends, so it needs a ``reliable`` fall in cost.
    """
    change = gradient - points.gradient
    bend = 6 * (points.cost - cost) + 3 * ((gradient + points.gradient) * step).sum(axis=1)
    factor = np.where(reliable, 1 + bend / (change * step).sum(axis=1), 1.0)
    return change * np.minimum(np.maximum(factor, 0.5), 2.0)[:, None]


def _update_hessians(
    points: Points, which: np.ndarray, step: np.ndarray, change: np.ndarray
) -> np.ndarray:
    """Apply the BFGS update in place to some points, and say where it was possible."""
    hessians = (points.axes * points.curvatures[:, None, :]) @ points.axes.mT
    image, change = hessians @ step[:, :, None], change[:, :, None]
    observed, expected = step[:, None] @ change, step[:, None] @ image
    hessians += change * (change.mT / observed) - image * (image.mT / expected)
    which = (
        which & (np.minimum(observed, expected)[:, 0, 0] > 0) & (points.curvatures[:, 0] > -1e-6)
    )
    which &= np.isfinite(hessians).all(axis=(1, 2))
    if which.all():
        points.curvatures, points.axes = np.linalg.eigh(hessians)
    elif which.any():
        points.curvatures[which], points.axes[which] = np.linalg.eigh(hessians[which])
    return which


def _along_axes(points: Points, vectors: np.ndarray) -> np.ndarray:
    return (vectors[:, None, :] @ points.axes)[:, 0]


def _downward(points: Points) -> np.ndarray:
    """Negative curvature, where it is too strong to be an error of measurement."""
    noise = 1e-6 + 1e-12 * np.abs(points.curvatures).max(axis=1, keepdims=True)
    return np.maximum(-points.curvatures - noise, 0.0)


def _remaining_gain(points: Points) -> np.ndarray:
    """What the quadratic model could still gain within a unit step along each axis."""
    slopes = np.abs(_along_axes(points, points.gradient))
    inside = slopes**2 / (2 * points.curvatures)
    if (points.curvatures > np.maximum(slopes, 1e-4)).all():
        return inside.sum(axis=1)
    gains = np.where(points.curvatures > slopes, inside, slopes + _downward(points) / 2)
    # Towards a bound the gain only shrinks by a constant factor a step, so less is asked there.
    fading = np.maximum(np.abs(points.curvatures), slopes) < 1e-4
    return (np.where(fading, gains / 100, gains)).sum(axis=1)


def _step_within(points: Points, radius: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The longest damped Newton steps inside the radii, and the falls in cost they promise."""
    slopes, upward = _along_axes(points, points.gradient), np.maximum(points.curvatures, 0.0)
    strongest = (np.sqrt((slopes**2).sum(axis=1)) / radius + 1e-200)[:, None]
    step = -slopes / (upward + strongest * _DAMPING[-1])
    if (far := (step**2).sum(axis=1) > radius**2).any():
        steps = -slopes[far, None] / (upward[far, None] + (strongest[far] * _DAMPING)[:, :, None])
        fitting = (np.sum(steps**2, axis=2) <= radius[far, None] ** 2).sum(axis=1)
        step[far] = steps[np.arange(len(steps)), np.maximum(fitting - 1, 0)]
    # A saddle has no slope to follow, so leave it along the axis that curves down.
    if points.curvatures.min() < 0:
        room = np.sqrt(np.maximum(radius**2 - (step[:, 1:] ** 2).sum(axis=1), 0.0))
        saddle = _downward(points)[:, 0] > 0
        step[saddle, 0] = np.copysign(room, -slopes[:, 0])[saddle]
    promise = -(step * (slopes + points.curvatures * step / 2)).sum(axis=1)
    return (points.axes @ step[:, :, None])[:, :, 0], promise


def _heading_for(
    rivals: Points, points: Points, step: np.ndarray, promise: np.ndarray
) -> np.ndarray:
    """Whether a search is about to find an earlier minimum over again."""
    offset = _along_axes(rivals, points.vector + step - rivals.vector)
    near = (offset**2 * (np.abs(rivals.curvatures) + 1)).sum(axis=1) < 1
    no_better = (points.cost >= rivals.cost) & (points.cost - promise > rivals.cost - 1)
    return (rivals.status == Status.CONVERGED) & near & no_better
