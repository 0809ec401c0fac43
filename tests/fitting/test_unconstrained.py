"""The view of a model as free real numbers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import scorefilt_jax as sf
from scorefilt_jax import constraints, densities, kalman
from tests.checks import compilations, differences

RANDOM = np.random.default_rng(0)
COUNTS, PAIRS = RANDOM.poisson(3.0, 100), 1e3 * RANDOM.normal(size=(50, 2))
POISSON = sf.ScoreFilter(densities.Poisson(), mean=1.0)
MATRIX = np.array([[0.5, 0.1], [0.1, 0.4]])
SHARED = {"persistence": constraints.Shared(constraints.Interval(0, 1), "aab")}

# A model and the options of its view.
VIEWS = {
    "score": (sf.ScoreFilter(densities.StudentT(), leverage=0.1), {}),
    "scaled": (POISSON, {"y": COUNTS, "x": PAIRS.ravel()}),
    "matrices": (
        sf.ScoreFilter(densities.MultivariateNormal(2, correlation=0.3), None, 0, MATRIX, MATRIX),
        {"y": PAIRS},
    ),
    "shared": (
        sf.ScoreFilter(densities.Dirichlet(3, ("precision", "mean"))),
        {"constraints": SHARED},
    ),
    "shares": (sf.ScoreFilter(densities.Dirichlet(3, "precision")), {}),
    "bellman": (sf.bellman.BellmanFilter(densities.Poisson()), {}),
    "kalman": (kalman.DCRW(), {"fixed": "persistence"}),
    "online": (sf.robust.OnlineFilter(kalman.LocalLevel(), sf.robust.Mahalanobis(3.0)), {}),
}


def distinct_entries(model, names):
    """Each free number of the model once, chosen by the parameter's name."""
    pick = {
        "density.correlation": lambda value: value[1, 0],
        "density.mean": lambda value: value[:2],
        "learning_rate": lambda value: value[np.tril_indices(2)] if value.ndim == 2 else value,
        "persistence": lambda value: value[1:] if value.shape == (3,) else value,
    }
    values = jax.device_get(model.parameters())
    return np.concatenate([np.ravel(pick.get(name, np.ravel)(values[name])) for name in names])


@pytest.mark.parametrize("case", VIEWS)
def test_any_values_give_a_valid_model_with_the_jacobian_of_finite_differences(case):
    model, options = VIEWS[case]
    view = sf.unconstrained(model, **options)
    for name, value in model.parameters().items():
        np.testing.assert_allclose(view.model.parameters()[name], value, 1e-9, 1e-12)
    start, unravel = ravel_pytree(view)
    assert len(start) == len(distinct_entries(view.model, view.free))

    random = np.random.default_rng(1)
    for _ in range(5):
        moved = unravel(start + 4 * random.normal(size=len(start))).model
        sf.Model.__check_init__(moved)
        persistence = np.asarray(moved.parameters().get("persistence", 0.0))
        roots = np.linalg.eigvals(persistence) if persistence.ndim == 2 else persistence
        assert np.all(np.abs(roots) < 1)

    point = start + 0.3 * random.normal(size=len(start))
    slopes = differences(lambda v: distinct_entries(unravel(v).model, view.free), point)
    assert unravel(point).log_jacobian == pytest.approx(np.linalg.slogdet(slopes)[1], abs=1e-6)


def test_a_covariance_in_blocks_has_its_jacobian_up_to_a_constant():
    model = kalman.LinearGaussian(
        transition=MATRIX,
        state_covariance=np.diag([2.0, 3.0]),
        observation=np.eye(2),
        observation_covariance=np.diag([5.0, 0.0]),
    )
    assert sf.unconstrained(model).log_jacobian == pytest.approx(np.log(2 * 3 * 5))


def test_the_learning_rate_stops_where_the_update_could_jump():
    """The curvature in the odds of a zero goes down to −1/4."""
    density = densities.ZeroInflated(densities.Poisson(), varying="inflation")
    view = sf.unconstrained(sf.ScoreFilter(density), "density.mean")
    assert jax.tree.map(lambda free: free + 50, view).model.learning_rate == pytest.approx(4.0)


def test_adam_stays_inside_when_the_best_rate_is_zero_and_decay_spares_what_is_fixed():
    view = sf.unconstrained(POISSON, {"persistence": 0.9})
    optimizer = optax.adamw(0.3, weight_decay=1e-3)

    @jax.jit
    def step(view, memory):
        loss, slope = jax.value_and_grad(lambda view: -sf.log_likelihood(view.model, COUNTS))(view)
        updates, memory = optimizer.update(slope, memory, view)
        return optax.apply_updates(view, updates), memory, loss

    memory, losses = optimizer.init(view), []
    for _ in range(100):
        view, memory, loss = step(view, memory)
        losses.append(float(loss))
    assert np.isfinite(losses).all()
    assert losses[-1] < losses[0]
    assert 0 < view.model.learning_rate < 0.01
    assert view.model.persistence == 0.9


def test_with_data_the_free_values_have_no_units():
    def free(unit):
        model = sf.ScoreFilter(densities.Normal(variance=unit**2), None, unit, 0.9, unit**2)
        return sf.unconstrained(model, "variance", y=unit * COUNTS).free

    np.testing.assert_allclose(*(jax.tree.leaves(free(unit)) for unit in (1.0, 1e-7)))


def test_the_weights_of_a_network_are_leaves():
    network = eqx.nn.MLP(3, "scalar", 6, 1, key=jax.random.key(0))
    view = sf.unconstrained(sf.ScoreFilter(densities.Poisson(), learning_rate=network))
    assert ravel_pytree(view)[0].size == 3 + 31
    bias = jax.tree.map(lambda leaf: leaf + 1, view).model.learning_rate.module.layers[1].bias
    np.testing.assert_allclose(bias, network.layers[1].bias + 1)
    assert "n_weights=31" in repr(view)


def test_views_are_made_and_used_under_transformations():
    def moved(persistence, y):
        view = sf.unconstrained(POISSON, {"persistence": persistence}, y=y)
        model = jax.jit(lambda view: jax.tree.map(jnp.zeros_like, view).model)(view)
        return model.persistence**2 + model.mean

    ys = np.stack([COUNTS, 2.0 * COUNTS])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(moved)))(np.array([0.5, 0.7]), ys)
    np.testing.assert_allclose(values, np.square([0.5, 0.7]) + np.log(ys.mean(axis=1)))
    np.testing.assert_allclose(slopes, [1.0, 1.4])

    models = jax.vmap(lambda rate: POISSON.with_parameters({"learning_rate": rate}))(ys[:, 1] + 1)
    views = jax.jit(jax.vmap(sf.unconstrained))(models)
    np.testing.assert_allclose(jax.vmap(lambda v: v.model.learning_rate)(views), ys[:, 1] + 1)


def test_equal_views_share_compiled_code_and_different_ones_do_not_mix():
    persistence = jax.jit(lambda view: view.model.persistence)
    assert persistence(sf.unconstrained(POISSON, {"persistence": 0.5})) == 0.5
    with compilations() as compiled:
        persistence(sf.unconstrained(POISSON, {"persistence": 0.5}))
    assert not compiled
    assert persistence(sf.unconstrained(POISSON, {"persistence": 0.6})) == 0.6


def test_optimistix_finds_the_maximum_likelihood():
    optimistix = pytest.importorskip("optimistix")
    y, model = sf.io.nile()[1], kalman.LocalLevel(1e3, 1e4)

    def cost(view, y):
        return -sf.log_likelihood(view.model, y)

    found = optimistix.minimise(cost, optimistix.BFGS(1e-9, 1e-9), sf.unconstrained(model), y)
    # The estimates of Durbin and Koopman.
    np.testing.assert_allclose(list(found.value.model.parameters().values()), [1469.1, 15099], 1e-3)


def test_numpyro_samples_a_prior_that_is_stated_on_the_parameters():
    infer = pytest.importorskip("numpyro.infer")

    def potential(view):  # A flat persistence, and an exponential learning rate.
        return view.model.learning_rate - view.log_jacobian

    sampler = infer.MCMC(infer.NUTS(potential_fn=potential), num_warmup=300, num_samples=4000)
    sampler.progress_bar = False
    sampler.run(jax.random.key(0), init_params=sf.unconstrained(POISSON, "mean"))
    models = jax.vmap(lambda view: view.model)(sampler.get_samples())
    assert np.var(models.persistence) == pytest.approx(1 / 3, rel=0.1)
    assert np.mean(models.learning_rate) == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.unconstrained(POISSON.with_parameters({"persistence": 1})), "persistence is 1"),
        (lambda: sf.unconstrained(POISSON, "phi"), "no parameter is named 'phi'"),
        (lambda: sf.unconstrained(POISSON, x=COUNTS), "both or neither"),
        (lambda: sf.unconstrained(densities.Poisson()), "must be a model"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
