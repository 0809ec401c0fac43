"""The persistences of several lags that keep a filter stationary."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core.constraints import Constraint, Real, Stationary

# Up to this many evenly spaced lags go by their partial autocorrelations, which are unrolled.
MOST_PARTIALS = 12
_SQUARINGS = 24


def domain(lags: tuple[int, ...], persistence: Array, is_positive: bool) -> Constraint:
    """``is_positive`` says that the state must stay above zero, as a variance does."""
    if persistence.ndim == 3:
        return _Walled(lags)
    if is_positive:
        return _Shares(lags)
    spaced = sorted(lags) == [min(lags) * (k + 1) for k in range(len(lags))]
    return _Partials(lags) if spaced and len(lags) <= MOST_PARTIALS else _Summed(lags)


class _Lagged(Constraint):
    """For values with a row for each lag."""

    lags: tuple[int, ...] = eqx.field(static=True)

    def violation(self, value: np.ndarray) -> str | None:
        return Real().violation(value)

    def _if_stationary(self, value: Array) -> Array:
        """Otherwise NaN, from which a search steps back."""
        test = _matrices_are_stationary if value.ndim == 3 else _is_stationary
        return value * jnp.where(test(self.lags, jax.lax.stop_gradient(value)), 1, jnp.nan)


class _Partials(_Lagged):
    def constrain(self, free: Array) -> Array:
        ranks = np.argsort(np.argsort(self.lags))
        return jnp.apply_along_axis(Stationary().constrain, 0, free)[ranks]

    def unconstrain(self, value: Array) -> Array:
        return jnp.apply_along_axis(Stationary().unconstrain, 0, value[np.argsort(self.lags)])


class _Shares(_Lagged):
    """Positive, with a sum below one."""

    def constrain(self, free: Array) -> Array:
        return jax.nn.softmax(jnp.concatenate([free, jnp.zeros_like(free[:1])]), axis=0)[:-1]

    def unconstrain(self, value: Array) -> Array:
        return jnp.log(value) - jnp.log1p(-jnp.sum(value, axis=0))


class _Summed(_Lagged):
    """Lags with gaps have no smooth map. Their sum has one, and is the bound that trends press on."""

    def constrain(self, free: Array) -> Array:
        first = 1 - jnp.exp(free[0]) - jnp.sum(free[1:], axis=0)
        return self._if_stationary(jnp.concatenate([first[None], free[1:]]))

    def unconstrain(self, value: Array) -> Array:
        return jnp.concatenate([jnp.log1p(-jnp.sum(value, axis=0))[None], value[1:]])


class _Walled(_Lagged):
    def constrain(self, free: Array) -> Array:
        return self._if_stationary(free)

    def unconstrain(self, value: Array) -> Array:
        return value


def _is_stationary(lags: tuple[int, ...], value: Array) -> Array:
    """Whether every partial autocorrelation is within one, by Levinson's recursion backwards."""
    order = max(lags)
    spread = jnp.zeros((order, *value.shape[1:]), value.dtype).at[np.array(lags) - 1].set(value)

    def lower(done: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        coefficients, inside = carry
        partial = coefficients[order - 1 - done]
        mirrored = jnp.roll(coefficients[::-1], -done - 1, axis=0)
        # A sum that has rounded to one is at the bound, not past it.
        inside &= jnp.all(jnp.abs(partial) < 1 + 1e-9)
        return (coefficients + partial * mirrored) / (1 - partial**2), inside

    return jax.lax.fori_loop(0, order, lower, (spread, jnp.asarray(True)))[1]


def _matrices_are_stationary(lags: tuple[int, ...], value: Array) -> Array:
    """Whether a high power of the companion matrix is small."""
    order, size = max(lags), value.shape[1]
    top = jnp.zeros((order, size, size), value.dtype).at[np.array(lags) - 1].set(value)
    companion = jnp.eye(order * size, k=-size, dtype=value.dtype).at[:size].set(jnp.hstack(top))
    power = jax.lax.fori_loop(0, _SQUARINGS, lambda _, power: power @ power, companion)
    return jnp.max(jnp.abs(power)) < 1
