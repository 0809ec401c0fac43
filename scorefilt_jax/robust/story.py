"""What a robust fit makes of its series, as changes to a linear Gaussian system."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend.host import Numbers
from scorefilt_jax.kalman.system import System


def with_scales(system: System, factors: Array) -> System:
    """With its two noise covariances multiplied by the ``factors`` (n, 2)."""
    return system.replace(
        state_covariance=factors[:, 0, None, None] * system.state_covariance,
        observation_covariance=factors[:, 1, None, None] * system.observation_covariance,
        varying=system.varying | {"state_covariance", "observation_covariance"},
    )


def with_breaks(system: System, extra: Array) -> System:
    return system.replace(
        state_covariance=system.state_covariance + extra,
        varying=system.varying | {"state_covariance"},
    )


class Story(NamedTuple):
    """The fields of a ``RobustFit`` that have these names. Other estimators have only the first."""

    outliers: Numbers
    break_covariance: Numbers | None = None
    state_scale: Numbers | None = None
    observation_scale: Numbers | None = None

    @property
    def factors(self) -> Array:
        """(n, 2), on the two variances."""
        ones = jnp.ones(len(self.outliers))
        return jnp.stack([ones if scale is None else scale**2 for scale in self[2:]], axis=1)

    def system(self, plain: System) -> System:
        system = with_scales(plain, self.factors.astype(plain.transition.dtype))
        return (
            system if self.break_covariance is None else with_breaks(system, self.break_covariance)
        )
