"""A prior that says little, in the free coordinates of a search.

A value that can reach an end of its domain is flat in the fourth root of its distance from there.
The data then bound a variance from above even if its estimate is 0, which a flat prior in its log
would not let them do. Jeffreys' square root makes intervals too wide where the variance is truly 0.
Any other value is flat in its free coordinate: a location in itself, and a scale in its log.
"""

from typing import NamedTuple, Self

import numpy as np

from scorefilt_jax._backend.host import Numbers, numbers
from scorefilt_jax._core import constraints as domains
from scorefilt_jax._core.entries import Partly
from scorefilt_jax._core.space import Coordinates

# The data may never rule out a limit, such as infinitely many degrees of freedom. So a coordinate
# that is flat only in name is tied to its estimate, with this standard deviation.
_TETHER = 3.0
_POWER = 1 / 4


class Reference(NamedTuple):
    """For each coordinate v, exp(``rise`` · v) / cosh(``fall`` · v).

    Attributes:
        is_real: Whether it is a location, whose units may be any.
    """

    rise: Numbers
    fall: Numbers
    is_real: Numbers

    @classmethod
    def of(cls, coordinates: Coordinates) -> Self:
        rules = coordinates._rules(coordinates.model)
        parts = [_rates(rules[n], span.stop - span.start) for n, span in coordinates.slices.items()]
        rise, fall, is_real = np.concatenate(parts).T
        return cls(rise, fall, is_real > 0)

    def log_density(self, vectors: Numbers, estimate: Numbers) -> Numbers:
        """Up to a constant, along any leading axes."""
        xp, (rise, fall, is_real) = numbers(), self
        ties = ((rise == 0) & (fall == 0) & ~is_real) * (vectors - estimate) ** 2 / (2 * _TETHER**2)
        return xp.sum(rise * vectors - xp.logaddexp(fall * vectors, -fall * vectors) - ties, -1)


def _rates(domain: domains.Constraint, size: int) -> np.ndarray:
    """The fields of ``Reference``, as a row for each of a parameter's coordinates."""
    rates = np.zeros((size, 3))
    match domain:
        case Partly(domain=inner) | domains.Shared(constraint=inner):
            return _rates(inner, size)
        case domains.Positive(closed=True):
            rates[:, 0] = _POWER
        case domains.PositiveDefinite(closed=True):
            rates[: int(np.sqrt(2 * size)), 0] = _POWER
        case domains.Interval():
            rates[:, 1] = _POWER
        case domains.Stationary() | domains.Invertible():
            rates[:, 1] = 2 * _POWER
        case domains.Folded():
            rates[:, 1] = _POWER / 2  # At its fold, it is flat in the square root.
        case domains.Real():
            rates[:, 2] = 1
    return rates
