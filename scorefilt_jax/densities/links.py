"""Links between a moving parameter and the state. Any constraint can serve as one."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr, ndtri

from scorefilt_jax._core.constraints import Constraint, Interval, Positive, Real
from scorefilt_jax._core.special import softplus


class Softplus(Constraint):
    """Positive numbers as log(1 + eˣ)."""

    def constrain(self, free: Array) -> Array:
        return softplus(free)

    def unconstrain(self, value: Array) -> Array:
        return value + jnp.log(-jnp.expm1(-value))

    def violation(self, value: np.ndarray) -> str | None:
        return Positive().violation(value)


class Probit(Constraint):
    """Probabilities as the standard normal distribution function."""

    def constrain(self, free: Array) -> Array:
        return ndtr(free)

    def unconstrain(self, value: Array) -> Array:
        return ndtri(value)

    def violation(self, value: np.ndarray) -> str | None:
        return Interval().violation(value)


LINKS: dict[str, Constraint] = {
    "identity": Real(),
    "log": Positive(),
    "logit": Interval(),
    "softplus": Softplus(),
    "probit": Probit(),
}
