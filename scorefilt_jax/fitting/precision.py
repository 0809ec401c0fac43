"""How well the data pin the parameters down."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from scorefilt_jax._core.space import Coordinates
from scorefilt_jax.solvers.minimiser import FLAT, Hessian


class Precision(NamedTuple):
    """Both run over the entries of the free parameters, in the order of their names."""

    covariance: Array
    identified: Array


def precision(coordinates: Coordinates, vector: Array, hessian: Hessian) -> Precision:
    """From the Hessian of the cost. A value that moves along a flat axis is not identified."""

    def natural(vector: Array) -> Array:
        values = coordinates.to_model(vector).parameters()
        return ravel_pytree({name: values[name] for name in coordinates.names})[0]

    slopes = jax.jacfwd(natural)(vector)
    squares = (slopes @ hessian.axes) ** 2
    on_flat = jnp.sum(squares * (hessian.curvatures <= FLAT), axis=1)
    return Precision(
        slopes @ hessian.inverse() @ slopes.T, on_flat < 1e-4 * jnp.sum(squares, axis=1)
    )


def sandwich(
    log_densities: Callable[[Any], Array], model: Any, names: tuple[str, ...], covariance: Array
) -> Array:
    """The covariance that holds even if the density is wrong, from the spread of the scores."""
    values, unravel = ravel_pytree({name: model.parameters()[name] for name in names})

    def by_row(values: Array) -> Array:
        return log_densities(model.with_parameters(unravel(values)))

    influence = jax.vmap(lambda row: jax.jvp(by_row, (values,), (row,))[1])(covariance)
    return influence @ influence.T
