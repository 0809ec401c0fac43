"""The covariance of a Gaussian autoregressive state, carried through any density.

Covariances here are always matrices, 1 × 1 for a scalar state. A ``design`` Z maps the state to
the density's moving parameters: a vector for one of them, a matrix for several, ``None`` if
they are the state itself.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.constraints import Constraint, Positive, PositiveDefinite
from scorefilt_jax.densities import Density


def domain(covariance: Array) -> Constraint:
    """The domain of a covariance given as a number, a diagonal or a matrix."""
    return PositiveDefinite(closed=True) if covariance.ndim == 2 else Positive(closed=True)


def check(covariance: Array, size: int | None, name: str) -> None:
    """Raise ``ValueError`` unless this is a covariance for a state of this size, if known."""
    if covariance.ndim > 2 or (size and covariance.shape not in ((), (size,), (size, size))):
        wanted = f" for a state of size {size}" if size else ""
        raise ValueError(
            f"{name} must be a number, a diagonal or a matrix{wanted}, "
            f"but it has shape {covariance.shape}"
        )
    if not is_traced(covariance) and (need := domain(covariance).violation(np.asarray(covariance))):
        raise ValueError(f"{name} must be {need}, but it is {covariance}")


def check_start(persistence: Array, initial_covariance: Array | None) -> None:
    """Raise ``ValueError`` if the state has no stationary law to start from, and nothing else."""
    if initial_covariance is not None or is_traced(persistence):
        return
    roots = np.linalg.eigvals(persistence) if persistence.ndim == 2 else np.asarray(persistence)
    if np.abs(roots).max() >= 1:
        raise ValueError(
            f"with persistence {persistence} the state has no stationary law to start from; "
            "give initial_covariance, large if the starting level is unknown"
        )


def stationary(persistence: Array, noise: Array, size: int) -> Array:
    """The solution of C = Φ C Φᵀ + Q; not finite if there is none."""
    noise = linalg.as_matrix(noise, size)
    if persistence.ndim == 2:
        return linalg.stationary_covariance(persistence, noise)
    roots = jnp.broadcast_to(persistence, (size,))
    shrinking = jnp.all(jnp.abs(roots) < 1)
    gaps = jnp.where(shrinking, 1 - roots[:, None] * roots, 1.0)
    return jnp.where(shrinking, noise / gaps, jnp.inf)


def propagate(covariance: Array, persistence: Array, noise: Array) -> Array:
    """Φ C Φᵀ + Q."""
    size = len(covariance)
    transition = linalg.as_matrix(persistence, size)
    carried = linalg.matmul(linalg.matmul(transition, covariance), transition.T)
    return linalg.symmetrise(carried) + linalg.as_matrix(noise, size)


def first_prediction(persistence: Array, noise: Array, initial: Array | None, size: int) -> Array:
    """The covariance at the first row, from that one step earlier or from the stationary law."""
    if initial is None:
        return stationary(persistence, noise, size)
    return propagate(linalg.as_matrix(initial, size), persistence, noise)


def information(density: Density, y: Array, signal: Array) -> Array:
    """How much one row says about the signal: minus the log density's second derivative.

    Where that can be negative, it is mixed with just enough Fisher information not to be.
    """
    observed = -jax.jacfwd(density.score, argnums=1)(y, signal)
    curvature = None if density.KINKED else density.curvature()
    lowest = -np.inf if curvature is None else curvature[0]
    if not is_traced(lowest) and lowest >= 0:
        return observed
    fisher = density.fisher(signal)
    if fisher is None:
        matrix = jnp.atleast_2d(observed)
        usable = jnp.isfinite(linalg.cholesky(matrix * (1 + 1e-9 * np.eye(len(matrix))))).all()
        return jnp.where(usable, observed, 0.0)
    if signal.ndim:
        return jnp.where(lowest >= 0, observed, fisher)
    if not is_traced(lowest) and lowest == -np.inf:
        return fisher
    shortfall = jnp.maximum(-lowest, 0.0)
    return observed + shortfall / (fisher + shortfall) * (fisher - observed)


def condition(covariance: Array, gained: Array, design: Array | None) -> tuple[Array, Array]:
    """(C⁻¹ + Zᵀ J Z)⁻¹ for information J, and the log of the factor by which det C shrinks."""
    if gained.ndim == 0:
        if design is None:
            growth = gained * covariance[0, 0]
            return covariance / (1 + growth), jnp.log1p(growth)
        reach = linalg.matmul(covariance, design)
        growth = gained * jnp.sum(design * reach)
        return covariance - gained / (1 + growth) * reach[:, None] * reach, jnp.log1p(growth)
    factor = linalg.cholesky(covariance)
    seen = factor if design is None else linalg.matmul(design, factor)
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    shrink = linalg.cholesky(identity + linalg.matmul(seen.T, linalg.matmul(gained, seen)))
    half = linalg.solve_lower(shrink, factor.T)
    return linalg.matmul(half.T, half), 2 * jnp.sum(jnp.log(linalg.diagonal(shrink)))
