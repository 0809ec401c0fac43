"""Distribution functions for families that SciPy lacks, or inverts one row at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Quantiles:
    """The part of a frozen SciPy distribution that forecasts and residuals use."""

    below: Function
    above: Function
    inverse: Function

    def cdf(self, y: Any) -> np.ndarray:
        """The probability of ``y`` or less."""
        return self.below(np.asarray(y, dtype=float))

    def sf(self, y: Any) -> np.ndarray:
        """The probability of more than ``y``."""
        return self.above(np.asarray(y, dtype=float))

    def ppf(self, q: Any) -> np.ndarray:
        """The smallest value whose ``cdf`` reaches ``q``; NaN unless 0 ≤ q ≤ 1."""
        q = np.asarray(q, dtype=float)
        with np.errstate(divide="ignore"):
            return self.inverse(np.where((q >= 0) & (q <= 1), q, np.nan))


def bisect(cdf: Function, q: np.ndarray, lower: Any, upper: Any, whole: bool = False) -> np.ndarray:
    """The smallest value above ``lower``, up to ``upper``, at which ``cdf`` reaches ``q``."""
    q, lower, upper = np.broadcast_arrays(q, lower, upper)
    for _ in range(54):
        if whole and not np.any(upper - lower > 1):
            break
        middle = np.ceil((lower + upper) / 2) if whole else (lower + upper) / 2
        reached = cdf(middle) >= q
        lower, upper = np.where(reached, lower, middle), np.where(reached, middle, upper)
    return np.where(np.isnan(q), np.nan, upper)
