"""What an optimiser may move in a model: free values of its parameters, and weights of modules."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core.constraints import Interval, Real, Stable
from scorefilt_jax._core.model import Fixed, Model, SearchSpace
from scorefilt_jax._core.space import Coordinates
from scorefilt_jax.score import RateRule, ScoreFilter, search
from scorefilt_jax.volatility.base import Volatility


class Freedom(NamedTuple):
    """A model with its fixed values in place, and all that decides the domains of the others.

    ``y`` and ``x`` are prepared data that set the units, or ``None``.
    """

    model: Model
    y: Any
    x: Any
    fixed: frozenset[str]
    constraints: SearchSpace

    @classmethod
    def of(
        cls, model: Model, y: Any, x: Any, fixed: Fixed, constraints: SearchSpace | None
    ) -> Self:
        model, held = model.holding(fixed)
        named = {model.resolve(name): rule for name, rule in (constraints or {}).items()}
        return cls(model, y, x, held | model.inert(held, x), named)

    def coordinates(self) -> Coordinates:
        model = self.model
        space = _space_without_data(model) if self.y is None else model.search_space(self.y, self.x)
        return Coordinates(model, space | self.constraints, self.fixed)

    def weights(self) -> Any:
        """The model with ``None`` for all but the arrays of the callable modules inside it."""

        def is_module(node: object) -> bool:
            return isinstance(node, eqx.Module) and callable(node) and node is not self.model

        def chosen(node: object) -> object:
            if isinstance(node, RateRule):
                return node.weights()
            return eqx.filter(node, eqx.is_inexact_array) if is_module(node) else None

        return jax.tree.map(chosen, self.model, is_leaf=is_module)


def model_at(coordinates: Coordinates, free: Mapping[str, Array], weights: Any) -> Any:
    return eqx.combine(weights, coordinates.from_free(free))


def _space_without_data(model: Model) -> SearchSpace:
    """The model's own domains, with the limits of a fit that need no data."""
    space: SearchSpace = dict(model.constraints())
    if isinstance(model, Volatility):
        return model.domains_for(jnp.zeros_like(model.mean), jnp.ones_like(model.mean))
    if isinstance(model, ScoreFilter):
        space = search.domains(model)
    is_driven = hasattr(model, "density") and getattr(model, "lags", (1,)) == (1,)
    if is_driven and isinstance(space.get("persistence"), Real):
        is_matrix = model.parameters()["persistence"].ndim == 2
        space["persistence"] = Stable() if is_matrix else Interval(-1.0, 1.0)
    if isinstance(model, ScoreFilter) and _has_gain(model):
        space["learning_rate"] = _rates_at_the_mean
    return space


def _has_gain(model: ScoreFilter) -> bool:
    """Whether the learning rate times the information, which a fit limits, is known."""
    rate = model.learning_rate
    is_diagonal = not isinstance(rate, RateRule) and rate.ndim < 2
    return is_diagonal and model.density.states_information and model.regressors != "moving"


def _rates_at_the_mean(model: ScoreFilter) -> Interval:
    no_rows = jnp.full((1, *model.density.row_shape), jnp.nan, model.mean.dtype)
    return Interval(0.0, search.largest_rate(model, model.mean, no_rows, None))
