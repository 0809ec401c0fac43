"""The time loop, and what XLA needs to run it fast on each device."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax import Array

from scorefilt_jax._backend import cpu_scan, devices, scanning
from scorefilt_jax._backend.kernels import scan as kernel_scan

scanning.compile_by(cpu_scan.run, "cpu")
scanning.compile_by(kernel_scan.run, "cuda")


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    first: Any,
    rows: Any,
    reverse: bool = False,
    count: Array | None = None,
) -> tuple[Any, Any]:
    """``lax.scan`` as one function on a CPU, and as one kernel on a GPU.

    The rows from ``count`` on are padding. The loop may skip any of them, whose outputs are then
    zero, so nothing that is used may depend on whether it does.
    """
    device = devices.suited(cpu_scan, kernel_scan)
    return scanning.scan(step, first, rows, reverse, count, device.differentiable)


def each(function: Callable[..., Any], *stacks: Any) -> Any:
    """``function`` along a leading axis: in turn on a CPU, so that no series waits for another."""
    arrays, others = eqx.partition(stacks, eqx.is_array)

    def one(arrays: Any) -> Any:
        return function(*eqx.combine(arrays, others))

    return jax.lax.map(one, arrays) if devices.on_cpu() else jax.vmap(one)(arrays)


def iterate(
    improve: Callable[[Any], Any], done: Callable[[Any], Any], first: Any, limit: int
) -> Any:
    """Apply ``improve`` until ``done``, at most ``limit`` times: a solver inside a time step."""
    return jax.lax.while_loop(
        lambda pair: (pair[0] < limit) & ~done(pair[1]),
        lambda pair: (pair[0] + 1, improve(pair[1])),
        (0, first),
    )[1]
