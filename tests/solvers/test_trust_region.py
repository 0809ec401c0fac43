import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der, rosen_hess

from scorefilt_jax import Status
from scorefilt_jax.solvers.trust_region import Objective, minimise


def objective_of(cost, gradient, asked=None):
    def evaluate(ids, vectors):
        if asked is not None:
            asked.extend(ids)
        return np.array([cost(v) for v in vectors]), np.array([gradient(v) for v in vectors])

    return Objective(evaluate, np.finfo(float).eps)


def test_finds_the_minimum_and_its_hessian_and_drops_finished_problems():
    asked = []
    starts = np.array([[[-1.2, 1.0]], [[1.0, 1.0]]])
    best, _ = minimise(objective_of(rosen, rosen_der, asked), starts, 200)
    assert list(best.status) == [Status.CONVERGED] * 2
    np.testing.assert_allclose(best.vector, 1, atol=1e-3)
    hessian = best.axes[0] * best.curvatures[0] @ best.axes[0].T
    np.testing.assert_allclose(hessian, rosen_hess(best.vector[0]), 1e-4)
    assert asked.count(1) < asked.count(0) / 5


def test_leaves_a_saddle_and_keeps_the_lower_of_two_minima():
    def cost(v):
        return (v[0] ** 2 - 1) ** 2 + v[0] ** 3 / 10 + v[1] ** 2

    def gradient(v):
        return np.array([4 * v[0] * (v[0] ** 2 - 1) + 0.3 * v[0] ** 2, 2 * v[1]])

    starts = np.array([[[0.0, 0.0], [0.0, 0.0]], [[1.0, 0.0], [-2.0, 1.0]]])
    best, _ = minimise(objective_of(cost, gradient), starts, 200)
    assert abs(best.vector[0, 0]) > 0.9
    assert best.vector[1, 0] == pytest.approx(-1.0382, abs=1e-3)


@pytest.mark.parametrize(
    ("cost", "gradient", "status"),
    [
        (lambda v: -v[0], lambda v: [-1.0], Status.STEP_LIMIT),
        (lambda v: np.nan, lambda v: [1.0], Status.NO_FINITE_START),
        (lambda v: -v[0] if v[0] < 1 else np.nan, lambda v: [-1.0], Status.STALLED),
    ],
)
def test_says_why_there_is_no_minimum(cost, gradient, status):
    best, _ = minimise(objective_of(cost, gradient), np.zeros((1, 1, 1)), 200)
    assert best.status[0] == status
