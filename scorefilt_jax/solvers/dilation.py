"""Gradient descent with Shor's space dilation, which does not stall on corners."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.trees import select


def unit(vector: Array) -> Array:
    size = jnp.sqrt(linalg.total(vector**2))
    return vector / jnp.where(size > 0, size, 1.0)


class Descent(NamedTuple):
    """The state of a search that needs only the slope at each ``point``."""

    point: Array
    metric: Array  # maps the dilated space back to the original one
    slope: Array  # where the current line began
    direction: Array
    length: Array

    @classmethod
    def at(cls, point: Array) -> Self:
        zero, identity = jnp.zeros_like(point), jnp.eye(len(point), dtype=point.dtype)
        return cls(point, identity, zero, zero, jnp.asarray(0.5, point.dtype))

    def after(self, value: Array, slope: Array, safe: Array) -> "Descent":
        """Go on along the line while it falls; then shrink the space across the turn, and turn.

        Where the value or the slope is not finite, go halfway back to a ``safe`` point.
        """
        across = unit(linalg.matmul(slope - self.slope, self.metric))
        metric = self.metric - 0.6 * jnp.outer(linalg.matmul(self.metric, across), across)
        direction = linalg.matmul(metric, unit(linalg.matmul(slope, metric)))
        turned = Descent(self.point, metric, slope, direction, 0.95 * self.length)
        falling = linalg.matmul(self.direction, slope) > 0
        line = select(falling, self._replace(length=1.1 * self.length), turned)
        onward = line._replace(point=self.point - line.length * line.direction)
        back = self._replace(
            point=(self.point + safe) / 2, direction=jnp.zeros_like(slope), length=self.length / 2
        )
        return select(jnp.isfinite(value) & jnp.all(jnp.isfinite(slope)), onward, back)
