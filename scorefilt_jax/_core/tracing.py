"""Less work for JAX's tracer, which is most of the time of a first call."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.interpreters import partial_eval


def pruned(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` as the bare operations that its result needs, traced on their own.

    Each transformation that a call is nested in multiplies the cost of tracing it, and most of
    that goes to ``jax.numpy``'s wrappers and to values that a gradient computes and drops.
    """

    def call(*arguments: Any) -> Any:
        arrays, others = eqx.partition(arguments, eqx.is_array)
        traced, shapes = jax.make_jaxpr(
            lambda arrays: function(*eqx.combine(arrays, others)), return_shape=True
        )(arrays)
        jaxpr = partial_eval.dce_jaxpr(traced.jaxpr, True, instantiate=True)[0]
        results = jax.core.eval_jaxpr(jaxpr, traced.consts, *jax.tree.leaves(arrays))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return call
