"""The sets of values that a family can produce."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

# Checks on the host must not compile, so a test uses only what both kinds of array have.
Rows = TypeVar("Rows", np.ndarray, Array)


@dataclass(frozen=True)
class Support:
    """A set of observations.

    Attributes:
        description: Completes the sentence "the value is not ...".
        contains: Tests an array of rows, by entry or by row. Traced rows are checked only if it
            takes JAX arrays as well as NumPy's.
        example: A member, which stands in for a missing value.
        discrete: Whether the density is a probability.
        atom: The one value, if any, at which a continuous density is a probability.
        circular: Whether values a whole turn apart are the same.
    """

    description: str
    contains: Callable[[Any], Any]
    example: Any = 1.0
    discrete: bool = False
    atom: float | None = None
    circular: bool = False


def inside_unit_interval(draw: Array) -> Array:
    """A draw that rounding has not put on 0 or 1, where its log density would be infinite."""
    limits = jnp.finfo(draw.dtype)
    return jnp.clip(draw, limits.tiny, 1 - limits.eps)


def is_count(y: Rows) -> Rows:
    return (y >= 0) & (y == y.round())


REAL = Support("a real number", lambda y: abs(y) < np.inf)
POSITIVE = Support("above zero", lambda y: y > 0)
NON_NEGATIVE = Support("zero or more", lambda y: y >= 0)
UNIT_INTERVAL = Support("strictly between 0 and 1", lambda y: (y > 0) & (y < 1), example=0.5)
COUNTS = Support("a count (a whole number, zero or more)", is_count, discrete=True)
INTEGERS = Support("a whole number", lambda y: y == y.round(), discrete=True)
BINARY = Support("0 or 1", lambda y: (y == 0) | (y == 1), discrete=True)
# Wide enough for a circle cut anywhere, and narrow enough to catch degrees.
ANGLES = Support(
    "an angle in radians, at most two turns from zero",
    lambda y: abs(y) <= 4 * np.pi,
    circular=True,
)
