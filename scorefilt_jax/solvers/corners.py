"""Maxima that lie on a corner of a function about which nothing else is known.

On a corner the slope is not zero, so the usual equation of a maximum gives wrong derivatives. What
holds instead is that the smooth pieces which meet there are equal, and that some mix of their
slopes is zero. Each piece is reached by evaluating the function a hair to one side.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend import loop
from scorefilt_jax._core import linalg
from scorefilt_jax._core.trees import select
from scorefilt_jax.solvers.dilation import Descent, unit

# Of a vector, to a number.
Objective = Callable[[Array], Array]

# A smooth change of slope grows with the distance and a jump does not, so each is measured twice.
_FARTHER = 1000.0
# Probes stand this far aside, so that one along a corner is clearly on one side of it.
_ASIDE = 2e-3
_STEPS_PER_UNKNOWN = 300


class Problem(NamedTuple):
    """To maximise objective(x) − (x − origin)ᵀ rate⁻¹ (x − origin) / 2, for a vector x.

    With no ``origin`` there is no second term, and ``rate`` only gives the units. ``objective`` is
    a ``Closure`` wherever the problem is differentiated.
    """

    objective: Objective
    origin: Array | None
    rate: Array


class Corners(NamedTuple):
    """The corners through a point, as pairs of tiny moves that lead to either side of each.

    Attributes:
        moves: Of shape (size, 2, size). Pairs that are not ``found`` repeat a move that is.
        found: Which pairs straddle a corner. Their normals are independent.
        continuous: Whether the function is without a jump at the point.
    """

    moves: Array
    found: Array
    continuous: Array

    @classmethod
    def at(cls, objective: Objective, point: Array, reach: Array) -> Self:
        """Those that point upwards, and pass within ``reach`` of each coordinate of ``point``."""
        size, epsilon = len(point), float(jnp.finfo(point.dtype).eps)
        # Any directions serve that are unlikely to lie along a corner.
        *guesses, aside = np.random.default_rng(0).normal(size=(size + 1, size)).astype(point.dtype)
        distances = np.array([[1], [-1], [_FARTHER], [-_FARTHER]], point.dtype)

        def probe(along: Array, guess: Array) -> tuple[Array, tuple[Array, Array, Array]]:
            """Look for one more corner, along those found so far and in units of ``reach``."""
            direction = unit(linalg.matmul(along, guess))
            moves = reach * (distances * direction + _ASIDE * aside)
            values, slopes = jax.vmap(jax.value_and_grad(objective))(point + moves)
            slopes *= reach
            near, far = linalg.matmul(slopes[1::2] - slopes[::2], direction)
            found = (near > epsilon / 100) & ~(near < far / _FARTHER**0.5)
            normal = jnp.where(found, unit(linalg.matmul(along, slopes[1] - slopes[0])), 0.0)
            rounding = epsilon**0.5 * (1 + jnp.min(jnp.abs(values[:2])))
            continuous = abs(values[0] - values[1]) < 100 * jnp.sum(abs(slopes[:2])) + rounding
            # The stand-in for a missing row may lie outside the support, on both sides.
            continuous |= values[0] == values[1]
            return along - jnp.outer(normal, normal), (moves[:2], found, continuous)

        identity = jnp.eye(size, dtype=point.dtype)
        moves, found, continuous = jax.lax.scan(probe, identity, jnp.stack(guesses))[1]
        spare = jnp.zeros_like(point)
        for pair in range(size):
            spare = jnp.where(found[pair], moves[pair, 0], spare)
        return cls(jnp.where(found[:, None, None], moves, spare), found, jnp.all(continuous))

    def _measure(self, point: Array, problem: Problem) -> "_Measures":
        objective, origin, rate = problem
        values, slopes = jax.vmap(jax.vmap(jax.value_and_grad(objective)))(point + self.moves)
        gaps = jnp.where(self.found, values[:, 0] - values[:, 1], 0.0)
        normals = jnp.where(self.found[:, None], slopes[:, 0] - slopes[:, 1], 0.0)
        if len(point) == 1:
            mend = jnp.where(self.found, 1 / jnp.where(self.found, normals, 1.0), 0.0)
            along = (~self.found[None]).astype(point.dtype)
        else:
            pulls = jax.vmap(linalg.times, (None, 0))(rate, normals)
            overlaps = linalg.matmul(normals, pulls.T) + jnp.diag(~self.found)
            mend = linalg.solve_definite(overlaps, pulls).T
            along = jnp.eye(len(point), dtype=point.dtype) - linalg.matmul(mend, normals)
        push = linalg.times(rate, slopes[0, 0]) + (0.0 if origin is None else origin - point)
        return _Measures(gaps, mend, along, linalg.matmul(along, push))

    def _yielding(self, point: Array, problem: Problem, along: Array, push: Array) -> Array:
        """The move along the corners that cancels a small ``push``."""

        # Only along them: across a cusp the curvature is so large that its rounding swamps all.
        def change(move: Array) -> Array:
            return jax.jvp(lambda x: self._measure(x, problem).push, (point,), (move,))[1]

        stiffness = jnp.eye(len(point), dtype=point.dtype) - along - jax.vmap(change, 1, 1)(along)
        move = push / stiffness[0] if len(point) == 1 else linalg.solve(stiffness, push)
        return linalg.matmul(along, move)

    def newton_step(self, point: Array, problem: Problem) -> Array:
        """The move along the corners to the maximum."""
        here = self._measure(point, problem)
        return self._yielding(point, problem, here.along, here.push)

    def tangent(self, point: Array, problem: Problem, tangents: Problem) -> Array:
        """How the maximum moves with the problem: with the corners, and then along them."""
        if not jax.tree.leaves(tangents):
            return jnp.zeros_like(point)
        here, change = eqx.filter_jvp(self._measure, (point, problem), (None, tangents))
        carried = jnp.zeros_like(point)
        if change.gaps is not None:
            carried = -linalg.matmul(here.mend, change.gaps)
        if len(point) > 1:
            change = eqx.filter_jvp(self._measure, (point, problem), (carried, tangents))[1]
        push = jnp.zeros_like(point) if change.push is None else change.push
        move = carried + self._yielding(point, problem, here.along, push)
        return move * jnp.where(self.continuous, 1.0, jnp.nan).astype(point.dtype)


class _Measures(NamedTuple):
    """At a maximum, ``gaps`` and ``push`` are zero."""

    gaps: Array  # between the pieces on either side of each corner
    mend: Array  # maps gaps to the move that would open them
    along: Array  # projects a move on the directions that open none
    push: Array  # origin + rate · slope − point, projected likewise


def climb_corners(objective: Objective, start: Array, needed: Array) -> Array:
    """A maximum: to rounding error across its corners, and to half the digits along them."""
    tolerance = jnp.finfo(start.dtype).eps

    def improve(state: tuple[Descent, Array, Array]) -> tuple[Descent, Array, Array]:
        descent, safe, left = state
        value, slope = jax.value_and_grad(objective)(descent.point)
        following = descent.after(value, -slope, safe)
        finite = jnp.isfinite(value) & jnp.all(jnp.isfinite(slope))
        promise = following.length * jnp.abs(linalg.matmul(following.direction, slope))
        idle = (following.length < descent.length) & (promise < tolerance)
        return following, select(finite, descent.point, safe), left - idle

    # One turn that promises nothing can be chance.
    first = Descent.at(start), start, jnp.where(needed, 3 * len(start), 0)
    limit = _STEPS_PER_UNKNOWN * len(start)
    return loop.iterate(improve, lambda state: state[2] == 0, first, limit)[1]
