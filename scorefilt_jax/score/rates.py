"""Learning rates that change with time."""

import abc
from typing import Any

import equinox as eqx
from jax import Array

from scorefilt_jax.densities import Density


class RateRule(eqx.Module):
    """Supplies the learning rate for each row. Pass one as ``ScoreFilter(learning_rate=...)``."""

    def start(self) -> Any:
        """The rule's memory before the first row: a pytree of float arrays, or ``None``."""
        return None

    @abc.abstractmethod
    def __call__(
        self, memory: Any, density: Density, prediction: Array, y: Array, observed: Array, x: Any
    ) -> tuple[Array, Any]:
        """The rate for this row (a number, a diagonal or a matrix), and the next memory.

        ``x`` is the row of inputs. Where ``observed`` is false, ``y`` is a placeholder and the
        rate is not used.
        """
