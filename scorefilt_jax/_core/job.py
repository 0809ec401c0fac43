"""Pure work on one series, in the form that the host can batch, slice and interrupt."""

import abc
from typing import Any, Generic, NamedTuple, TypeVar

import jax
from jax import Array

from scorefilt_jax._core.linalg import SMALL
from scorefilt_jax._core.module import Module

State = TypeVar("State")
Result = TypeVar("Result")


class Series(NamedTuple):
    """A prepared model with its data.

    Attributes:
        length: The true number of rows, if there may be padding after them.
        extra: Anything else that a job takes for each series, and that has no rows.
        marks: A flag for each row, if a job takes any.
    """

    model: Any
    y: Any
    x: Any = None
    length: Any = None
    extra: Any = None
    marks: Any = None

    @property
    def options(self) -> dict[str, Array]:
        """What the model's ``filter`` or ``smooth`` must be told."""
        padded = self.length is not None and self.model.takes_padding(self.x)
        return {"length": self.length} if padded else {}

    @property
    def is_small(self) -> bool:
        """Whether a step of its filter is only a few operations on single numbers."""
        return self.model.state_size(self.x) <= SMALL


class Task(abc.ABC, Generic[State, Result]):
    """A job under way on one series. It exists only inside compiled code."""

    @abc.abstractmethod
    def first(self) -> State: ...

    @abc.abstractmethod
    def advance(self, state: State) -> State:
        """One round of the work."""

    @abc.abstractmethod
    def is_done(self, state: State) -> Array: ...

    @abc.abstractmethod
    def result(self, state: State) -> Result: ...

    def last(self) -> State:
        """The state after all the rounds."""
        return jax.lax.while_loop(lambda state: ~self.is_done(state), self.advance, self.first())


class Job(Module, Generic[Result]):
    """A pure function of one series. Its options are its fields."""

    @abc.abstractmethod
    def __call__(self, series: Series) -> Result: ...

    def task(self, series: Series) -> Task[Any, Result] | None:
        """The same work in rounds, if it can be long."""
        return None

    def is_brief(self, series: Series) -> bool:
        """Whether the work on one such series is so little that calling for it takes as long."""
        return False

    def suits_lanes(self, series: Series) -> bool:
        """Whether series like this one gain from sharing a CPU's vector lanes."""
        return False
