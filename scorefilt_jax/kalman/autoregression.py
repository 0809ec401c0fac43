"""The stationary autoregression, with or without observation noise."""

from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.arrays import as_parameter
from scorefilt_jax._core.constraints import Constraint, Positive, Real, Stationary
from scorefilt_jax._core.model import SearchSpace, parameter
from scorefilt_jax._core.module import Converted, MaybeConverted
from scorefilt_jax.kalman.model import StateSpaceModel
from scorefilt_jax.kalman.starts import SQUARED_NORMAL_MEDIAN
from scorefilt_jax.kalman.structural import optional_parameter
from scorefilt_jax.kalman.system import System

HIGHEST_ORDER = 50


def _location_and_spread(y: Array) -> tuple[Array, Array]:
    """The median, and a robust standard deviation that ties do not bring to zero."""
    centre = jnp.nanmedian(y)
    squares = jnp.where(y == centre, jnp.nan, (y - centre) ** 2)
    return centre, jnp.sqrt(jnp.nanmedian(squares) / SQUARED_NORMAL_MEDIAN)


class Autoregression(StateSpaceModel):
    """A stationary AR(p) process with a mean, started from its stationary distribution.

        z[t] = coefficients[0] z[t-1] + ... + coefficients[p-1] z[t-p] + N(0, state_variance)
        y[t] = mean + z[t] + N(0, observation_variance)

    The state is (z[t], ..., z[t-p+1]). Fitting keeps the coefficients stationary.

    Args:
        order: p, from 1 to 50. By default, the number of coefficients, or 1.
        coefficients: (p,), zero by default.
        mean: That of y.
        state_variance: That of the innovations.
        observation_variance: If given, y is seen through noise, whose variance is a parameter.
    """

    order: int = eqx.field(static=True)
    coefficients: Converted = parameter(Stationary())
    mean: Converted = parameter(Real())
    state_variance: Converted = parameter(Positive())
    observation_variance: MaybeConverted = eqx.field(default=None, converter=optional_parameter)

    def __init__(
        self,
        order: int | None = None,
        coefficients: Any = None,
        mean: Any = 0.0,
        state_variance: Any = 1.0,
        observation_variance: Any = None,
    ) -> None:
        given = None if coefficients is None else as_parameter(coefficients).reshape(-1)
        if order is None:
            order = 1 if given is None else len(given)
        if not isinstance(order, int | np.integer) or not 1 <= order <= HIGHEST_ORDER:
            raise ValueError(
                f"order must be a whole number from 1 to {HIGHEST_ORDER}, not {order!r}"
            )
        if given is not None and len(given) != order:
            raise ValueError(f"order is {order}, but there are {len(given)} coefficients")
        self.order = int(order)
        self.coefficients = as_parameter(np.zeros(order)) if given is None else given
        self.mean, self.state_variance = mean, state_variance
        self.observation_variance = observation_variance

    def __check_init__(self) -> None:
        for name, value in self.parameters().items():
            if value.ndim and name != "coefficients":
                raise ValueError(f"{name} must be one number, but it is {value}")

    def constraints(self) -> dict[str, Constraint]:
        noisy = self.observation_variance is not None
        noise = {"observation_variance": Positive(closed=True)} if noisy else {}
        return super().constraints() | noise

    def prepare(self, y: Any, x: Any = None) -> tuple[Self, Any, Any]:
        if x is not None:
            raise ValueError(f"{self.describe()} takes no inputs x; see kalman.Regression")
        return super().prepare(y)

    def system(self, x: Any = None) -> System:
        first = as_parameter(np.eye(1, self.order))
        transition = first.T * self.coefficients + as_parameter(np.eye(self.order, k=-1))
        noise = first.T * first * self.state_variance
        return System(
            transition,
            noise,
            first,
            0.0 if self.observation_variance is None else self.observation_variance,
            observation_offset=self.mean,
            initial_covariance=linalg.stationary_covariance(transition, noise),
        )

    def break_directions(self, x: Any = None) -> Array:
        """A break is one huge innovation, which then dies away as any other does."""
        return as_parameter(np.eye(1, self.order)[:, :, None])

    def search_space(self, y: Array, x: Any) -> SearchSpace:
        units = Real(*_location_and_spread(jax.lax.stop_gradient(y)))
        return super().search_space(y, x) | {"mean": units}

    def starts(self, y: Array, x: Any, fixed: frozenset[str]) -> dict[str, Array]:
        """Yule-Walker estimates from clipped data, with three guesses at the share of noise."""
        centre, spread = _location_and_spread(y)
        clipped = jnp.nan_to_num(jnp.clip((jnp.ravel(y) - centre) / spread, -2.5, 2.5))
        lags = np.arange(self.order + 1)
        padded = jnp.pad(clipped, (0, self.order))
        products = jnp.stack([clipped @ padded[lag : lag + len(y)] for lag in lags])
        toeplitz = (products / products[0])[np.abs(lags[:, None] - lags)]
        # Noise beyond the least eigenvalue would leave no valid autocovariances for z.
        room = jnp.linalg.eigvalsh(toeplitz)[0]

        def start(share: Array) -> dict[str, Array]:
            signal = toeplitz - share * room * jnp.eye(len(lags))
            coefficients = linalg.solve_definite(signal[1:, 1:], signal[0, 1:])
            return {
                "coefficients": coefficients,
                "mean": centre,
                "state_variance": spread**2 * (signal[0, 0] - coefficients @ signal[0, 1:]),
                "observation_variance": spread**2 * share * room,
            }

        noisy = self.observation_variance is not None
        starts = jax.vmap(start)(jnp.array([0.5, 0.1, 0.9] if noisy else [0.0]))
        return {name: starts[name] for name in self.constraints()}

    def describe(self) -> str:
        return f"AR({self.order})" + ("" if self.observation_variance is None else " plus noise")
