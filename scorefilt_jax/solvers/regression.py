"""The implicit update of k coefficients that reach a log density through N linear signals.

With design Z, rate H and score g, the move solves δ = H Zᵀ g(signals + Z δ). Each linear system
on the way, and in the derivatives, has the smaller of N and k as its size, and Z may have any rank.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import batching
from scorefilt_jax._backend.derivative import call_with_derivative
from scorefilt_jax._core import linalg
from scorefilt_jax._core.trees import without_gradient
from scorefilt_jax.solvers.newton import ascend

Function = Callable[..., Array]

# At large rates a logistic or exponential score needs many shortened steps.
_TRIALS = 400


class Regression(NamedTuple):
    """One update.

    Attributes:
        log_density: A ``Closure`` of the signals, which is a sum with a term for each cell.
        signals: Those at the prediction, of shape (cells, m).
        design: Z, of shape (cells, m, k).
        rate: H, as a diagonal or a positive definite matrix.
    """

    log_density: Callable[[Array], Array]
    signals: Array
    design: Array
    rate: Array

    def after(self, move: Array) -> Array:
        """The signals after a move."""
        return self.signals + _through(self.design, move)

    def mapping(self, move: Array) -> Array:
        score = jax.grad(lambda at: self.log_density(at))(self.after(move))
        return linalg.times(self.rate, _back(self.design, score))

    def expansion(self, signals: Array) -> tuple[Array, Array, Array]:
        """The log density, its score, and minus its Hessian as a block for each cell."""
        size = signals.shape[1]
        (value, score), along = jax.linearize(
            jax.value_and_grad(lambda at: self.log_density(at)), signals
        )
        units = jnp.broadcast_to(jnp.eye(size, dtype=signals.dtype)[:, None], (size, *score.shape))
        return value, score, -jnp.stack([along(unit)[1] for unit in units], axis=-1)


def _flat(design: Array) -> Array:
    return design.reshape(-1, design.shape[-1])


def _through(design: Array, vector: Array) -> Array:
    flat = _flat(design)
    product = flat @ vector if len(vector) > linalg.SMALL else linalg.matmul(flat, vector)
    return product.reshape(design.shape[:-1])


def _back(design: Array, by_signal: Array) -> Array:
    return linalg.matmul(jnp.ravel(by_signal), _flat(design))


def _weighted(blocks: Array, design: Array) -> Array:
    return _flat(jax.vmap(linalg.matmul)(blocks, design))


def gram(blocks: Array, design: Array) -> Array:
    """Zᵀ W Z, where W has a symmetric block for each cell."""
    left = _weighted(blocks, design).T
    if len(left) > linalg.SMALL:
        # XLA would fold the transpose into the product, which then takes half as long again.
        left = jax.lax.optimization_barrier(left)
    return linalg.matmul(left, _flat(design))


def _dominant(blocks: Array) -> Array:
    """Each block with enough added to its diagonal to be positive semi-definite, in any units."""
    own = linalg.diagonal(blocks)
    roots = jnp.sqrt(jnp.abs(own))
    others = jnp.sum(jnp.abs(blocks) / jnp.where(roots > 0, roots, 1.0)[:, None], axis=-1) * roots
    lift = jnp.maximum(others - jnp.abs(own) - own, 0.0)
    return blocks + lift[..., None] * jnp.eye(own.shape[1], dtype=own.dtype)


def solve(
    problem: Regression,
    *,
    quadratic: bool = False,
    concave: bool = False,
    targets: Array | None = None,
) -> Array:
    """The move, or NaN if the search fails. It has no derivative: see ``differentiable``.

    Args:
        problem: The update.
        quadratic: Whether the log density is, so that one Newton step is exact.
        concave: Whether it is known to be.
        targets: Signals near which there may be a second peak. The higher one is returned.
    """
    problem, targets = without_gradient((problem, targets))
    search = functools.partial(_solve, problem, quadratic, concave, targets)
    if problem.design.shape[-1] <= linalg.SMALL:
        return search()
    # On a CPU, batches of LAPACK calls wait for XLA's threads, and two at once can wait for ever.
    return batching.apart(search, 1)


def _solve(problem: Regression, quadratic: bool, concave: bool, targets: Array | None) -> Array:
    rate, shape = problem.rate, problem.signals.shape
    factor = linalg.cholesky(rate) if rate.ndim == 2 else jnp.sqrt(rate)
    # The unknown is the move in coordinates where the penalty is half its squared length. A
    # diagonal rate scales the results of each product, which spares a pass over the design.
    design, scale, basis = _flat(problem.design), factor, None
    if rate.ndim == 2 or len(design) < len(factor):
        design, scale = _right(design, factor), jnp.ones(min(design.shape), factor.dtype)
    if len(design) < len(factor):
        basis, triangle = jnp.linalg.qr(design.T)
        design = triangle.T
    design, identity = design.reshape(*shape, -1), jnp.eye(len(scale), dtype=scale.dtype)

    def newton_step(blocks: Array, slope: Array) -> Array:
        return _solve_definite(identity + scale[:, None] * gram(blocks, design) * scale, slope)

    def local(point: Array, signals: Array | None = None) -> tuple[Array, Array, Array]:
        signals = problem.signals + _through(design, scale * point) if signals is None else signals
        value, score, blocks = problem.expansion(signals)
        slope = scale * _back(design, score) - point
        step = newton_step(blocks, slope)
        if not (concave or quadratic):
            step = jax.lax.cond(
                jnp.all(jnp.isfinite(step)),
                lambda: step,
                lambda: newton_step(_dominant(blocks), slope),
            )
        return value - jnp.sum(point**2) / 2, slope, step

    def towards(gaps: Array) -> Array:
        """By least squares. A gap that is NaN asks for nothing."""
        lengths = jnp.sum((design * scale) ** 2, axis=-1)
        wanted = jnp.isfinite(gaps) & (lengths > 0)
        weights = jnp.where(wanted, jnp.finfo(scale.dtype).eps ** -0.5 / lengths, 0.0)
        blocks = weights[..., None] * jnp.eye(shape[1], dtype=scale.dtype)
        return newton_step(blocks, scale * _back(design, weights * jnp.where(wanted, gaps, 0.0)))

    origin = jnp.zeros_like(scale)
    if quadratic:
        peak = local(origin, problem.signals)[2]
    elif targets is None:
        peak = ascend(local, origin, _TRIALS)[0]
    else:
        starts = jnp.stack([origin, towards(targets - problem.signals)])
        peaks, heights = jax.lax.map(lambda start: ascend(local, start, _TRIALS), starts)
        peak = jnp.where((heights[1] > heights[0]) | jnp.isnan(heights[0]), peaks[1], peaks[0])
    return linalg.times(factor, peak if basis is None else linalg.matmul(basis, peak))


def _right(matrix: Array, coefficient: Array) -> Array:
    return linalg.matmul(matrix, coefficient) if coefficient.ndim == 2 else matrix * coefficient


def _solve_definite(matrix: Array, right: Array) -> Array:
    """``linalg.solve_definite``, without the copies that a derivative or a small matrix needs."""
    if len(matrix) <= linalg.SMALL:
        return linalg.solve_definite(matrix, right)
    factor = jax.lax.linalg.cholesky(matrix.T, symmetrize_input=False)
    return jax.scipy.linalg.cho_solve((factor, True), right)


def differentiable(problem: Regression, move: Array) -> Array:
    """The solved ``move`` with its exact derivatives, of every order."""
    given = problem, jax.lax.stop_gradient(move)
    return call_with_derivative(lambda given: given[1], _tangent, given)


def _tangent(given: tuple[Regression, Array], move: Array, tangents: tuple) -> Array:
    """(I + H Zᵀ W Z)⁻¹ times the change in the mapping; by Woodbury's identity if N < k."""
    push = eqx.filter_jvp(lambda problem: problem.mapping(move), given[:1], tangents[:1])[1]
    if push is None:
        return jnp.zeros_like(move)
    problem = given[0]
    weighted = _weighted(problem.expansion(problem.after(move))[2], problem.design)
    reach = _right(_flat(problem.design), problem.rate.T).T
    identity = jnp.eye(min(weighted.shape), dtype=move.dtype)
    if len(weighted) >= len(move):
        return linalg.solve(identity + linalg.matmul(reach, weighted), push)
    inner = identity + linalg.matmul(weighted, reach)
    return push - linalg.matmul(reach, linalg.solve(inner, linalg.matmul(weighted, push)))
