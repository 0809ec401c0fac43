"""Figures. Each function returns a matplotlib figure, which ``save`` writes to a file."""

from scorefilt_jax.plots.dcc import correlations
from scorefilt_jax.plots.decomposition import components
from scorefilt_jax.plots.figure import save
from scorefilt_jax.plots.filters import filtered
from scorefilt_jax.plots.forecasts import diagnostics, fan, value_at_risk
from scorefilt_jax.plots.guarantees import error_bound, state_band
from scorefilt_jax.plots.maps import track_map
from scorefilt_jax.plots.robust import robust_fit, robust_path, robust_series, robust_track
from scorefilt_jax.plots.studies import study

__all__ = [
    "components",
    "correlations",
    "diagnostics",
    "error_bound",
    "fan",
    "filtered",
    "robust_fit",
    "robust_path",
    "robust_series",
    "robust_track",
    "save",
    "state_band",
    "study",
    "track_map",
    "value_at_risk",
]
