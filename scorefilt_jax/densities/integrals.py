"""The integrals of distribution functions that means, scores and risk need, for many at once."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

# Integrals are cut at the quantiles with these tail probabilities. Powers of two keep 1 − p exact,
# and the last three are evenly spaced so that they show how fast the tail falls.
_TAILS = 2.0 ** -np.array([2, 4, 6, 9, 12, 16, 22, 28, 34, 40])
_LEVELS = np.concatenate([_TAILS[::-1], [0.5], 1 - _TAILS])
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_CELLS = 48


@dataclass(frozen=True, eq=False)
class Integrals:
    """A flat vector of distributions.

    Attributes:
        distribution: An object with SciPy's ``cdf``, ``sf`` and ``ppf``.
        discrete: Whether the values are whole numbers.
        guide: Distributions close to these, whose quantiles then cut the integrals. Those of
            counts jump, which a difference between two integrals must not see.
    """

    distribution: Any
    discrete: bool = False
    guide: Any = None

    def quantile(self, probability: float) -> np.ndarray:
        return self.distribution.ppf(probability) + 0.0  # never minus zero

    @functools.cached_property
    def _knots(self) -> np.ndarray:
        return np.stack([(self.guide or self.distribution).ppf(level) for level in _LEVELS])

    def mean(self) -> np.ndarray:
        """NaN where there is none."""
        if hasattr(self.distribution, "mean"):
            mean = self.distribution.mean()
        else:
            median = self._knots[len(_TAILS)]
            with np.errstate(invalid="ignore"):
                mean = median + self.tail_area(median, 1) - self.tail_area(median, -1)
        return np.where(np.isfinite(mean), mean, np.nan)

    def tail_area(self, start: np.ndarray, side: int, power: int = 1) -> np.ndarray:
        """∫ (1 − F)^power above ``start`` for side 1, or ∫ F^power below it for side −1.

        It is infinite where the tail is too heavy.
        """
        tail = self.distribution.sf if side > 0 else self.distribution.cdf
        knots = self._knots
        edges = np.maximum(knots, start) if side > 0 else np.minimum(knots, start)
        # Between a far start and the distribution, the integrand is 1.
        area = edges[0] - start if side > 0 else start - edges[-1]
        pieces = [
            (lower, upper) for lower, upper in itertools.pairwise(edges) if np.any(upper > lower)
        ]
        if self.discrete:
            return area + sum(_sum_between(lambda y: tail(y) ** power, *piece) for piece in pieces)
        # In u, where y = median + unit · sinh(u), even a power tail is smooth.
        median, quartiles = knots[len(_TAILS)], knots[len(_TAILS) + 1] - knots[len(_TAILS) - 1]
        unit = np.where(quartiles > 0, quartiles, np.fmax(knots[-1] - knots[0], np.spacing(1.0)))
        for piece in pieces:
            lower, upper = np.arcsinh((np.array(piece) - median) / unit)
            u = lower + np.outer(_NODES + 1, (upper - lower) / 2)
            heights = tail(median + unit * np.sinh(u)) ** power * unit * np.cosh(u)
            area += (upper - lower) / 2 * (_WEIGHTS @ heights)
        return area + self._remainder(knots[::side], power)

    def _remainder(self, knots: np.ndarray, power: int) -> np.ndarray:
        """The area past the last knot, for a tail that goes on as a power of y."""
        inner, outer = np.abs(np.diff(knots[-3:], axis=0))
        # Against an end of the support, the gaps are rounding error.
        open_ended = inner > 1e-6 * np.abs(knots[-1] - knots[len(_TAILS)])
        with np.errstate(divide="ignore", invalid="ignore"):
            growth = np.where(open_ended & (outer > inner), outer / inner, 1.0)
            shape = np.log(growth) / np.log(_TAILS[-2] / _TAILS[-1])
            rest = _TAILS[-1] ** power * outer / (1 - 1 / growth) * shape / (power - shape)
        return np.where(shape > power - 1e-3, np.inf, np.where(shape > 0, rest, 0.0))


def _sum_between(function: Any, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Σ function(k) for whole k from ``lower`` to ``upper`` − 1; a long run goes by cells."""
    cells = int(min(np.max(upper - lower), _CELLS))
    edges = np.round(np.linspace(lower, upper, cells + 1))
    sizes = np.diff(edges, axis=0)
    middles = edges[:-1] + np.maximum(sizes - 1, 0) / 2
    values = function(np.floor(middles))
    if np.any(sizes > 1):
        values = (values + function(np.ceil(middles))) / 2
    return np.sum(sizes * values, axis=0)
