"""A derivative that is NaN for whoever asks for it, and for no one else.

Multiplying a tangent by NaN would also spoil the results that have nothing to do with it, since
reverse mode passes zeros through the same product.
"""

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from scorefilt_jax._backend import jaxprs
from scorefilt_jax._backend.derivative import call_with_derivative

_spoil = Primitive("nan_unless_zero")
_spoil.multiple_results = True


def spoiled(tangent: Array) -> Array:
    """NaN wherever the tangent, or in reverse mode the cotangent, is not zero."""
    return _spoil.bind(tangent)[0]


def without_derivative(value: Array, cause: Array | None) -> Array:
    """``value``, whose derivative is NaN in all that ``cause`` depends on.

    ``cause`` has the leading axes of ``value``.
    """
    if cause is None or not jaxprs.is_tracing():
        return value
    cause = cause.reshape(cause.shape + (1,) * (value.ndim - cause.ndim))
    cause = jnp.broadcast_to(cause, value.shape)
    return value + call_with_derivative(jnp.zeros_like, lambda *rule: spoiled(rule[2]), cause)


def _evaluate(tangent: Array) -> list[Array]:
    return [jnp.where(tangent == 0, tangent, jnp.nan)]


def _transpose(cotangents: list[Array], _: object) -> list[Array | None]:
    return [None if isinstance(cotangents[0], ad.Zero) else spoiled(cotangents[0])]


_spoil.def_impl(_evaluate)
_spoil.def_abstract_eval(lambda kind: [kind])
ad.primitive_jvps[_spoil] = lambda values, tangents: (_spoil.bind(*values), _spoil.bind(*tangents))
ad.primitive_transposes[_spoil] = _transpose
jaxprs.batch_by(_spoil, lambda values, axes: _spoil.bind(jnp.moveaxis(values[0], axes[0], 0)))
mlir.register_lowering(_spoil, mlir.lower_fun(_evaluate))
