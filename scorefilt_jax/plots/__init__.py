"""Figures. Each function returns a matplotlib figure, which ``save`` writes to a file."""

from scorefilt_jax.plots.figure import save
from scorefilt_jax.plots.maps import track_map

__all__ = [
    "save",
    "track_map",
]
