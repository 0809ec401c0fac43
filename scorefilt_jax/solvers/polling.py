"""A direct search, for a cost whose corners or jumps have stopped the steps along its gradient.

On a corner the gradient need not vanish at a minimum. Between jumps it says nothing of them, and
may point the wrong way. So only costs are compared, in many directions and at many distances, and a
point is a minimum once a long run of these polls has found next to nothing lower.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

# In standard errors. The long ones step over the small pits that jumps leave.
DISTANCES = 4.0, 1.0, 0.25, 8.0, 2.0, 0.5, 16.0
POLLS_PER_UNKNOWN = 70
# A prime, so that each direction is tried at every distance.
_DIRECTIONS = 509


class Poll(NamedTuple):
    """Where a direct search stands.

    Attributes:
        count: The polls so far, or −1 before it has begun.
        idle: Those since the cost fell by more than is negligible.
        record: The cost after that fall.
    """

    count: Array  # type: ignore[assignment]
    idle: Array
    record: Array

    @classmethod
    def unused(cls, like: Array) -> Self:
        return cls(jnp.int32(-1), jnp.int32(0), jnp.full_like(like, jnp.inf))

    @property
    def has_begun(self) -> Array:
        return self.count >= 0

    def after(self, cost: Array, negligible: ArrayLike) -> "Poll":
        """With one more, when the lowest cost is this."""
        fell = cost < self.record - negligible
        return Poll(
            self.count + 1, jnp.where(fell, 0, self.idle + 1), jnp.where(fell, cost, self.record)
        )

    def is_over(self, size: int) -> Array:
        return self.idle >= POLLS_PER_UNKNOWN * size

    def move(self, curvatures: Array) -> Array:
        """The next one to try, along axes with these curvatures. They come in opposite pairs."""
        random, shape = np.random.default_rng(0), (_DIRECTIONS, len(curvatures))
        # Heavy tails leave some axes nearly alone, so a long move need not spoil what is settled.
        directions = random.standard_cauchy(shape)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        pair, dtype = self.count // 2, curvatures.dtype
        distance = jnp.asarray(DISTANCES, dtype)[pair % len(DISTANCES)] * (1 - self.count % 2 * 2)
        direction = jnp.asarray(directions, dtype)[pair % _DIRECTIONS]
        return distance * direction / jnp.sqrt(jnp.maximum(jnp.abs(curvatures), 4.0))
