"""The implicit update as a reusable solve, and the minimisers."""

from scorefilt_jax.solvers.implicit import fixed_point, maximiser, proximal

__all__ = ["fixed_point", "maximiser", "proximal"]
