"""Data with many ties, whose noise must not be allowed to vanish."""

import jax.numpy as jnp
from jax import Array

from scorefilt_jax.kalman.starts import previous_observed

# A series in which this share of values repeat the one before has been rounded.
TIED_SHARE = 0.1
# The median squared change as a multiple of the lower quartile, if changes are Gaussian.
GAUSSIAN_RATIO = 4.48
# It is an outlier's past these multiples of that quartile, and of a common step of the rounding.
# Even exponential changes reach only 6 and 44.
PAST_QUARTILE, PAST_STEP = 15.0, 45.0


def resolution(y: Array) -> tuple[Array, Array]:
    """The least step variance (p,) to allow: overall, and in a quiet stretch.

    The first is zero unless a series often repeats its last value.
    With ties, flagging every change would fit the rest exactly, and beat any honest fit. This
    floor keeps the typical change within two standard deviations. A series that nearly always holds
    one value gets none: there the exact fit is the truth, and is reported as degenerate.
    """
    changes = y - previous_observed(y)
    # Squaring a NaN would spoil the derivative in the row beside it.
    squares = jnp.where(jnp.isnan(changes), 0.0, changes) ** 2
    least, tenth, quartile, median = jnp.nanquantile(
        jnp.where(squares > 0, squares, jnp.nan), jnp.array([0, 0.1, 0.25, 0.5], y.dtype), axis=0
    )
    # If 30% of the rows are bad, so are most changes, and their median is that of an outlier.
    one_step = 1.02 * least
    among_good = jnp.where(quartile < one_step, least, GAUSSIAN_RATIO * quartile)
    typical = jnp.where(median > PAST_QUARTILE * quartile, among_good, median)
    typical = jnp.where((tenth < one_step) & (median > PAST_STEP * least), least, typical)
    observed = jnp.sum(~jnp.isnan(y), axis=0)
    rounded = jnp.sum(changes == 0, axis=0) > TIED_SHARE * observed
    still = jnp.sum(y == jnp.nanmedian(y, axis=0), axis=0) > (1 - TIED_SHARE) * observed
    overall = jnp.where(rounded & ~still, typical / 4, 0.0)
    return overall, jnp.maximum(overall, jnp.nan_to_num(least) / 4)
