"""Signs that a converged fit may rest on bad rows, where the data cannot settle it."""

import enum

import jax.numpy as jnp
from jax import Array

from scorefilt_jax.robust.evidence import Point, Problem
from scorefilt_jax.robust.majority import Finding

MANY = 0.4
# The first fit has rough parameters, so a mixture gains more on it by chance.
LEAD_AT_FIRST = 1.5
# Noise whose closest part has over this share of the whole variance is Gaussian enough.
SHARP = 0.5
# The mean squared distance of a kept value is 1; this much more, and beyond chance, is too much.
EXCESS_SCATTER, CHANCE = 0.15, 4.0


class DoubtWarning(UserWarning):
    """A robust fit converged, but its data may hold too many outliers to trust it."""


class Doubt(enum.IntEnum):
    """Why a converged fit may be wrong."""

    NONE = 0
    NEARLY_HALF = 1
    MIXED_NOISE = 2
    EXCESS_SCATTER = 3

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Doubt.NONE: "",
    Doubt.NEARLY_HALF: "40% of the rows or more look like outliers, so some of those kept may "
    "be bad too",
    Doubt.MIXED_NOISE: "the noise is not Gaussian: some of the rows kept fit far more closely "
    "than the rest. If only those are good, the rest are outliers taken for noise; check the "
    "fitted noise variance against what the instrument allows",
    Doubt.EXCESS_SCATTER: "the rows kept scatter more than the model allows: a variance is held "
    "too low, or many of them are outliers",
}


def doubt(problem: Problem, point: Point, first: Finding, last: Finding) -> Array:
    """The first ``Doubt`` that applies, given the examinations before and after the search."""
    flagged = point.events.outliers
    wide = jnp.maximum(jnp.sum(flagged), jnp.sum(first.wide) * (first.lead > LEAD_AT_FIRST))
    kept = ~flagged & (problem.widths > 0) & jnp.isfinite(point.distances)
    values = jnp.sum(problem.widths, where=kept)
    excess = jnp.sum(point.distances, where=kept) - values
    allowed = jnp.maximum(EXCESS_SCATTER * values, CHANCE * jnp.sqrt(values))
    signs = {
        Doubt.NONE: problem.exempt,
        Doubt.MIXED_NOISE: jnp.any(last.wide) & (last.lead > 1) & (last.closest < SHARP),
        Doubt.NEARLY_HALF: wide >= MANY * problem.n_observed,
        Doubt.EXCESS_SCATTER: excess > allowed,
    }
    return jnp.array(list(signs), jnp.int32)[jnp.argmax(jnp.stack(list(signs.values())))]
