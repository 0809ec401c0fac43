"""Crevits and Croux's filter, and the Huber and trimmed objectives built on it."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from scipy import special

from scorefilt_jax._core import linalg, loop, verbs
from scorefilt_jax.kalman import passes, steps
from scorefilt_jax.kalman.algebra import diagonal, inverse_root, product, total
from scorefilt_jax.kalman.model import StateSpaceModel
from scorefilt_jax.kalman.system import System

# A coordinate of the standardised error loses weight beyond this size.
CORNER = 2.0


class Weighted(NamedTuple):
    """What the filter makes of each row.

    Attributes:
        squares: (n,), d², with the inflated noise.
        log_determinants: (n,), log det S.
        noise: (n, p, p), the inflated observation covariance.
        judged: (n,), whether the row is complete and its forecast is not diffuse.
    """

    squares: Array
    log_determinants: Array
    noise: Array
    judged: Array


def complete_rows(y: Array) -> Array:
    """``y`` (n, p), with partly missing rows made wholly missing."""
    return jnp.where(jnp.isnan(y).any(axis=1, keepdims=True), jnp.nan, y)


def _rows(system: System, roots: Array, y: Array) -> Weighted:
    """``roots`` is R^-½, with a leading axis of rows only if R varies."""

    def step(state: steps.State, row: tuple[Array, dict, Any]) -> tuple[steps.State, Weighted]:
        y, matrices, whiten = row[0], system.matrices(row[1]), roots if row[2] is None else row[2]
        forecast, noise = steps.observe(state, matrices), matrices.observation_covariance
        judged = total(jnp.where(jnp.isnan(y) | forecast.diffuse, 1.0, 0.0)) == 0
        error = jnp.where(judged, y - forecast.mean, 0.0)
        excess = jnp.maximum(jnp.abs(product(whiten, error)) / CORNER - 1, 0.0)
        root = product(whiten, noise)
        extra = product(root * excess, root)
        inverse, log_determinant = inverse_root(forecast.covariance + extra)
        inflated = matrices._replace(observation_covariance=noise + extra)
        weighted = Weighted(
            total(product(inverse, error) ** 2),
            jnp.where(judged, log_determinant, 0.0),
            noise + extra,
            judged,
        )
        return steps.predict(steps.update(state, y, inflated)[0], matrices), weighted

    rows = y, system.per_row(), roots if roots.ndim == 3 else None
    return loop.scan(step, steps.initial_state(system), rows)[1]


# Asking for one compiled call does not carry over to an automatic backward pass, which then
# runs ten times slower. This rule asks again for it.
@jax.custom_vjp
def _fast_rows(system: System, roots: Array, y: Array) -> Weighted:
    return passes.compiled(_rows, system)(system, roots, y)


def _pull_back(system: System, roots: Array, y: Array, slopes: tuple[Array, ...]) -> Any:
    return jax.vjp(lambda *given: tuple(_rows(*given)[:3]), system, roots, y)[1](slopes)


_fast_rows.defvjp(
    lambda *given: (_fast_rows(*given), given),
    lambda given, slopes: passes.compiled(_pull_back, given[0])(*given, tuple(slopes[:3])),
)


def _inverse_square_root(noise: Array) -> Array:
    if len(noise) == 1:
        return jax.lax.rsqrt(noise)
    scale = jax.lax.stop_gradient(jnp.mean(diagonal(noise)))
    return linalg.inverse_square_root(noise / scale) / jnp.sqrt(scale)


def weigh(model: StateSpaceModel, y: Array, x: Any) -> Weighted:
    """Run the filter that inflates R to R^½ W⁻¹ R^½, where W = diag(min(1, 2 / |R^-½ e|))."""
    system = model.system(x).looking_ahead()
    roots = jnp.vectorize(_inverse_square_root, signature="(p,p)->(p,p)")
    return _fast_rows(system, roots(system.observation_covariance), complete_rows(model.centred(y)))


class Huber(eqx.Module):
    """The loss that grows linearly in d beyond k, where k² is the 95% point of χ²(p)."""

    def flags(self, rows: Weighted) -> Array:
        return rows.squares > special.chdtri(rows.noise.shape[1], 0.05).item()

    def deviance(self, rows: Weighted) -> Array:
        p = rows.noise.shape[1]
        k = math.sqrt(special.chdtri(p, 0.05))
        mean_length = math.sqrt(2) * math.exp(math.lgamma((p + 1) / 2) - math.lgamma(p / 2))
        tail = 2 * k * mean_length * special.chdtrc(p + 1, k**2) - 0.05 * k**2
        consistency = float(p / (p * special.chdtr(p + 2, k**2) + tail))
        far = 2 * k * jnp.sqrt(jnp.maximum(rows.squares, k**2)) - k**2
        losses = jnp.where(self.flags(rows), far, rows.squares)
        return jnp.sum(rows.log_determinants + consistency * losses)

    def left_out(self, rows: Weighted) -> Array:
        return jnp.zeros_like(rows.judged)


class Trimmed(eqx.Module):
    """The loss that leaves out the ``share`` of rows with the largest d."""

    share: float = eqx.field(static=True)

    def __check_init__(self) -> None:
        if not 0 < self.share < 0.5:
            raise ValueError(f"share must lie strictly between 0 and 0.5, but it is {self.share}")

    def flags(self, rows: Weighted) -> Array:
        squares = jnp.where(rows.judged, jax.lax.stop_gradient(rows.squares), jnp.inf)
        # Ranks count from 1, and a row stays only if its rank is strictly below the cut.
        kept = jnp.ceil((1 - self.share) * jnp.sum(rows.judged)).astype(int) - 1
        return rows.judged & (squares >= jnp.sort(squares)[kept])

    def deviance(self, rows: Weighted) -> Array:
        p = rows.noise.shape[1]
        consistency = float(1 / special.chdtr(p + 2, special.chdtri(p, self.share)))
        terms = rows.log_determinants + consistency * rows.squares
        return jnp.sum(jnp.where(self.flags(rows), 0.0, terms)) / (1 - self.share)

    def left_out(self, rows: Weighted) -> Array:
        return self.flags(rows)


@eqx.filter_jit
def _objective(loss: Huber | Trimmed, model: StateSpaceModel, y: Array, x: Any) -> Array:
    return loss.deviance(weigh(model, y, x)) / (2 * len(y))


def huber_objective(model: StateSpaceModel, y: Any, x: Any = None) -> Array:
    """Crevits and Croux's Huber objective, differentiable in the model's parameters.

        (1/n) Σ [½ log det S[t] + c ρ(d[t])]

    S and the Mahalanobis distance d come from a filter that inflates the observation noise of
    any coordinate whose error exceeds two of its standard deviations. ρ(d) is d²/2 up to k and
    k d - k²/2 beyond, k² is the 95% point of χ²(p), and c makes the mean of c ρ equal p/2 for
    Gaussian rows. Rows with a missing coordinate or a diffuse forecast add nothing, but count
    in n. The observation covariance must be positive definite.

    Args:
        model: A linear Gaussian model.
        y: One row per time step. NaN means missing.
        x: Known inputs with one row per time step, if the model takes any.
    """
    return _objective(Huber(), *verbs.prepare(model, y, x))


def trimmed_objective(
    model: StateSpaceModel, y: Any, x: Any = None, *, share: float = 0.1
) -> Array:
    """Crevits and Croux's trimmed objective, differentiable in the model's parameters.

        Σ [log det S[t] + c d[t]²] / (2 n (1 - share))

    The sum leaves out the ``share`` of complete rows with the largest d, and c makes up for
    that in Gaussian data. All else is as in ``huber_objective``.
    """
    return _objective(Trimmed(float(share)), *verbs.prepare(model, y, x))
