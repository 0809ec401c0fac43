"""The DCRW log-likelihood and its gradient, against statsmodels and dynamax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.tsa.statespace.mlemodel import MLEModel

import scorefilt_jax as sf
from benchmarks.harness import print_table, side_by_side

THETA = np.array([0.8, 0.1, 0.1, 0.4, 0.4])


class StatsmodelsDCRW(MLEModel):
    """The same model, with a diffuse first position approximated as statsmodels does."""

    def __init__(self, y: np.ndarray) -> None:
        super().__init__(y, k_states=4, k_posdef=2, initialization="approximate_diffuse")
        self["design"] = np.eye(2, 4)
        self["selection"] = np.eye(4, 2)

    @property
    def start_params(self) -> np.ndarray:
        steps = np.nanvar(np.diff(self.endog, axis=0), axis=0)
        return np.array([0.5, *steps / 3, *steps / 3])

    def transform_params(self, free: np.ndarray) -> np.ndarray:
        return np.array([1 / (1 + np.exp(-free[0])), *np.exp(free[1:])])

    def untransform_params(self, theta: np.ndarray) -> np.ndarray:
        return np.log([theta[0] / (1 - theta[0]), *theta[1:]])

    def update(self, theta: np.ndarray, **options: Any) -> None:
        theta = super().update(theta, **options)
        self["transition"] = np.kron([[1 + theta[0], -theta[0]], [1, 0]], np.eye(2))
        self["state_cov"] = np.diag(theta[1:3])
        self["obs_cov"] = np.diag(theta[3:])


def dynamax_gradient(y: np.ndarray) -> Callable[..., Any]:
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    def log_likelihood(model: sf.kalman.DCRW) -> jax.Array:
        system = model.system()
        parameters = make_lgssm_params(
            jnp.zeros(4),
            1e6 * jnp.eye(4),
            system.transition,
            system.state_covariance,
            system.observation,
            system.observation_covariance,
        )
        return lgssm_filter(parameters, jnp.asarray(y)).marginal_loglik

    return jax.jit(jax.value_and_grad(log_likelihood))


def main() -> None:
    model = sf.kalman.DCRW(THETA[0], THETA[1:3], THETA[3:])
    y = np.asarray(sf.simulate(model, 1000, key=0).y)
    ours = jax.jit(jax.value_and_grad(lambda m: sf.filter(m, y).log_likelihood))
    peer, dynamax = StatsmodelsDCRW(y), dynamax_gradient(y)
    timings = side_by_side(lambda: ours(model), lambda: peer.score(THETA), lambda: dynamax(model))
    print_table(
        "DCRW log-likelihood and gradient, T = 1000",
        ["implementation", "warm (ms)", "times ours", "target", "compile (s)"],
        [
            [name, 1e3 * timing.warm, timing.warm / timings[0].warm, target, timing.compile]
            for name, target, timing in zip(
                ["scorefilt_jax", "statsmodels score", "dynamax"],
                ["", "at least 5", "at least 15"],
                timings,
                strict=True,
            )
        ],
    )


if __name__ == "__main__":
    main()
