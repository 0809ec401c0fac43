"""Animal tracks: from a Movebank, Argos or plain export to smoothed positions and outliers."""

from scorefilt_jax.tracks.fitting import fit
from scorefilt_jax.tracks.result import Tracks

__all__ = ["Tracks", "fit"]
