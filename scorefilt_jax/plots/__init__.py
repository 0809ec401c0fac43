"""Figures. Each function returns a matplotlib figure, which ``save`` writes to a file."""

from scorefilt_jax.plots.figure import save

__all__ = [
    "save",
]
