"""The time loop, and what XLA needs to run it fast on each device."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from scorefilt_jax._core import cpu_scan, scanning
from scorefilt_jax._core.kernels import scan as kernel_scan

scanning.compile_by(cpu_scan.run, "cpu")
scanning.compile_by(kernel_scan.run, "cuda")


def platform() -> str:
    """Where work runs, which ``jax.default_device`` can change."""
    chosen = jax.default_device.value or jax.default_backend()
    return getattr(chosen, "platform", chosen)


def on_cpu() -> bool:
    return platform() == "cpu"


def device_count() -> int:
    """The number of this host's devices that share a batch."""
    return jax.local_device_count(platform())


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]], first: Any, rows: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """``lax.scan`` as one function on a CPU, and as one kernel on a GPU."""
    device = cpu_scan if on_cpu() else kernel_scan
    return scanning.scan(step, first, rows, reverse, device.differentiable)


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
