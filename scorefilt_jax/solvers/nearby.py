"""Minima that lie near a known one, whose Hessian spares the cost of measuring their own."""

import numpy as np

from scorefilt_jax._core.status import Status
from scorefilt_jax.solvers.trust_region import RUNNING, Objective, Points

# A gain in log-likelihood this small is a move of a five-hundredth of a standard error.
TOLERANCE = 2e-6
MOST_STEPS = 12


def follow(
    objective: Objective, starts: np.ndarray, inverse_hessians: np.ndarray
) -> tuple[Points, np.ndarray]:
    """Take BFGS steps from a start for each problem, and count them.

    A search ends as STALLED as soon as a step gains much more or less than was promised, since
    the borrowed Hessian is then no basis for a verdict.
    """
    count, size = starts.shape
    inverses, steps = inverse_hessians.copy(), np.zeros(count, int)
    with np.errstate(all="ignore"):
        points = Points.at(starts.copy(), *objective.evaluate(np.arange(count), starts))
        goal = np.maximum(TOLERANCE, 40 * objective.epsilon * np.abs(points.cost))
        for _ in range(MOST_STEPS):
            moves = -(inverses @ points.gradient[:, :, None])[:, :, 0]
            promise = -np.sum(moves * points.gradient, axis=1) / 2
            points.status[(points.status == RUNNING) & (promise < goal)] = Status.CONVERGED
            live = np.flatnonzero(points.status == RUNNING)
            if not len(live):
                break
            cost, gradient = objective.evaluate(live, points.vector[live] + moves[live])
            change, quality = gradient - points.gradient[live], (points.cost[live] - cost)
            along = np.sum(moves[live] * change, axis=1)
            trusted = (np.abs(quality / promise[live] - 1) < 0.7) & (along > 0)
            live, move = live[trusted], moves[live[trusted], :, None]
            scaled = move / along[trusted, None, None]
            kept = np.eye(size) - scaled @ change[trusted, None, :]
            inverses[live] = kept @ inverses[live] @ kept.mT + scaled @ move.mT
            points.vector[live] += moves[live]
            points.cost[live], points.gradient[live] = cost[trusted], gradient[trusted]
            steps[live] += 1
            points.status[points.status == RUNNING] = Status.STALLED
            points.status[live] = RUNNING
    points.status[points.status == RUNNING] = Status.STEP_LIMIT
    return points, steps
