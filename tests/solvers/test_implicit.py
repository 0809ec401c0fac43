import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, wrightomega

from scorefilt_jax import densities, solvers
from scorefilt_jax.solvers import closed_forms


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_wright_omega_matches_scipy_over_the_whole_range(dtype):
    layout = np.finfo(dtype)
    pieces = np.linspace(-700, 50, 5000), np.linspace(-10, 200, 21_001)
    z = np.concatenate([*pieces, np.geomspace(50, float(layout.max) / 10, 5000)]).astype(dtype)
    found = jax.jit(closed_forms.log_wright_omega)(z)
    assert found.dtype == dtype
    tolerance = 10 * layout.eps
    np.testing.assert_allclose(found, np.log(wrightomega(z.astype(float))), tolerance, tolerance)


def test_the_poisson_update_keeps_its_digits_at_any_rate():
    def exact(*given):
        with decimal.localcontext(prec=60):
            y, prediction, rate = map(decimal.Decimal, given)
            x = max(prediction, (y + 1).ln())
            for _ in range(60):
                x -= (x - prediction - rate * (y - x.exp())) / (1 + rate * x.exp())
            return float(x)

    grid = np.meshgrid([0.0, 3.0, 1e6], [-2.0, 14.0], np.geomspace(1e-15, 1e9, 9))
    y, prediction, rate = map(np.ravel, grid)
    found = jax.jit(jax.vmap(densities.Poisson().implicit_update))(y, prediction, rate)
    np.testing.assert_allclose(found, list(map(exact, y, prediction, rate)), 0, 2e-14)


def test_logistic_root_recovers_planted_roots():
    random = np.random.default_rng(0)
    rate, root = 10 ** random.uniform(-6, 3, 5000), 5 * random.normal(size=5000)
    found = jax.jit(closed_forms.logistic_score_root)(root + rate * expit(root), rate, 0, 1, 0.0)
    np.testing.assert_allclose(found, root, atol=1e-11)


def test_logistic_root_holds_at_tiny_and_huge_rates():
    rate, root = np.meshgrid(np.geomspace(1e-300, 1e100, 801), np.linspace(-40, 1, 411))
    found = jax.jit(closed_forms.logistic_score_root)(root + rate * expit(root), rate, 0, 1, 0.0)
    np.testing.assert_allclose(found, root, 0, 1e-13)


def test_closed_forms_take_plain_numbers_and_keep_the_precision_of_arrays():
    update = densities.Bernoulli().implicit_update
    root = float(update(1.0, 0.3, 0.5))
    assert root == pytest.approx(0.3 + 0.5 * (1 - expit(root)), abs=1e-13)
    single = jax.jit(lambda *given: update(*given))(jnp.float32(1), jnp.float32(0.3), 0.5)
    assert single.dtype == jnp.float32
    assert float(single) == pytest.approx(root, abs=1e-6)


def test_student_t_location_takes_the_higher_peak():
    solve = jax.jit(jax.vmap(closed_forms.student_t_location, (0, None, 0, None, None)))
    random = np.random.default_rng(1)
    y = np.append([19.0, 22.0], 30 * random.normal(size=200))
    rate = np.append([20.0, 20.0], 10 ** random.uniform(-1, 3, 200))
    found = np.asarray(solve(y, 0.0, rate, 1.0, 3.0))

    def objective(x):
        return -2 * np.log1p((y - x) ** 2 / 3) - x**2 / (2 * rate)

    assert found[:2] == pytest.approx([18.158238, 4.536311], abs=1e-6)
    assert np.all(
        objective(found) >= objective(np.linspace(0, 1, 4001)[:, None] * y).max(0) - 1e-12
    )
    np.testing.assert_allclose(found, rate * 4 * (y - found) / (3 + (y - found) ** 2), 1e-9)


def test_bracketed_newton_survives_overshoot_and_overflow():
    random = np.random.default_rng(2)
    y = np.floor(10 ** random.uniform(-1, 7, 500))
    prediction, rate = random.uniform(-30, 30, 500), 10 ** random.uniform(-6, 3, 500)

    def solve(y, prediction, rate):
        return solvers.proximal(lambda x, y: y * x - jnp.exp(x), y, prediction, rate)

    log_omega = np.log(wrightomega(np.log(rate) + prediction + rate * y).clip(1e-300))
    found = jax.jit(jax.vmap(solve))(y, prediction, rate)
    np.testing.assert_allclose(found, log_omega - np.log(rate), 1e-10, 1e-10)


def test_damped_newton_solves_poisson_regressions_with_large_counts():
    random = np.random.default_rng(3)
    designs, counts = (
        random.normal(size=(200, 2, 3)),
        np.floor(10 ** random.uniform(0, 4, (200, 2))),
    )
    rate = np.array([[1.0, 0.3, 0.0], [0.3, 0.5, 0.1], [0.0, 0.1, 2.0]])

    def log_density(x, given):
        return jnp.sum(given[1] * (given[0] @ x) - jnp.exp(given[0] @ x))

    solve = jax.vmap(lambda *given: solvers.proximal(log_density, given, jnp.zeros(3), rate))
    x = np.asarray(jax.jit(solve)(designs, counts))
    scores = np.einsum("nij,ni->nj", designs, counts - np.exp(np.einsum("nij,nj->ni", designs, x)))
    np.testing.assert_allclose(x, scores @ rate, atol=1e-7)


def test_fixed_point_has_exact_third_derivatives_inside_a_scan():
    def cube_root(a):
        def step(carry, _):
            return solvers.fixed_point(lambda x, a: x + a - x**3, carry, jnp.cbrt(carry)), None

        return jax.lax.scan(step, a, length=2)[0]

    third = jax.jit(jax.jacfwd(jax.grad(jax.grad(cube_root))))(2.0)
    assert third == pytest.approx((1 / 9) * (-8 / 9) * (-17 / 9) * 2 ** (1 / 9 - 3), rel=1e-10)
