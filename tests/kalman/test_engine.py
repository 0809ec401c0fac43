import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from statsmodels.tsa.statespace.initialization import Initialization
from statsmodels.tsa.statespace.mlemodel import MLEModel

import scorefilt_jax as sf
from scorefilt_jax.kalman import LinearGaussian, Matrices, passes

N, M, P = 30, 3, 2


def random_case(seed):
    """Every matrix varies, the state noise is singular, and two of three states are diffuse."""
    rng = np.random.default_rng(seed)
    loading, error = rng.normal(size=(N, M, M - 1)), rng.normal(size=(N, P, P))
    matrices = {
        "transition": 0.7 * np.eye(M) + 0.2 * rng.normal(size=(N, M, M)),
        "state_offset": rng.normal(size=(N, M)),
        "state_covariance": loading @ loading.mT,
        "observation": rng.normal(size=(N, P, M)),
        "observation_offset": rng.normal(size=(N, P)),
        "observation_covariance": error @ error.mT + 0.1 * np.eye(P),
        "initial_covariance": np.diag([0.0, 0.0, 2.0]),
        "diffuse": np.eye(M, 2),
    }
    y = 3 * rng.normal(size=(N, P))
    y[rng.random((N, P)) < 0.2] = np.nan
    y[[seed % 2, 10, 11, -1]] = np.nan
    return matrices, y


def peer_smoother(matrices, y):
    peer = MLEModel(y, k_states=M)
    names = "transition", "state_intercept", "state_cov", "design", "obs_intercept", "obs_cov"
    for index, (theirs, ours) in enumerate(zip(names, Matrices._fields, strict=True)):
        rows = np.roll(matrices[ours], -1, axis=0) if index < 3 else matrices[ours]
        peer[theirs] = np.moveaxis(rows, 0, -1).copy(order="F")
    peer["selection"] = np.eye(M)
    start = Initialization(M)
    start.set((0, 2), "diffuse")
    start.set(2, "known", stationary_cov=[[2.0]])
    peer.ssm.initialization = start
    return peer.ssm.smooth()


def dense_smoother(matrices, y):
    """Generalised least squares on the whole series at once."""
    mean, noise = np.zeros((N, M)), np.zeros((N * M, N * M))
    spread = np.zeros((N, M, N * M))
    for t in range(N):
        block = slice(t * M, (t + 1) * M)
        noise[block, block] = matrices["state_covariance"][t] if t else np.diag([0, 0, 2.0])
        if t:
            mean[t] = matrices["transition"][t] @ mean[t - 1] + matrices["state_offset"][t]
            spread[t] = matrices["transition"][t] @ spread[t - 1]
        spread[t, :, block] = np.eye(M)
    seen = ~np.isnan(y.ravel())
    design = (matrices["observation"] @ spread).reshape(N * P, -1)[seen]
    errors = np.zeros((N, P, N, P))
    errors[range(N), :, range(N)] = matrices["observation_covariance"]
    precision = np.linalg.inv(design @ noise @ design.T + errors.reshape(N * P, -1)[seen][:, seen])
    cross = spread @ noise @ design.T
    left = spread[:, :, :2] - cross @ precision @ design[:, :2]
    start = np.linalg.inv(design[:, :2].T @ precision @ design[:, :2])
    signal = (matrices["observation"] @ mean[..., None])[..., 0] + matrices["observation_offset"]
    weighted = precision @ (y - signal).ravel()[seen]
    return (
        mean + cross @ weighted + left @ start @ design[:, :2].T @ weighted,
        spread @ noise @ spread.mT - cross @ precision @ cross.mT + left @ start @ left.mT,
    )


@pytest.mark.filterwarnings("ignore:The univariate filtering")
@pytest.mark.parametrize("seed", range(4))
def test_filter_and_smoother_match_statsmodels(seed):
    matrices, y = random_case(seed)
    model = LinearGaussian(**matrices, varying=Matrices._fields)
    ours, smoothed, peer = sf.filter(model, y), sf.smooth(model, y), peer_smoother(matrices, y)
    close = {"rtol": 1e-8, "atol": 1e-8}
    for value in (ours.log_likelihood, np.sum(ours.log_densities), smoothed.log_likelihood):
        np.testing.assert_allclose(value, peer.llf, rtol=0, atol=1e-8)
    settled = slice(peer.nobs_diffuse, None)
    assert not np.any(ours.diffuse[settled]) and ours.diffuse[0]
    np.testing.assert_allclose(ours.filtered[settled], peer.filtered_state.T[settled], **close)
    np.testing.assert_allclose(
        ours.predicted[settled], peer.predicted_state.T[:-1][settled], **close
    )
    np.testing.assert_allclose(
        ours.filtered_covariance[settled], peer.filtered_state_cov.T[settled], **close
    )
    np.testing.assert_allclose(smoothed.smoothed[settled], peer.smoothed_state.T[settled], **close)
    np.testing.assert_allclose(
        smoothed.covariance[settled], peer.smoothed_state_cov.T[settled], **close
    )
    # When the transition varies, statsmodels' smoother departs from this in the diffuse rows.
    mean, covariance = dense_smoother(matrices, y)
    np.testing.assert_allclose(smoothed.smoothed, mean, **close)
    np.testing.assert_allclose(smoothed.covariance, covariance, **close)


def test_gradient_in_every_matrix_and_the_data_matches_finite_differences():
    matrices, y = random_case(0)
    flat, unflatten = ravel_pytree((matrices | {"initial_mean": np.ones(M)}, np.nan_to_num(y)))

    @jax.jit
    @jax.value_and_grad
    def objective(flat):
        values, data = unflatten(flat)
        values |= {n: (v + v.mT) / 2 for n, v in values.items() if n.endswith("covariance")}
        model = LinearGaussian(**values, varying=Matrices._fields, starts_before=True)
        return sf.log_likelihood(model, jnp.where(np.isnan(y), jnp.nan, data))

    flat, gradient = np.asarray(flat), np.asarray(objective(flat)[1])
    for move in np.random.default_rng(1).normal(size=(8, len(flat))):
        slope = (objective(flat + 1e-6 * move)[0] - objective(flat - 1e-6 * move)[0]) / 2e-6
        np.testing.assert_allclose(gradient @ move, slope, rtol=1e-6)


def test_gradient_and_hessian_of_a_track_match_finite_differences():
    y = np.cumsum(np.random.default_rng(0).normal(size=(N, 2)), axis=0) + 6.2e6
    y[0], y[5, 1] = np.nan, np.nan

    def value(theta):
        return sf.log_likelihood(sf.kalman.DCRW(theta[0], theta[1:3], theta[3:]), y)

    both = jax.jit(jax.value_and_grad(value))
    theta = np.array([0.7, 0.2, 0.3, 0.5, 0.4])
    up, down = ([both(theta + move) for move in sign * 1e-5 * np.eye(5)] for sign in (1, -1))
    for order, exact in enumerate([both(theta)[1], jax.jit(jax.hessian(value))(theta)]):
        slopes = np.array([np.subtract(a[order], b[order]) for a, b in zip(up, down, strict=True)])
        np.testing.assert_allclose(exact, slopes / 2e-5, rtol=1e-6, atol=1e-6)


def test_the_parallel_path_equals_the_loop():
    matrices, y = random_case(2)
    short = {name: value[:7] if len(value) == N else value for name, value in matrices.items()}
    short["transition"] = short["transition"][0]
    system = sf.kalman.System(**short, varying=Matrices._fields[1:])
    run = jax.jit(lambda system: passes.sweep(system.looking_ahead(), y[:7]))
    looped = run(system)
    with sf.kalman.parallel_in_time():
        assert "scan[" not in str(run.trace(system).jaxpr)
        scanned = run(system)
    for ours, theirs in zip(jax.tree.leaves(scanned), jax.tree.leaves(looped), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-9)
