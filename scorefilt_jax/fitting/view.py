"""A model as free real numbers, for the optimisers and samplers of other libraries."""

import functools
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import numpy as np
from jax import Array

from scorefilt_jax._backend.jaxprs import Closure, is_tracing
from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.model import Fixed, Model, SearchSpace
from scorefilt_jax._core.module import Module
from scorefilt_jax._core.trees import split
from scorefilt_jax._host import verbs
from scorefilt_jax.fitting.freedom import Freedom, model_at

Viewed = TypeVar("Viewed", bound=Model)


class _Maps:
    """From free values to a model and to the log Jacobian. No optimiser sees its numbers."""

    def __init__(self, model: Closure, log_jacobian: Closure) -> None:
        self.model, self.log_jacobian = model, log_jacobian

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        arrays, static = split((self.model, self.log_jacobian))
        return static, *(id(a) if is_traced(a) else np.asarray(a).tobytes() for a in arrays)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Maps) and self._key == other._key


class Unconstrained(Module, Generic[Viewed]):
    """A pytree of real numbers, any values of which give a valid model.

    Attributes:
        free: The free values of each parameter that is not fixed, by name.
        weights: The arrays of the modules in the model, such as a network, as a list.
    """

    free: dict[str, Array]
    weights: list[Array]
    _maps: _Maps = eqx.field(static=True)

    @property
    def model(self) -> Viewed:
        """The model with these values."""
        return _apply(self._maps.model, self.free, self.weights)

    @property
    def log_jacobian(self) -> Array:
        """log |det ∂parameters/∂free|. A sampler adds it to a log density of the parameters."""
        return _apply(self._maps.log_jacobian, self.free)

    def _printed(self) -> dict[str, object]:
        count = sum(np.size(leaf) for leaf in jax.tree.leaves(self.weights))
        return {"free": self.free} | ({"n_weights": count} if count else {})


def _apply(function: Closure, *arguments: object) -> Any:
    return function(*arguments) if is_tracing() else _compiled(function, *arguments)


@Program
def _compiled(function: Closure, *arguments: object) -> Any:
    return function(*arguments)


def unconstrained(
    model: Viewed,
    fixed: Fixed = (),
    constraints: SearchSpace | None = None,
    *,
    y: Any = None,
    x: Any = None,
) -> Unconstrained[Viewed]:
    """A view of a model in which Optax, Optimistix or NumPyro cannot leave its domain.

    Only the free values and weights are leaves of the view. Fixed values and data are held as a
    closure holds them: if they are traced, use the view inside that transformation, and return
    its ``model``.

    Args:
        model: Any model. The view starts at its values.
        fixed: As for ``fit``.
        constraints: As for ``fit``.
        y: Data, which are optional. The free values then have no units, as in ``fit``.
        x: Their inputs. A model with regressors gets its coefficients from them.

    Raises:
        ValueError: If a parameter that is not fixed lies outside its domain or on the edge. If it
            is traced, its free value is not finite instead.
    """
    if y is not None:
        model, y, x = verbs.prepare_in_time(model, y, x)
        y, x, _ = verbs.Padded.of(model, y, x)
    elif x is not None:
        raise ValueError("x sets the units together with y, so give both or neither")
    elif not isinstance(model, Model):
        raise TypeError(f"the first argument must be a model, but it is {model!r}")
    freedom = Freedom.of(model, y, x, fixed, constraints)
    # A compiled function would return even the concrete numbers of the maps as tracers.
    free, weights, maps = (_pose.function if is_tracing() else _pose)(freedom)
    for name, values in free.items():
        if not is_traced(values) and not np.isfinite(np.asarray(values)).all():
            raise ValueError(
                f"{name} is {freedom.model.parameters()[name]}, which is not strictly inside the "
                "domain that fit would search; change it, fix it, or give it another constraint"
            )
    return Unconstrained(free, weights, _Maps(*maps))


@Program
def _pose(freedom: Freedom) -> tuple[dict[str, Array], list[Array], tuple[Closure, Closure]]:
    coordinates = freedom.coordinates()
    free = coordinates.to_free(freedom.model)
    weights, structure = jax.tree.flatten(freedom.weights())

    def build(free: dict[str, Array], weights: list[Array]) -> Model:
        return model_at(coordinates, free, jax.tree.unflatten(structure, weights))

    return free, weights, (Closure(build, free, weights), Closure(coordinates.log_jacobian, free))
