"""The sets of values that a family can produce."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Support:
    """A set of observations.

    Attributes:
        description: Completes the sentence "the value is not ...".
        contains: Tests a NumPy array, by entry or by row.
        example: A member, which stands in for a missing value.
        discrete: Whether the density is a probability.
        edges: Values that, if the series holds nothing else, push the state to infinity.
    """

    description: str
    contains: Callable[[np.ndarray], Any]
    example: Any = 1.0
    discrete: bool = False
    edges: tuple[float, ...] = ()


REAL = Support("a real number", np.isfinite)
POSITIVE = Support("above zero", lambda y: y > 0)
NON_NEGATIVE = Support("zero or more", lambda y: y >= 0, edges=(0,))
COUNTS = Support(
    "a count (a whole number, zero or more)",
    lambda y: (y >= 0) & (y == np.floor(y)),
    discrete=True,
    edges=(0,),
)
BINARY = Support("0 or 1", lambda y: (y == 0) | (y == 1), discrete=True, edges=(0, 1))
