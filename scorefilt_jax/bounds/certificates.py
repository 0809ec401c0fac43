"""Whether a score filter is sure to forget its starting state."""

import dataclasses
import enum
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.protocol import Inputs
from scorefilt_jax._host import verbs
from scorefilt_jax._host.inputs import as_rows
from scorefilt_jax.bounds import contraction
from scorefilt_jax.score import ScoreFilter, design
from scorefilt_jax.score.recursion import empirical_contraction


class Finding(enum.IntEnum):
    """What the proof says about a filter's numbers."""

    CONTRACTS = 0
    IRREGULAR_RATE = 1
    UNBOUNDED_CURVATURE = 2
    MANY_PEAKS = 3
    OVERSHOOTS = 4
    TOO_PERSISTENT = 5
    GROWS_IN_GAPS = 6
    UNCOVERED = 7


_CAUSES = {
    Finding.IRREGULAR_RATE: "after scaling, the learning rate is not a symmetric positive "
    "definite matrix",
    Finding.UNBOUNDED_CURVATURE: "the score can be arbitrarily steep, so an explicit step of any "
    "size can overshoot; an implicit update needs no such limit",
    Finding.MANY_PEAKS: "the log density is not concave, and at this learning rate the implicit "
    "update may have several solutions and jump between them",
    Finding.OVERSHOOTS: "an explicit step can overshoot, for a factor of up to {rate:.6g} a step; "
    "lower the learning rate, or use an implicit update",
    Finding.TOO_PERSISTENT: "the update is not sure to offset the persistence, for a factor of "
    "up to {rate:.6g} a step where less than 1 is needed",
    Finding.GROWS_IN_GAPS: "a missing value skips the update, for a factor of up to {gap:.6g} a "
    "step while a gap lasts",
}


class Stability(eqx.Module):
    """The verdict on a filter. A certificate is sufficient for stability, not necessary.

    Attributes:
        certified: Whether two runs on the same data are proved to converge.
        rate: The factor by which their distance shrinks each step, at worst; infinite if the
            proof gives none.
        rate_over_gaps: The same for rows that are wholly or partly missing.
        finding: The code behind ``reason``.
        empirical_rate: Given data but no certificate, the mean factor along those data. It is a
            measurement, and guarantees nothing.
        obstacle: Why the proof does not cover this kind of model, if it does not.
    """

    certified: Any
    rate: Any
    rate_over_gaps: Any
    finding: Any
    empirical_rate: Any = None
    obstacle: str | None = eqx.field(static=True, default=None)

    @classmethod
    def uncovered(cls, obstacle: str) -> "Stability":
        unknown, finding = jnp.asarray(jnp.inf), jnp.asarray(int(Finding.UNCOVERED))
        return cls(jnp.asarray(False), unknown, unknown, finding, None, obstacle)

    @property
    def cause(self) -> str:
        """What stands in the way of a certificate."""
        numbers = {"rate": float(self.rate), "gap": float(self.rate_over_gaps)}
        return self.obstacle or _CAUSES[Finding(int(self.finding))].format(**numbers)

    @property
    def reason(self) -> str:
        """The verdict in words."""
        if self.certified:
            words = (
                "certified: two runs on the same data converge, by a factor of at most "
                f"{_below_one(float(self.rate))} a step"
            )
            if self.rate_over_gaps > self.rate:
                words += f" ({_below_one(float(self.rate_over_gaps))} at a missing value)"
            return words
        words = f"not certified: {self.cause}"
        if self.empirical_rate is None:
            return words
        if not np.isfinite(self.empirical_rate):
            return f"{words}. Along these data the filter diverges"
        measured = _below_one(float(self.empirical_rate))
        return f"{words}. Empirical factor along these data: {measured} a step (no guarantee)"

    def __str__(self) -> str:
        return self.reason


def _below_one(rate: float) -> str:
    """A rate in digits that do not round it up to 1."""
    return f"1 - {1 - rate:.1g}" if 0.99999 < rate < 1 else f"{rate:.5g}"


def stability(model: ScoreFilter, y: Any = None, x: Any = None) -> Stability:
    """Prove, where possible, that a filter forgets its starting state on any data.

    With α ≤ −∂² log density ≤ β and a scalar learning rate h, an update multiplies the distance
    between two states by at most κ = 1 / (1 + α h) if it is implicit, and by at most
    κ = max(1 − α h, β h − 1) if it is explicit. The rate is κ · |persistence|. Matrices, further
    lags, leverage, regressors and scaling by a constant information are covered too.

    Args:
        model: A ``ScoreFilter``. Its numbers may be traced, and the rate is differentiable.
        y: Data, which are optional. They add the empirical rate to a failed certificate, and if
            they have gaps, the distance must not grow there either.
        x: The inputs, if they hold moving regressors or set static parameters by row. The
            verdict then holds for inputs within the range of these.
    """
    contraction.require_score_filter(model)
    rows = y
    if y is None and x is not None:
        rows = blank_rows(model, x)
    if rows is not None:
        model, rows, x = verbs.prepare_in_time(model, rows, x)
    inputs = x if rows is None else verbs.Padded.of(model, rows, x).x
    verdict = certify(model, inputs, np.False_ if y is None else (rows != rows).any())
    measured = None
    if y is not None and (is_traced(verdict) or not verdict.certified):
        measured = _measure(model, rows, x)
    return jax.tree.map(plain, dataclasses.replace(verdict, empirical_rate=measured))


def blank_rows(model: ScoreFilter, x: Inputs) -> np.ndarray:
    """A series with nothing observed, against which to check these inputs."""
    count = len(as_rows(next(iter(x.values())) if isinstance(x, dict) else x, "x"))
    return np.full((count, *design.row_shape(model, x)), np.nan)


def plain(value: Any) -> Any:
    """A concrete scalar as a Python number, which prints and compares as people expect."""
    return value if is_traced(value) else value.item()


_contraction = Program(empirical_contraction)


def _measure(model: ScoreFilter, y: Any, x: Any) -> Array:
    length: Any = np.int32(len(y))
    return _contraction(model, *verbs.Padded.of(model, y, x)[:2], length)


def empirical_rate(model: ScoreFilter, y: Any, x: Any = None) -> Any:
    """The mean factor a step by which a small change of the state shrinks along these data.

    It is the exponential of the largest Lyapunov exponent, measured on one path: no guarantee.
    """
    contraction.require_score_filter(model)
    return plain(_measure(*verbs.prepare_in_time(model, y, x)))


@Program
def certify(model: ScoreFilter, x: Any, has_gaps: Any) -> Stability:
    """``stability`` as compiled code, on checked inputs and without the empirical rate."""
    if obstacle := contraction.obstacle(model, x):
        return Stability.uncovered(obstacle)
    found = contraction.spectrum(model, x)
    least, most, finite = contraction.update_range(model, found)
    observed = contraction.loads(model, found.shape, least, most)
    with_gaps = contraction.loads(model, found.shape, jnp.minimum(least, 1), jnp.maximum(most, 1))
    contracts = sum(observed.values()) < 1
    implicit = contraction.is_implicit(model)
    faults = {
        Finding.IRREGULAR_RATE: ~found.regular,
        Finding.MANY_PEAKS if implicit else Finding.UNBOUNDED_CURVATURE: ~finite,
        Finding.OVERSHOOTS: ~contracts & (-least >= jnp.maximum(most, 1)),
        Finding.TOO_PERSISTENT: ~contracts,
        Finding.GROWS_IN_GAPS: has_gaps & (sum(with_gaps.values()) > 1),
    }
    finding = jnp.select(list(faults.values()), list(map(int, faults)), int(Finding.CONTRACTS))
    rate, gap_rate = (
        jnp.where(found.regular & finite, contraction.decay(by_lag), jnp.inf)
        for by_lag in (observed, with_gaps)
    )
    return Stability(finding == Finding.CONTRACTS, rate, gap_rate, finding)
