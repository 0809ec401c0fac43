"""Many one-dimensional distributions at once, with the integrals that scores and risk need."""

import functools
import itertools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from scorefilt_jax.densities import Density, MultivariateNormal, MultivariateStudentT
from scorefilt_jax.densities.base import scipy_stats
from scorefilt_jax.densities.quantiles import bisect

# Integrals are cut at the quantiles with these tail probabilities. Powers of two keep 1 − p exact,
# and the last three are evenly spaced so that they show how fast the tail falls.
_TAILS = 2.0 ** -np.array([2, 4, 6, 9, 12, 16, 22, 28, 34, 40])
_LEVELS = np.concatenate([_TAILS[::-1], [0.5], 1 - _TAILS])
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)
_CELLS = 48


def has_marginals(density: Density) -> bool:
    """Whether each column of a row has a known distribution function."""
    stated = type(density).distribution is not Density.distribution
    return stated or isinstance(density, MultivariateNormal | MultivariateStudentT)


def frozen(density: Density, values: dict[str, np.ndarray]) -> Any:
    """The distributions at these parameters; the columns of vector rows join the last axis."""
    p = SimpleNamespace(**values)

    def flat(rows: np.ndarray) -> np.ndarray:
        return rows.reshape(*rows.shape[:-2], -1)

    if isinstance(density, MultivariateStudentT):
        df = np.broadcast_to(p.df[..., None], p.scale.shape)
        return scipy_stats().t(flat(df), flat(p.location), flat(p.scale))
    if isinstance(density, MultivariateNormal):
        return scipy_stats().norm(flat(p.mean), flat(p.variance) ** 0.5)
    return density.distribution(p)


@dataclass(frozen=True)
class Mixture:
    """Weighted sums of distributions whose parameters have the shape (components, rows)."""

    components: Any
    weights: np.ndarray
    discrete: bool

    def cdf(self, y: Any) -> np.ndarray:
        return self._average(self.components.cdf, y)

    def sf(self, y: Any) -> np.ndarray:
        return self._average(self.components.sf, y)

    def _average(self, function: Any, y: np.ndarray) -> np.ndarray:
        if np.ndim(y) > 1:
            return np.stack([self._average(function, row) for row in y])
        return self.weights @ function(y)

    def ppf(self, q: float) -> np.ndarray:
        each = self.components.ppf(q)
        lower, upper = each.min(axis=0) - self.discrete, each.max(axis=0)
        return bisect(self.cdf, np.asarray(q), lower, upper, self.discrete)


@dataclass(frozen=True, eq=False)
class Marginals:
    """A flat vector of distributions.

    Attributes:
        distribution: An object with SciPy's ``cdf``, ``sf`` and ``ppf``.
        discrete: Whether the values are whole numbers.
    """

    distribution: Any
    discrete: bool = False

    def quantile(self, probability: float) -> np.ndarray:
        return self.distribution.ppf(probability) + 0.0  # never minus zero

    @functools.cached_property
    def _knots(self) -> np.ndarray:
        return np.stack([self.quantile(level) for level in _LEVELS])

    def mean(self) -> np.ndarray:
        """NaN where there is none."""
        if hasattr(self.distribution, "mean"):
            mean = self.distribution.mean()
        else:
            median = self.quantile(0.5)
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
