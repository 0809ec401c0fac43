"""The time loop, and what XLA needs to run it fast on each device."""

import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxprs_in_params

from scorefilt_jax._core.kernels import scan as kernel_scan

_RUNTIME_OPERATIONS = re.compile(
    "^(cholesky|eigh?|lu|qr|svd|schur|sort|top_k|fft|ffi_call)$|^scatter|^debug|_solve$|callback"
)


def platform() -> str:
    """Where work runs, which ``jax.default_device`` can change."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen)


def on_cpu() -> bool:
    return platform() == "cpu"


def device_count() -> int:
    """The number of this host's devices that share a batch."""
    return jax.local_device_count(platform())


def one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA:CPU to compile ``function`` as one piece of machine code.

    Otherwise it may dispatch a loop body operation by operation, about ten times slower. The
    request survives ``vmap`` and forward derivatives, but on JAX 0.10 not the backward pass of
    a gradient taken outside. ``function`` takes and returns pytrees of arrays. If it needs the
    runtime, as LAPACK, sorts and long sums do, it is compiled in the ordinary way. A ``vmap``
    outside hides how long a sum becomes; ``call_with_derivative`` asks after all batching.
    """
    if not on_cpu():
        return function

    # XLA aborts the process if it optimises away every use of one of the call's arguments. The
    # first barrier stops it from folding constants in, and the witness reads each argument.
    @jax.jit
    def inner(*arguments: Any) -> Any:
        leaves = [leaf for leaf in jax.tree.leaves(arguments) if leaf.size]
        witness = sum(jnp.ravel(leaf)[0].astype(jnp.float32) for leaf in leaves)
        return function(*arguments), witness

    def call(*arguments: Any) -> Any:
        arguments = jax.lax.optimization_barrier(arguments)
        result, witness = inner(*arguments)
        if _needs_runtime(inner.trace(*arguments).jaxpr.jaxpr):
            return result
        witness = set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
        return jax.tree.map(lambda leaf: jax.lax.optimization_barrier((leaf, witness))[0], result)

    return call


def _needs_runtime(jaxpr: Any) -> bool:
    return any(
        _RUNTIME_OPERATIONS.search(equation.primitive.name)
        or _is_large_sum(equation)
        or any(_needs_runtime(inner) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _is_large_sum(equation: Any) -> bool:
    """Whether XLA may hand the operation to a library kernel, as it does from 4096 entries."""
    summing = equation.primitive.name.startswith(("reduce", "dot_general", "cum", "conv_general"))
    return summing and any(operand.aval.size >= 2048 for operand in equation.invars)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], first: Any, rows: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """``lax.scan``; on a GPU, as one kernel."""
    if on_cpu():
        # Unrolling would only make the body too large to compile as one function.
        return jax.lax.scan(step, first, rows, reverse=reverse)
    return kernel_scan.scan(step, first, rows, reverse)


def each(function: Callable[..., Any], *stacks: Any) -> Any:
    """``function`` along a leading axis: in turn on a CPU, so that no series waits for another."""
    arrays, others = eqx.partition(stacks, eqx.is_array)

    def one(arrays: Any) -> Any:
        return function(*eqx.combine(arrays, others))

    return jax.lax.map(one, arrays) if on_cpu() else jax.vmap(one)(arrays)


def iterate(
    improve: Callable[[Any], Any], done: Callable[[Any], Any], first: Any, limit: int
) -> Any:
    """Apply ``improve`` until ``done``, at most ``limit`` times: a solver inside a time step."""
    return jax.lax.while_loop(
        lambda pair: (pair[0] < limit) & ~done(pair[1]),
        lambda pair: (pair[0] + 1, improve(pair[1])),
        (0, first),
    )[1]


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """``jnp.where`` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
