import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import scorefilt_jax as sf
from scorefilt_jax.kalman import DCRW, LinearGaussian, LocalLevel, System

NILE = sm.datasets.nile.load_pandas().data["volume"].to_numpy()
TRACK = DCRW(0.8, (0.1, 0.2), (0.4, 0.3))


def regression(parameters, x):
    return System(
        np.eye(2),
        parameters["drift"] ** 2 * np.diag([1.0, 0.0]),
        jnp.stack([jnp.ones_like(x), x], axis=1)[:, None],
        parameters["noise"] ** 2,
        varying="observation",
    )


def regression_model(drift=1.0, noise=1.0):
    positive = sf.constraints.Positive()
    values = {"drift": drift, "noise": noise}
    return LinearGaussian(regression, values, dict.fromkeys(values, positive))


@pytest.mark.parametrize("noise", [15099.0, 0.0])
def test_local_level_matches_statsmodels_and_keeps_the_index(noise):
    y = pd.Series(NILE, index=range(1871, 1971)).mask(np.isin(range(100), [0, 40, 41]))
    peer = sm.tsa.UnobservedComponents(y.to_numpy(), "llevel", use_exact_diffuse=True)
    peer, model = peer.smooth([noise, 1469.1]), LocalLevel(1469.1, noise)
    ours = sf.smooth(model, y)
    assert ours.fitted.index.equals(y.index)
    np.testing.assert_allclose(ours.log_likelihood, peer.llf, rtol=0, atol=1e-8)
    np.testing.assert_allclose(ours.fitted, peer.smoothed_state[0], rtol=0, atol=1e-8)
    np.testing.assert_allclose(ours.covariance[:, 0, 0], peer.smoothed_state_cov[0, 0], atol=1e-8)


def test_a_regressor_in_huge_units_only_rescales_its_coefficient():
    x = np.random.default_rng(0).normal(size=100) + 3
    plain, huge = (sf.filter(regression_model(30.0, 120.0), NILE, x * unit) for unit in (1, 1e12))
    np.testing.assert_allclose(huge.filtered[2:] * np.array([1, 1e12]), plain.filtered[2:], 1e-9)
    for value in (huge.log_likelihood, huge.log_densities.sum()):
        np.testing.assert_allclose(value + np.log(1e12), plain.log_likelihood, rtol=0, atol=1e-8)


def test_public_steps_continue_a_filtered_series():
    y = np.asarray(sf.simulate(TRACK, 30, key=0).y)
    whole, matrices = sf.filter(TRACK, y), TRACK.system().at(0)
    before = sf.kalman.State(whole.filtered[-2], whole.filtered_covariance[-2], whole.last.diffuse)
    step = jax.jit(
        lambda state: sf.kalman.update(sf.kalman.predict(state, matrices), y[-1], matrices)
    )
    state, log_density = step(before)
    np.testing.assert_allclose(state.mean, whole.last.mean)
    np.testing.assert_allclose(log_density, whole.log_densities[-1])


def test_simulated_tracks_have_standard_normal_innovations_wherever_the_origin_is():
    y = np.asarray(sf.simulate(TRACK, 5000, key=1).y)
    near, far = sf.filter(TRACK, y), sf.filter(TRACK, y + 6.2e6)
    spread = np.sqrt(np.diagonal(near.forecast_covariance, axis1=1, axis2=2))
    np.testing.assert_allclose(np.std(((y - near.forecasts) / spread)[1:], axis=0), 1, atol=0.04)
    np.testing.assert_allclose(far.log_likelihood, near.log_likelihood, rtol=0, atol=1e-6)


def test_a_wide_batch_of_gradients_equals_single_ones():
    models = jax.vmap(LocalLevel)(np.linspace(1e2, 1e4, 5000), np.full(5000, 15099.0))
    slope = jax.grad(lambda model: sf.filter(model, NILE).log_likelihood)
    moved = (sf.log_likelihood(LocalLevel(1e2 + h, 15099.0), NILE) for h in (1e-3, -1e-3))
    batch = jax.jit(jax.vmap(slope))(models)
    np.testing.assert_allclose(batch.state_variance[0], np.subtract(*moved) / 2e-3, rtol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sf.filter(DCRW(), NILE), "2 columns"),
        (lambda: sf.filter(LocalLevel(), NILE, NILE), "takes no inputs"),
        (lambda: sf.filter(LocalLevel((1, 2, 3)), np.ones((9, 2))), "one number or 2"),
        (lambda: DCRW(persistence=1.0), "initial_mean"),
        (lambda: DCRW(state_variance=(-1, 1)), "at least 0"),
        (lambda: System(np.eye(2), np.eye(2), np.ones((9, 1, 2)), 1.0), "name it in varying"),
        (lambda: System(1.0, 1.0, 1.0, 1.0, varying="diffuse"), "cannot vary"),
        (lambda: LinearGaussian(regression, {"a": 1.0}, {"b": None}), "constraints names b"),
        (
            lambda: LinearGaussian(
                transition=1, state_covariance=-1, observation=1, observation_covariance=1
            ),
            "semi-definite",
        ),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_given_matrices_and_a_function_reach_the_known_optimum_in_any_units():
    given = LinearGaussian(
        transition=np.eye(2),
        state_covariance=np.diag([1.0, 0.0]),
        observation=[[1.0, 0.0]],
        observation_covariance=1.0,
        diffuse=[[1.0], [0.0]],
    )
    for unit in (1.0, 1e-7):
        values = sf.fit(given, NILE * unit).model.parameters()
        np.testing.assert_allclose(
            values["state_covariance"] / unit**2, [[1469.2, 0], [0, 0]], 1e-3
        )
        np.testing.assert_allclose(values["observation_covariance"] / unit**2, 15098.5, 1e-3)
    x = np.random.default_rng(0).normal(size=100) + 3
    fit = sf.fit(regression_model(), NILE * 1e6, x)
    peer = sm.tsa.UnobservedComponents(
        NILE, "llevel", exog=x, mle_regression=False, use_exact_diffuse=True
    ).fit(disp=False, method="nm", maxiter=500)
    ours = np.array([fit.parameters["noise"], fit.parameters["drift"]]) / 1e6
    np.testing.assert_allclose(ours**2, peer.params, rtol=2e-3)
