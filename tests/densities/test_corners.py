"""The implicit update of a user's log density that has corners."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import scorefilt_jax as sf
from scorefilt_jax import densities, solvers
from scorefilt_jax._backend.jaxprs import Closure
from scorefilt_jax._backend.smoothness import is_smooth
from tests.checks import differences


def check_loss(error, level):
    return error * (level - (error < 0))


def value_and_two_derivatives(function):
    """Of ``function(t, *row)`` in t at 0, for many rows."""

    def slope(t, *row):
        return function(t, *row), jax.jacrev(function)(t, *row)

    def all_three(t, *row):
        both, changes = jax.jvp(lambda t: slope(t, *row), (t,), (jnp.ones_like(t),))
        return *both, changes[1]

    return jax.jit(jax.vmap(all_three, (None, 0, 0)))


def stopped_on_corner(x, y):
    return np.abs(np.asarray(x) - y) < 1e-9


# The log density of a state and three arguments, the state's shape, and what is 0 on a corner.
CORNERS = {
    "check loss": (lambda x, a: -check_loss(a[0] - x, jax.nn.sigmoid(a[1])), (), None),
    "not at y": (
        lambda x, a: -jnp.abs(jnp.exp(a[0]) + a[1] ** 2 - jnp.exp(x)) - x**2 / 3,
        (),
        lambda x, a: np.exp(a[0]) + a[1] ** 2 - np.exp(x),
    ),
    "root of a square": (lambda x, a: -jnp.sqrt((a[0] - x) ** 2) * jnp.exp(a[1]), (), None),
    "cusp": (lambda x, a: -(jnp.abs(a[0] - x) ** (0.7 + jnp.tanh(a[1]) / 9)), (), None),
    "two curved corners": (
        lambda x, a: -jnp.abs(a[0] - x[0] - jnp.sin(x[1]) / 3) - check_loss(a[1] - x.sum(), 0.3),
        (2,),
        lambda x, a: a[1] - x.sum(axis=1),
    ),
    "cone": (
        lambda x, a: -2 * jnp.linalg.norm(a[:2] - x) * jnp.exp(a[2]),
        (2,),
        lambda x, a: a[0] - x[:, 0],
    ),
}


@pytest.mark.parametrize("case", CORNERS)
def test_two_derivatives_match_finite_differences_on_and_off_a_corner(case):
    log_density, shape, gap = CORNERS[case]
    rate = np.array([[1.5, 0.4], [0.4, 1.0]]) if shape else np.array(0.8)

    def update(t, numbers, direction):
        v = numbers + t * direction
        return solvers.proximal(log_density, v[:3], v[3:5] if shape else v[3], rate * jnp.exp(v[5]))

    rows = np.random.default_rng(0).normal(0, 0.6, (2, 60, 6))
    run = value_and_two_derivatives(update)
    (x, first, second), up, down = (jax.device_get(run(t, *rows)) for t in (0.0, 1e-5, -1e-5))
    gaps = gap(x, rows[0].T) if gap else x - rows[0, :, 0]
    assert 10 < stopped_on_corner(gaps, 0).sum() < 55
    np.testing.assert_allclose(first, (up[0] - down[0]) / 2e-5, 1e-6, 1e-6)
    np.testing.assert_allclose(second, (up[1] - down[1]) / 2e-5, 1e-4, 1e-4)


def test_a_least_absolute_regression_finds_the_maximum_of_its_dual():
    random = np.random.default_rng(1)
    design, ys = random.normal(size=(4, 3)), random.normal(size=(30, 4))

    def update(y):
        return solvers.proximal(lambda x, y: -jnp.abs(y - design @ x).sum(), y, jnp.zeros(3), 2.0)

    def dual(y):
        def cost(weights):
            return np.sum((weights @ design) ** 2) - weights @ y

        best = optimize.minimize(cost, np.zeros(4), bounds=[(-1, 1)] * 4, tol=1e-15)
        return 2 * best.x @ design

    np.testing.assert_allclose(jax.jit(jax.vmap(update))(ys), list(map(dual, ys)), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_an_update_that_stops_on_y_follows_y_in_any_units(dtype):
    def update(y, prediction, scale, rate):
        def log_density(x, y):
            return -jnp.maximum(y - x, x - y) / scale

        return solvers.proximal(log_density, y, prediction, rate * scale**2)

    far = 6.2e6 if dtype == np.float64 else 100.0
    rows = [(0.05, 0, 1, 1), (0, 0, 1, 1), (3, 3, 1, 1), (far + 0.05, far, 0.1, 1), (5, 0, 1, 1e9)]
    rows = np.array([*rows, (5e-11, 0, 1e-9, 1), (2, 0, 1, 1), (0, 0, 1, 0)], dtype)
    x, slopes = jax.jit(jax.vmap(jax.value_and_grad(update, (0, 1))))(*rows.T)
    assert x.dtype == dtype
    np.testing.assert_allclose(x[:6], rows[:6, 0], 1e-6, 1e-15)
    np.testing.assert_allclose(np.transpose(slopes), [[1, 0]] * 6 + [[0, 1]] * 2, atol=1e-6)


def test_an_update_that_stops_at_a_jump_has_no_derivative():
    def update(y):
        return solvers.proximal(lambda x, y: jnp.where(x < y, x - y, -jnp.inf), y, 0.0, 1.0)

    x, slopes = jax.jit(jax.vmap(jax.value_and_grad(update)))(np.array([0.5, 2.0]))
    np.testing.assert_allclose(x, [0.5, 1])
    np.testing.assert_array_equal(slopes, [np.nan, 0])


def test_a_missing_row_outside_the_support_leaves_the_gradient_alone():
    def log_density(y, centre, most):
        return jnp.where(y <= most, -jnp.abs(y - centre), -jnp.inf)

    def total(rate):
        density = densities.Custom(log_density, {"centre": "real", "most": "real"})
        model = sf.ScoreFilter(density, None, 0.0, 1.0, rate)
        return sf.log_likelihood(model, [5, np.nan, 3], {"most": [9, 1, 9]})

    assert jax.jit(jax.grad(total))(0.5) == pytest.approx(1)


class Quantile(densities.Density):
    PARAMETERS = densities.AsymmetricLaplace.PARAMETERS

    def log_pdf(self, y, p):
        level = p.asymmetry**2 / (1 + p.asymmetry**2)
        width = p.scale * p.asymmetry / (1 + p.asymmetry**2)
        return jnp.log(level * (1 - level) / width) - check_loss(y - p.location, level) / width


@pytest.mark.parametrize("varying", ["location", ("location", "scale")])
def test_a_subclass_with_a_corner_filters_like_the_built_in_family(varying):
    y = np.random.default_rng(0).laplace(size=60)
    y[[0, 20, 59]] = 0.0, np.nan, np.nan

    def run(v, family):
        rate = v[1] * (np.array([1.0, 0.2]) if isinstance(varying, tuple) else 1.0)
        model = sf.ScoreFilter(family(varying, asymmetry=v[0]), None, 0.0, v[2], rate)
        result = model.filter(y * v[3])
        return jnp.sum(result.log_densities[1:]), result.filtered.reshape(60, -1)[:, 0]

    evaluate = jax.jit(jax.value_and_grad(run, has_aux=True), static_argnums=1)
    point = np.array([1.3, 0.8, 0.9, 1.0])
    ours, theirs = (evaluate(point, family) for family in (Quantile, densities.AsymmetricLaplace))
    assert 5 < stopped_on_corner(ours[0][1], y).sum() < 55
    for found, expected in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
        np.testing.assert_allclose(found, expected, 1e-8, 1e-10)


def test_a_custom_density_with_a_corner_has_its_hessian_through_a_filter():
    y = np.random.default_rng(0).laplace(size=40)

    def cost(v):
        density = densities.Custom(lambda y, q: -check_loss(y - q**3 - q, v[0]), {"q": "real"})
        return jnp.sum(sf.filter(sf.ScoreFilter(density, None, 0.1, v[1], v[2]), y).filtered ** 2)

    run = jax.jit(lambda v: (cost(v), jax.grad(cost)(v), jax.hessian(cost)(v)))
    point = np.array([0.7, 0.9, 0.5])
    for order in (0, 1):
        expected = differences(lambda v, order=order: run(v)[order], point)
        np.testing.assert_allclose(run(point)[order + 1], expected, 1e-6)


@pytest.mark.parametrize(
    ("function", "smooth"),
    [
        (lambda x, y: jax.scipy.stats.norm.logpdf(y, x, jnp.sqrt(1 + jnp.exp(x))), True),
        (lambda x, y: jnp.where(y > 0, y * x, 0) - jax.nn.softplus(x) * jnp.abs(y), True),
        (lambda x, y: jax.scipy.stats.logistic.logpdf(y, x), True),
        (lambda x, y: jnp.where(y > x, x, 2 * x), False),
        (lambda x, y: jax.nn.relu(x - y), False),
        (lambda x, y: ((jnp.exp(x) + y) ** 2) ** 0.5, False),
        (lambda x, y: jnp.exp(jnp.log((x - y) ** 2) / 2), False),
        (lambda x, y: x * x.astype(int), False),
        (lambda x, y: jax.lax.cond(y > 0, jnp.abs, jnp.sin, x), False),
    ],
)
def test_only_code_that_cannot_have_a_corner_is_taken_for_smooth(function, smooth):
    y = jnp.asarray(1.0)
    assert is_smooth(Closure(lambda x: function(x, y), y)) == smooth


def test_smooth_families_do_not_look_for_corners(monkeypatch):
    def trace(density):
        model = sf.ScoreFilter(density)
        jax.eval_shape(jax.grad(lambda model: model.log_likelihood(jnp.ones(3))), model)

    monkeypatch.setattr(solvers.implicit, "Corners", None)
    trace(densities.Custom(lambda y, m: -jnp.cosh(y - m), {"m": "real"}))
    monkeypatch.setattr(solvers.implicit, "is_smooth", None)
    trace(densities.Custom(lambda y, m: -(jnp.abs(y - m) ** 3), {"m": "real"}, is_smooth=True))
    trace(densities.ZeroInflated(densities.Poisson(link="softplus"), ("mean", "inflation")))
