"""Hessians from differences of an exact gradient."""

from typing import NamedTuple, Self

import numpy as np


class Probes(NamedTuple):
    """A small move along each axis of the last Hessian, for each of several problems.

    Each covers a small fraction of a standard error, so the accuracy does not depend on how the
    problem is scaled or conditioned.
    """

    axes: np.ndarray
    lengths: np.ndarray

    @classmethod
    def along(cls, curvatures: np.ndarray, axes: np.ndarray, epsilon: float) -> Self:
        return cls(axes, 3 * epsilon**0.25 / np.sqrt(np.maximum(np.abs(curvatures), 1.0)))

    @property
    def moves(self) -> np.ndarray:
        """A row for each axis."""
        return (self.axes * self.lengths[:, None, :]).mT

    def hessians(self, changes: np.ndarray) -> np.ndarray:
        """From the change in the gradient that each move makes."""
        lengths = self.lengths[:, :, None]
        # Each mixed derivative is measured twice; the longer move rounds less.
        weighted = changes @ self.axes * (lengths / (lengths**2 + lengths.mT**2))
        return self.axes @ (weighted + weighted.mT) @ self.axes.mT
