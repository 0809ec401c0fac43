"""The time loop, and what XLA needs to run it fast on each device."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

# An accelerator launches a kernel per turn of a loop, so several steps share one. On a CPU,
# unrolling only makes the loop body too large to compile as one function.
ACCELERATOR_UNROLL = 8


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def one_call(function: Callable[..., Any]) -> Callable[..., Any]:
    """Ask XLA:CPU to compile ``function`` as one piece of machine code.

    Otherwise it may dispatch a loop body operation by operation, about ten times slower. The
    request survives ``vmap`` and forward derivatives, but on JAX 0.10 not the backward pass of
    a gradient taken outside. ``function`` takes and returns pytrees of arrays, and may not
    call into LAPACK, sort or scatter.
    """
    if not on_cpu():
        return function
    inner = jax.jit(function)

    def call(*arguments: Any) -> Any:
        return set_xla_metadata(inner(*arguments), xla_cpu_small_call="true", inlineable="false")

    return call


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], first: Any, rows: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """``lax.scan``, unrolled to suit the device."""
    unroll = 1 if on_cpu() else ACCELERATOR_UNROLL
    return jax.lax.scan(step, first, rows, reverse=reverse, unroll=unroll)
