"""How surprising each row is to a score-driven filter, and which rows it should therefore skip.

A log density has units, and its spread depends on the family. So a row's deviance is set against
that of a typical row at the same prediction, and scaled to have the tail of χ². The result, the
row's *surprise*, is its squared distance in standard deviations if the density is Gaussian.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import loop
from scorefilt_jax._core.arrays import missing_rows
from scorefilt_jax._core.job import Series
from scorefilt_jax._core.protocol import Inputs, first_row
from scorefilt_jax.robust.criterion import outlier_cost
from scorefilt_jax.score.design import density_of
from scorefilt_jax.score.recursion import State

# A family that states no centre gets the likeliest of the values within this many rows.
NEARBY = 8
# A surprising row is real history if enough of the rows within ``REACH`` are alike: so many, and
# more where outliers are common enough to gather by chance. A few will do if it is ordinary
# at the prediction that many rows on.
REACH, COMPANY, COMPANY_PER_SHARE, FEW = 12, 9, 25, 2
# A row is alike if it has this share of the other's surprise, and is itself rare.
ALIKE, RARE = 1 / 16, 6.0
MOST_WIDENINGS = 40


class Rows(NamedTuple):
    """A pass of the filter: each row's flag, and its deviance and signal at the prediction."""

    outliers: Array
    deviances: Array
    signals: Array


class Reference(NamedTuple):
    """What turns deviances into surprises.

    Attributes:
        typical: (n,), the deviance of a row with no surprise; infinite if none can surprise.
        dispersion: How much longer the tail of the deviances is than that of χ²; at least 1.
    """

    typical: Array
    dispersion: Array

    def surprises(self, deviances: Array) -> Array:
        return (deviances - self.typical) / self.dispersion

    def limits(self, squared_penalty: Array) -> Array:
        return self.typical + self.dispersion * squared_penalty


def gated(series: Series, limits: Array) -> Rows:
    """Filter, and skip each row whose deviance exceeds its limit."""
    model, y, x = series[:3]

    def advance(state: State, row: tuple[Array, Inputs, Array]) -> tuple[State, Rows]:
        y, x, limit = row
        prediction = model.predictive(state, x)
        observed = model.density.is_observed(y)
        deviance = -2 * prediction.density.log_density(y, prediction.signal)
        deviance = jnp.where(observed, deviance, 0.0)
        flagged = observed & ((deviance > limit) | (limit == -jnp.inf))
        following = model.step(state, jnp.where(flagged, jnp.nan, y), x)[0]
        return following, Rows(flagged, deviance, prediction.signal)

    return loop.scan(advance, model.init(first_row(x)), (y, x, limits), count=series.length)[1]


def _deviances(series: Series, y: Array, signals: Array) -> Array:
    def deviance(y: Array, signal: Array, x: Inputs) -> Array:
        return -2 * density_of(series.model, x).log_density(y, signal)

    return jax.vmap(deviance)(y, signals, series.x)


def _around(seen: Array, reach: int) -> tuple[Array, Array]:
    """The numbers of the observed rows in order, with ``reach`` that are out of range on each
    side, and the place of each row among those observed."""
    order = jnp.nonzero(seen, size=len(seen), fill_value=len(seen))[0]
    return jnp.pad(order, reach, constant_values=len(seen)), jnp.maximum(jnp.cumsum(seen) - 1, 0)


def centres(series: Series, signals: Array) -> Array:
    """The centre of each row at its prediction, shaped like y."""
    model, y, x = series[:3]
    stated = jax.vmap(lambda signal, x: (d := density_of(model, x)).centre(d.at(signal)))(
        signals, x
    )
    if stated is not None:
        return stated
    order, places = _around(~missing_rows(y), NEARBY)

    def likeliest(place: Array, signal: Array, x: Inputs) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(order, place, 2 * NEARBY + 1)
        values = y.at[rows].get(mode="fill", fill_value=jnp.nan)
        heights = jax.vmap(density_of(model, x).log_density, (0, None))(values, signal)
        return values[jnp.nanargmax(jnp.where(rows < len(y), heights, jnp.nan))]

    return jax.vmap(likeliest)(places, signals, x)


def measured(series: Series, rows: Rows, cut: Array) -> Reference:
    """The reference of this pass, from the rows kept whose surprise is below ``cut``."""
    model, y = series[:2]
    support, centre = model.density.SUPPORT, centres(series, rows.signals)
    centre = jnp.round(centre) if support.discrete and y.ndim == 1 else centre
    at_centre = _deviances(series, jnp.where(jnp.isnan(y), jnp.nan, centre), rows.signals)
    judged = jax.vmap(model.density.is_observed)(y) & jnp.isfinite(at_centre)
    if support.atom is not None:
        # A probability cannot be set against a density, which has units.
        judged &= y != support.atom
    widths = jnp.sum(~jnp.isnan(y).reshape(len(y), -1), axis=1, dtype=y.dtype)
    # A partly missing row pays for its observed part.
    offsets = widths + outlier_cost(y[0].size) - outlier_cost(widths)
    excess = rows.deviances - at_centre
    used = judged & ~rows.outliers & jnp.isfinite(excess)
    level, dispersion = _calibrated(excess, widths, used, cut - offsets)
    typical = at_centre + level * widths - dispersion * offsets
    return Reference(jnp.where(judged, typical, jnp.inf), dispersion)


def _calibrated(excess: Array, widths: Array, used: Array, room: Array) -> tuple[Array, Array]:
    """The mean excess for each coordinate, and the scale of its upper tail over that of χ².

    The rows that count widen from the bulk outwards, so that no wild one can mask itself.
    """
    # The same measure of χ² with this many degrees, to within 6%.
    expected = 0.81 + 0.89 * jnp.sqrt(jnp.mean(widths, where=used))

    def widened(old: Array) -> Array:
        counted = used & (excess - old[0] * widths < old[1] * room)
        level = jnp.sum(excess, where=counted) / jnp.sum(widths, where=counted)
        above = jnp.where(counted, jnp.maximum(excess - level * widths, 0.0), 0.0)
        # For an exponential tail this ratio is its scale.
        scale = jnp.sum(above**2) / (2 * jnp.sum(above))
        return jnp.stack([jnp.nan_to_num(level), jnp.fmax(scale / expected, 1.0), old[1]])

    level = jnp.sinh(jnp.mean(jnp.arcsinh(excess / widths), where=used))
    first = jnp.stack([level, jnp.ones_like(level), jnp.zeros_like(level)])
    last = loop.iterate(widened, lambda at: at[1] < 1.01 * at[2], first, MOST_WIDENINGS)
    return last[0], last[1]


def _history(series: Series, rows: Rows, reference: Reference, share: Array) -> Array:
    """The flagged rows that are part of a real change. This ``share`` of rows are outliers."""
    seen = jnp.isfinite(reference.typical)
    n, (order, places) = len(seen), _around(seen, REACH)
    near = reference.surprises(rows.deviances).at[order].get(mode="fill", fill_value=0.0)
    least = jnp.maximum(ALIKE * near[REACH:-REACH], RARE)
    others = [near[k : k + n] > least for k in range(2 * REACH + 1) if k != REACH]
    alike = sum(others, jnp.zeros(n, jnp.int32))[places]
    # A filter that catches up quickly leaves few rows alike, but then finds them ordinary.
    later = order[REACH + jnp.minimum(places + REACH, places[-1])]
    hindsight = Reference(reference.typical[later], reference.dispersion)
    ordinary = hindsight.surprises(_deviances(series, series.y, rows.signals[later])) < RARE
    return rows.outliers & (alike >= jnp.where(ordinary, FEW, COMPANY + COMPANY_PER_SHARE * share))


def _heads(marked: Array, rows: Array) -> Array:
    """The marks within the first ``rows`` of each stretch of marks."""
    numbers = jnp.arange(len(marked))
    latest = jax.lax.cummax(jnp.where(marked, numbers, -2 * REACH))
    opens = marked & (numbers - jnp.append(-2 * REACH, latest[:-1]) > REACH)
    return marked & (numbers - jax.lax.cummax(jnp.where(opens, numbers, 0)) < rows)


class Verdict(NamedTuple):
    """A pass with its reference.

    Attributes:
        trusted: (n,), the surprising rows that are kept as real history.
        is_current: Whether the pass was made with the model's present parameters.
    """

    rows: Rows
    reference: Reference
    trusted: Array
    is_current: Array

    def surprises(self) -> Array:
        return jnp.where(self.trusted, 0.0, self.reference.surprises(self.rows.deviances))


def judged(
    series: Series, before: Verdict, squared_penalty: Array, measures: Array, may_add: Array
) -> Verdict:
    """The flags of ``series.model`` at this λ², after those of an earlier verdict.

    A filter that skips the first rows at a new level would skip all the rest. So flagged rows that
    look like history are trusted, and it runs again. Only the head of such a stretch is trusted at
    first, since the filter may then catch up, and tell the true outliers in the rest.

    Args:
        series: The model and all the data.
        before: The verdict that the model was fitted to.
        squared_penalty: λ².
        measures: Whether to measure the reference anew, on a first pass with the earlier flags.
        may_add: Whether a row may be flagged that was not before.
    """
    held = before.rows.outliers
    share = jnp.sum(held, dtype=series.y.dtype) / jnp.sum(~missing_rows(series.y))

    def limits(verdict: Verdict) -> Array:
        free = ~verdict.trusted & (held | may_add)
        return jnp.where(free, verdict.reference.limits(squared_penalty), jnp.inf)

    def is_open(carry: tuple[Verdict, Array]) -> Array:
        verdict, rows = carry[0], carry[0].rows
        return ~verdict.is_current | jnp.any((rows.deviances > limits(verdict)) != rows.outliers)

    def again(carry: tuple[Verdict, Array]) -> tuple[Verdict, Array]:
        verdict, number = carry
        forced = jnp.where(held, -jnp.inf, jnp.inf)
        rows = gated(series, jnp.where(number == 0, forced, limits(verdict)))
        reference = jax.lax.cond(
            number == 0, lambda: measured(series, rows, squared_penalty), lambda: verdict.reference
        )
        locked = jax.lax.cond(
            jnp.any(rows.outliers),
            lambda: _heads(_history(series, rows, reference, share), REACH * 2.0**number),
            lambda: rows.outliers,
        )
        return Verdict(rows, reference, verdict.trusted | locked, jnp.asarray(True)), number + 1

    return jax.lax.while_loop(is_open, again, (before, 1 - jnp.int32(measures)))[0]
