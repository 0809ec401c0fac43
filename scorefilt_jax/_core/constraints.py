"""Smooth one-to-one maps between a parameter's domain and unconstrained real numbers."""

import abc
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.module import Module
from scorefilt_jax._core.special import softplus

__all__ = [
    "Constraint",
    "Interval",
    "Positive",
    "PositiveDefinite",
    "Real",
    "Shared",
    "Simplex",
    "Stable",
]


class Constraint(Module):
    """The domain of a parameter. Optimisers move the free value; models hold the natural one."""

    @abc.abstractmethod
    def constrain(self, free: Array) -> Array:
        """The natural value of a free one."""

    @abc.abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """The free value of a natural one; not finite outside the domain's interior."""

    @abc.abstractmethod
    def violation(self, value: np.ndarray) -> str | None:
        """What a concrete value should have been, or ``None`` if a model may hold it."""

    def at_fold(self, free: Array) -> Array:
        """Which free values lie where the map turns back at a bound, if it does."""
        return jnp.zeros(free.shape, bool)

    def bends(self, free: Array) -> Array:
        """The map's second derivative over its first, where that matters to a search."""
        return jnp.zeros_like(free)

    def distinct(self, value: Array) -> Array:
        """The entries of a natural value that decide the others."""
        return jnp.ravel(value)

    def log_jacobian(self, free: Array) -> Array:
        """log |det| of the map from a free value to the ``distinct`` entries of the natural one."""
        slopes = jax.jacfwd(lambda free: self.distinct(self.constrain(free)))(free)
        slopes = slopes.reshape(len(slopes), free.size)
        if len(slopes) > free.size:  # The volume on the surface where the values lie.
            slopes = jnp.linalg.qr(slopes)[1]
        return jnp.linalg.slogdet(slopes)[1]


class Real(Constraint):
    """Any real number. ``centre`` and ``scale`` carry its units, so the free value has none."""

    centre: Any = 0.0
    scale: Any = 1.0

    def constrain(self, free: Array) -> Array:
        return self.centre + self.scale * free

    def unconstrain(self, value: Array) -> Array:
        return (value - self.centre) / self.scale

    def log_jacobian(self, free: Array) -> Array:
        return jnp.sum(jnp.broadcast_to(jnp.log(jnp.abs(self.scale)), free.shape))

    def violation(self, value: np.ndarray) -> str | None:
        return None if np.isfinite(value).all() else "finite"


class Positive(Constraint):
    """Numbers above ``lower``. With ``closed``, a model may also hold ``lower`` itself."""

    lower: Any = 0.0
    closed: bool = eqx.field(default=False, static=True)

    def constrain(self, free: Array) -> Array:
        return self.lower + jnp.exp(free)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value - self.lower)

    def log_jacobian(self, free: Array) -> Array:
        return jnp.sum(free)

    def violation(self, value: np.ndarray) -> str | None:
        above = value >= self.lower if self.closed else value > self.lower
        if np.all(above & np.isfinite(value)):
            return None
        return f"finite and {'at least' if self.closed else 'above'} {self.lower}"


class Interval(Constraint):
    """Numbers between two ends. With ``closed``, a model may also hold the ends."""

    lower: Any = 0.0
    upper: Any = 1.0
    closed: bool = eqx.field(default=False, static=True)

    def __check_init__(self) -> None:
        ends = self.lower, self.upper
        if not is_traced(ends) and np.any(np.greater(*ends)):
            raise ValueError(
                f"an interval's lower end comes first, but it is {ends[0]} to {ends[1]}"
            )

    def constrain(self, free: Array) -> Array:
        return self.lower + (self.upper - self.lower) * jax.nn.sigmoid(free)

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value - self.lower) - jnp.log(self.upper - value)

    def log_jacobian(self, free: Array) -> Array:
        return jnp.sum(jnp.log(self.upper - self.lower) + free - 2 * softplus(free))

    def violation(self, value: np.ndarray) -> str | None:
        inside = (value > self.lower) & (value < self.upper)
        if self.closed:
            inside |= (value == self.lower) | (value == self.upper)
        if np.all(inside):
            return None
        return f"{'' if self.closed else 'strictly '}between {self.lower} and {self.upper}"


class Folded(Constraint):
    """Numbers from 0 to below 1, for a maximum that often lies at 0.

    The map turns back there, so a search meets a smooth maximum and not an endless slope.
    """

    def constrain(self, free: Array) -> Array:
        return jnp.tanh(free / 4) ** 2

    def unconstrain(self, value: Array) -> Array:
        return 4 * jnp.arctanh(jnp.sqrt(value))

    def at_fold(self, free: Array) -> Array:
        return jnp.abs(free) < 0.005

    def violation(self, value: np.ndarray) -> str | None:
        return Interval(closed=True).violation(value)


class FoldedVariance(Constraint):
    """Numbers from 0, which go by their log above ``scale`` and by their square root below it.

    As with ``Folded``, a maximum at 0 is then a smooth one.
    """

    scale: Any = 1.0

    def constrain(self, free: Array) -> Array:
        return self.scale * jnp.sinh(free / 2) ** 2

    def unconstrain(self, value: Array) -> Array:
        # A search could never leave the fold itself.
        return 2 * jnp.arcsinh(jnp.sqrt(jnp.maximum(value / self.scale, 1e-4)))

    def at_fold(self, free: Array) -> Array:
        return jnp.abs(free) < 0.001

    def bends(self, free: Array) -> Array:
        return 1 / jnp.tanh(free)

    def violation(self, value: np.ndarray) -> str | None:
        return Positive(closed=True).violation(value)


class Shared(Constraint):
    """Vectors whose entries are equal within each group, so that a fit finds one value a group.

    Args:
        constraint: The domain of each entry, such as ``Interval(0, 1)``.
        groups: A label for each entry. ``density.coordinates()`` groups a state by parameter.
    """

    constraint: Constraint
    groups: tuple[Hashable, ...] = eqx.field(static=True, converter=tuple)

    def _members(self) -> np.ndarray:
        """A row for each group, marking its entries."""
        labels = dict.fromkeys(self.groups)
        return np.array([[group == label for group in self.groups] for label in labels])

    def constrain(self, free: Array) -> Array:
        return self.constraint.constrain(free[self._members().argmax(axis=0)])

    def unconstrain(self, value: Array) -> Array:
        if value.shape != (len(self.groups),):
            raise ValueError(
                f"Shared has {len(self.groups)} labels, so it needs a vector of that length, "
                f"but the parameter has shape {value.shape}"
            )
        members, free = self._members(), self.constraint.unconstrain(value)
        return jnp.mean(jnp.broadcast_to(free, members.shape), axis=1, where=members)

    def distinct(self, value: Array) -> Array:
        return value[self._members().argmax(axis=1)]

    def violation(self, value: np.ndarray) -> str | None:
        if any(np.ptp(value[members]) > 0 for members in self._members()):
            return "equal within each group"
        return self.constraint.violation(value)


class Simplex(Constraint):
    """Positive vectors that sum to one; the free values are log ratios to the last entry."""

    def constrain(self, free: Array) -> Array:
        return jax.nn.softmax(jnp.append(free, 0.0))

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value[:-1]) - jnp.log(value[-1])

    def distinct(self, value: Array) -> Array:
        return value[:-1]

    def violation(self, value: np.ndarray) -> str | None:
        valid = np.all(value > 0) and np.isclose(value.sum(), 1)
        return None if valid else "positive numbers that sum to 1"


class PositiveDefinite(Constraint):
    """Symmetric positive definite matrices. With ``closed``, a model may hold a singular one.

    The free values are the log variances, then the rows of a unit-diagonal triangular factor
    of the correlations, so a change of units only shifts the log variances.
    """

    closed: bool = eqx.field(default=False, static=True)

    def constrain(self, free: Array) -> Array:
        size = int(np.sqrt(2 * len(free)))
        factor = jnp.eye(size, dtype=free.dtype) + linalg.from_below_diagonal(free[size:], size)
        factor *= (jnp.exp(free[:size] / 2) / jnp.sqrt(jnp.sum(factor**2, axis=1)))[:, None]
        return linalg.matmul(factor, factor.T)

    def unconstrain(self, value: Array) -> Array:
        factor = linalg.cholesky(value)
        factor /= linalg.diagonal(factor)[:, None]
        below = linalg.below_diagonal(factor)
        return jnp.concatenate([jnp.log(linalg.diagonal(value)), below])

    def distinct(self, value: Array) -> Array:
        return jnp.concatenate([linalg.diagonal(value), linalg.below_diagonal(value)])

    def violation(self, value: np.ndarray) -> str | None:
        if value.ndim == 2 and len(value) == len(value.T) and np.isfinite(value).all():
            spread = np.sqrt(np.abs(np.diagonal(value)))
            spread[spread == 0] = 1.0
            unit = value / np.outer(spread, spread)
            slack = 100 * np.finfo(unit.dtype).eps
            smallest = np.linalg.eigvalsh(unit)[0]
            if np.allclose(unit, unit.T) and smallest > (-slack if self.closed else 0):
                return None
        return f"a symmetric positive {'semi-' if self.closed else ''}definite matrix"


class Stationary(Constraint):
    """Coefficients of a stationary autoregression.

    They correspond one to one with partial autocorrelations in (-1, 1), by the Durbin-Levinson
    recursion. The free values are the inverse hyperbolic tangents of those.
    """

    def constrain(self, free: Array) -> Array:
        def longer(coefficients: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
            lag, partial = row
            earlier = coefficients - partial * _mirrored(coefficients, lag)
            return jnp.where(np.arange(len(free)) == lag, partial, earlier), None

        return _over_lags(longer, jnp.zeros_like(free), jnp.tanh(free))[0]

    def unconstrain(self, value: Array) -> Array:
        def shorter(coefficients: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            partial = coefficients[row[0]]
            earlier = coefficients + partial * _mirrored(coefficients, row[0])
            return earlier / (1 - partial**2), partial

        return jnp.arctanh(_over_lags(shorter, jnp.asarray(value), value, reverse=True)[1])

    def violation(self, value: np.ndarray) -> str | None:
        if value.ndim != 1 or not np.isfinite(value).all():
            return "a list of finite numbers"
        stationary = np.all(np.abs(np.roots(np.append(1.0, -value))) < 1)
        return None if stationary else "those of a stationary autoregression"


def _mirrored(coefficients: Array, count: Array) -> Array:
    """The first ``count`` in reverse order, then zeros."""
    padded = jnp.pad(coefficients[::-1], (0, len(coefficients)))
    return jax.lax.dynamic_slice_in_dim(padded, len(coefficients) - count, len(coefficients))


def _over_lags(step: Callable[..., Any], first: Array, rows: Array, reverse: bool = False) -> Any:
    """Written out, fifty lags would take gigabytes to compile."""
    lags = np.arange(len(rows), dtype=np.int32), rows
    return jax.lax.scan(step, first, lags, reverse=reverse, unroll=len(rows) <= linalg.SMALL)


class Invertible(Constraint):
    """Coefficients of a moving average. A model may hold any; a fit finds the invertible ones."""

    def constrain(self, free: Array) -> Array:
        return -Stationary().constrain(free)

    def unconstrain(self, value: Array) -> Array:
        return Stationary().unconstrain(-value)

    def violation(self, value: np.ndarray) -> str | None:
        return Real().violation(value)


class Stable(Constraint):
    """Square matrices with every eigenvalue inside the unit circle.

    A matrix is stable exactly when P = A P Aᵀ + I has a positive definite solution. The free
    value is B = A L, where P = L Lᵀ; then P = B Bᵀ + I, which gives A back for any B.
    ``scale`` holds the units of each coordinate of the state.
    """

    scale: Any = 1.0

    def _units(self, size: int) -> Array:
        scale = jnp.broadcast_to(self.scale, (size,))
        return scale[:, None] / scale[None, :]

    def constrain(self, free: Array) -> Array:
        identity = jnp.eye(len(free), dtype=free.dtype)
        factor = linalg.cholesky(linalg.matmul(free, free.T) + identity)
        return linalg.matmul(free, linalg.solve_lower(factor, identity)) * self._units(len(free))

    def unconstrain(self, value: Array) -> Array:
        value = value / self._units(len(value))
        stationary = linalg.stationary_covariance(value, jnp.eye(len(value), dtype=value.dtype))
        return linalg.matmul(value, linalg.cholesky(stationary))

    def violation(self, value: np.ndarray) -> str | None:
        square = value.ndim == 2 and len(value) == len(value.T) and np.isfinite(value).all()
        if square and np.abs(np.linalg.eigvals(value)).max() <= 1 + 1e-6:
            return None
        return "a square matrix with no eigenvalue outside the unit circle"
