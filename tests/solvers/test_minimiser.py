"""The minimiser against SciPy and known answers, and the rules for several starts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from scorefilt_jax._core.status import Status
from scorefilt_jax.solvers import minimiser, multistart
from scorefilt_jax.solvers.minimiser import RUNNING, Hessian, Rules
from scorefilt_jax.solvers.multistart import MERGED, UNUSED, WAITING

SIZE = 4
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, SIZE)))[0]

init, step = jax.jit(minimiser.init), jax.jit(minimiser.step)


def minimum(problem, start, hessian=None, **rules):
    """The caller owns the loop, so one compiled step serves every problem."""
    search, rules = init(np.array(start, float)), Rules(**rules)
    for _ in range(2000):
        trial = np.asarray(search.trial)
        with np.errstate(all="ignore"):
            cost, gradient = problem(trial)
        guide = hessian and hessian(trial)
        search = step(search, np.float64(cost), gradient, rules, hessian=guide)
        if int(search.status) != RUNNING:
            return jax.device_get(search)
    raise AssertionError("the search does not end")


def matrix_of(hessian):
    return hessian.axes * hessian.curvatures @ hessian.axes.T


def rosenbrock(x):
    return optimize.rosen(x), optimize.rosen_der(x)


def quadratic(curvatures, centre):
    matrix = TURN * curvatures @ TURN.T
    return lambda x: ((x - centre) @ matrix @ (x - centre) / 2, matrix @ (x - centre))


@pytest.mark.parametrize("hessian", [None, optimize.rosen_hess], ids=["updated", "exact"])
def test_rosenbrocks_valley_takes_about_as_many_steps_as_in_scipy(hessian):
    start = [-1.2, 1.0, -1.2, 1.0]
    theirs = optimize.minimize(rosenbrock, start, jac=True, method="BFGS", tol=1e-9)
    ours = minimum(rosenbrock, start, hessian)
    assert ours.status == Status.CONVERGED
    np.testing.assert_allclose(ours.trial, theirs.x, atol=1e-5)
    np.testing.assert_allclose(matrix_of(ours.hessian), optimize.rosen_hess(theirs.x), atol=2)
    assert ours.steps < 2 * theirs.nfev


def test_an_ill_conditioned_quadratic_gives_its_centre_and_every_curvature():
    curvatures, centre = np.array([1e-2, 1.0, 1e4, 1e8]), np.array([3.0, -2.0, 0.5, 10.0])
    found = minimum(quadratic(curvatures, centre), np.zeros(SIZE))
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(found.trial, centre, atol=1e-5)
    np.testing.assert_allclose(np.sort(found.hessian.curvatures), curvatures, rtol=1e-3)


def test_a_start_on_a_saddle_is_not_taken_for_a_minimum():
    def wells(x):
        return (x[0] ** 2 - 1) ** 2 + x[1:] @ x[1:], np.r_[4 * x[0] * (x[0] ** 2 - 1), 2 * x[1:]]

    found = minimum(wells, np.zeros(SIZE))
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(np.abs(found.trial), [1, 0, 0, 0], atol=1e-5)


def test_a_flat_direction_is_left_out_of_the_inverse():
    problem = quadratic(np.array([0.0, 1.0, 4.0, 50.0]), np.ones(SIZE))
    found = minimum(problem, np.zeros(SIZE))
    assert found.status == Status.CONVERGED
    assert problem(found.trial)[0] < 1e-10
    expected = TURN * [0, 1, 1 / 4, 1 / 50] @ TURN.T
    np.testing.assert_allclose(found.hessian.inverse(), expected, atol=1e-5)


def test_a_minimum_at_infinity_converges_with_a_flat_direction():
    def fading(x):
        return np.exp(x[0]) + x[1:] @ x[1:], np.r_[np.exp(x[0]), 2 * x[1:]]

    found = minimum(fading, np.ones(SIZE))
    assert found.status == Status.CONVERGED
    assert fading(found.trial)[0] < 1e-4
    assert np.sum(found.hessian.curvatures < minimiser.FLAT) == 1


@pytest.mark.parametrize(
    "outside", [(np.nan, np.nan), (np.inf, 0.0), (-np.inf, 0.0), (-1e9, np.nan)], ids=str
)
def test_steps_into_a_region_that_is_not_finite_are_taken_back(outside):
    strays = []

    def barrier(x):
        if np.any(x <= 0):
            strays.append(x)
            return outside[0], np.full(SIZE, outside[1])
        return np.sum(50 * x - np.log(x)), 50 - 1 / x

    found = minimum(barrier, [0.5, 1.0, 2.0, 3.0])
    assert strays
    assert found.status == Status.CONVERGED
    np.testing.assert_allclose(found.trial, 0.02, rtol=1e-3)


@pytest.mark.parametrize(
    ("problem", "status"),
    [
        (lambda x: (np.nan, x), Status.NO_FINITE_START),
        (lambda x: (1.0, x * np.inf), Status.NO_FINITE_START),
        (lambda x: (np.sum(x), np.ones(SIZE)), Status.STEP_LIMIT),
        (lambda x: (x @ x, -2 * x), Status.STALLED),
        (lambda x: (np.sum(x) if np.all(x > 0) else np.nan, np.ones(SIZE)), Status.STALLED),
    ],
    ids=["no cost", "no gradient", "no bottom", "wrong gradient", "slope to a cliff"],
)
def test_a_failure_has_its_status_and_keeps_the_best_point(problem, status):
    found = minimum(problem, np.ones(SIZE), max_steps=20 if status == Status.STEP_LIMIT else 200)
    assert found.status == status
    assert not problem(found.trial)[0] > problem(np.ones(SIZE))[0]
    assert np.isfinite(found.trial).all()


def logistic(design, y, x):
    index = design @ x
    cost = np.sum(np.logaddexp(0, index) - y * index) + x @ x / 20
    return cost, design.T @ (np.exp(-np.logaddexp(0, -index)) - y) + x / 10


def cauchy(design, y, x):
    errors = y - design @ x
    return np.sum(np.log1p(errors**2)), -2 * design.T @ (errors / (1 + errors**2))


@pytest.mark.parametrize("likelihood", [logistic, cauchy])
def test_scipy_cannot_improve_on_the_answer_to_a_random_regression(likelihood):
    for seed in range(40):
        random = np.random.default_rng(seed)
        mixing = TURN * 10 ** random.uniform(-1, 1.5, SIZE)
        design = random.normal(size=(random.integers(30, 2000), SIZE)) @ mixing.T
        y = design @ random.normal(0, 0.3, SIZE) + random.standard_cauchy(len(design))
        problem = functools.partial(likelihood, design, y > 0 if likelihood is logistic else y)
        ours = minimum(problem, random.normal(0, 3, SIZE))
        theirs = optimize.minimize(problem, ours.trial, jac=True, method="BFGS", tol=1e-10)
        assert ours.status == Status.CONVERGED, seed
        assert problem(ours.trial)[0] - theirs.fun < 1e-6, seed
        assert ours.cost - ours.promise == pytest.approx(theirs.fun, abs=1e-6), seed


def test_searches_side_by_side_end_where_each_does_alone():
    def cost(x):
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    def search(start):
        return minimiser.minimise(jax.value_and_grad(cost), minimiser.init(start), Rules())

    starts = np.array([np.ones(SIZE), np.zeros(SIZE), np.full(SIZE, np.nan), [2, 3, 1, 0]])
    found = jax.device_get(jax.jit(jax.vmap(search))(starts))
    for start, status, answer in zip(starts, found.status, found.trial, strict=True):
        alone = minimum(rosenbrock, start)
        assert status == alone.status
        np.testing.assert_allclose(answer, alone.trial, atol=1e-5)


def searches(costs, statuses, places=(0, 10, 20), curvature=1.0, gain=10.0, steps=0):
    """Three searches along one axis."""
    places = np.array(places, float)[:, None]
    return minimiser.Search(*[None] * len(minimiser.Search._fields))._replace(
        trial=places,
        cost=np.array(costs, float),
        promise=np.zeros(3),
        gain=np.full(3, gain),
        steps=np.full(3, steps, np.int32),
        status=np.array(statuses, np.int32),
        hessian=Hessian(np.full((3, 1), curvature), np.ones((3, 1, 1))),
    )


def test_the_best_few_starts_are_kept_and_those_near_the_lowest_go_first():
    costs = np.array([9.0, 1.0, np.inf, 2.0, 9.0, 1.0, 9.0])
    expected = [WAITING, RUNNING, UNUSED, RUNNING, WAITING, RUNNING, UNUSED]
    assert jax.jit(multistart.chosen)(costs, 3.0).tolist() == expected


DONE, STUCK = Status.CONVERGED, Status.STALLED
best, reviewed = jax.jit(multistart.best), jax.jit(multistart.reviewed)


@pytest.mark.parametrize(
    ("costs", "statuses", "winner"),
    [
        ([3, 1, 2], [DONE, DONE, DONE], 1),
        ([0.999, 1, 2], [STUCK, DONE, DONE], 1),
        ([0.9, 1, 2], [STUCK, DONE, DONE], 0),
        ([0, 0, 2], [MERGED, WAITING, DONE], 2),
        ([np.inf] * 3, [UNUSED, UNUSED, Status.NO_FINITE_START], 2),
    ],
)
def test_the_winner_has_ended_and_a_minimum_beats_a_failure_nearby(costs, statuses, winner):
    assert best(searches(costs, statuses)) == winner


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (searches([1, 2, 3], [RUNNING] * 3, (0, 0.1, 9)), [RUNNING, MERGED, RUNNING]),
        (searches([1, 1, 1], [RUNNING] * 3, (0, 0, 0)), [RUNNING, MERGED, MERGED]),
        (searches([1, 2, 3], [RUNNING] * 3, (0, 0.1, 9), 1e4), [RUNNING] * 3),
        (searches([1, 2, 3], [STUCK, RUNNING, WAITING], (0, 0, 0)), [STUCK, RUNNING, WAITING]),
        (searches([1, 2, 3], [DONE, MERGED, WAITING]), [DONE, MERGED, WAITING]),
        (searches([1, 2, 3], [DONE, MERGED, WAITING], curvature=0.0), [DONE, MERGED, RUNNING]),
        (searches([1, 2, 3], [STUCK, MERGED, WAITING]), [STUCK, RUNNING, RUNNING]),
        (searches([1, 2, 3], [STUCK, UNUSED, UNUSED]), [STUCK, UNUSED, UNUSED]),
    ],
    ids=[
        *("follower merges", "one of equals goes on", "distance is in standard errors"),
        *("none follows a failure", "a clear minimum ends it", "a flat one calls the reserve"),
        *("a failure calls all", "but not the unused"),
    ],
)
def test_searches_give_way_and_are_called_up(given, expected):
    assert reviewed(given).tolist() == expected


@pytest.mark.parametrize(
    ("options", "costs", "second"),
    [
        ({"gain": 0.01, "steps": 9}, [1, 500], MERGED),
        ({"gain": 50.0, "steps": 9}, [1, 500], RUNNING),
        ({"gain": 0.01, "steps": 1}, [1, 500], RUNNING),
        ({"gain": 0.001, "curvature": 1e-5}, [1, 1.001], MERGED),
        ({"gain": 5.0, "curvature": 1e-5}, [1, 1.001], RUNNING),
    ],
    ids=["beaten", "may catch up", "too early to tell", "level on a plain", "still falling"],
)
def test_a_distant_search_gives_way_only_if_it_has_nothing_to_offer(options, costs, second):
    given = searches([*costs, np.inf], [RUNNING, RUNNING, UNUSED], **options)
    assert reviewed(given).tolist() == [RUNNING, second, UNUSED]


def test_polling_confirms_a_minimum_on_a_corner():
    def corner(v):
        return 30 * np.abs(v - [1, -2]).sum(), 30 * np.sign(v - [1, -2])

    found = minimum(corner, [0.3, 0.1], lambda _: 100 * np.eye(2), negligible=0.05)
    assert found.status == Status.CONVERGED
    assert found.poll.count > 0
    np.testing.assert_allclose(found.trial, [1, -2], atol=0.02)


def test_polling_descends_a_staircase_whose_slope_points_uphill():
    def stairs(v):
        steps = np.floor(20 * np.abs(v - 3))
        return np.sum(steps - 10 * (np.abs(v - 3) - steps / 20)), -10 * np.sign(v - 3)

    def ending(**rules):
        return minimum(stairs, [0.01, 0.02], lambda _: 100 * np.eye(2), negligible=0.05, **rules)

    assert ending().status == Status.CONVERGED
    np.testing.assert_allclose(ending().trial, 3, atol=0.05)
    assert ending(max_steps=int(ending().steps) - 2).status == Status.STEP_LIMIT


@pytest.mark.parametrize(("steps", "status"), [(2, Status.STEP_LIMIT), (9, Status.CONVERGED)])
def test_polling_confirms_the_end_of_a_ridge_at_the_step_limit(steps, status):
    def ridge(v):
        return 50 * np.exp(-v[0]), -50 * np.exp(-v)

    found = minimum(ridge, [0.0], lambda v: 50 * np.exp(-v[None]), negligible=0.05, max_steps=steps)
    assert found.status == status
