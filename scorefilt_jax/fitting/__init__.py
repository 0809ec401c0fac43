"""One fitter for every model."""

from scorefilt_jax.fitting.many import FilteredMany, filter_many, fit_many
from scorefilt_jax.fitting.results import Fit
from scorefilt_jax.fitting.single import fit

__all__ = ["FilteredMany", "Fit", "filter_many", "fit", "fit_many"]
