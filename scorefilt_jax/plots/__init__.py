"""Figures. Each function returns a matplotlib figure, which ``save`` writes to a file."""

from scorefilt_jax.plots.figure import save
from scorefilt_jax.plots.filters import filtered
from scorefilt_jax.plots.maps import track_map

__all__ = [
    "filtered",
    "save",
    "track_map",
]
