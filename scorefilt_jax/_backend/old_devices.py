"""A stack of series that stays on the devices between compiled calls."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from scorefilt_jax._backend import devices

_SPLIT = PartitionSpec("series")
_OPTIONS_FOR_JAX_0_10 = {
    # XLA's older CPU code generator is as good here, in half the time.
    "xla_cpu_use_fusion_emitters": False,
    # Handing tiny operations to other threads costs more than it saves.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_COMPILER_OPTIONS = _OPTIONS_FOR_JAX_0_10 if jax.__version_info__ < (0, 11) else {}
# Set to keep traces between processes. It takes what names a function, it, and its arguments.
trace_with: Callable[..., Any] | None = None


def _mesh() -> Mesh:
    return Mesh(jax.local_devices(backend=devices.platform()), ("series",))


class _Static:
    """The part of a pytree that is not arrays. It is a pytree with no leaves, hashed once."""

    def __init__(self, structure: Any, constants: tuple[Any, ...]) -> None:
        self.structure, self.constants = structure, constants
        self._hash = hash((structure, constants))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and vars(self) == vars(other)

    def __reduce__(self) -> Any:
        # Equinox's modules survive pickling, but their structures do not.
        return _Static.like, (self.structure.unflatten([0] * len(self.constants)), self.constants)

    @classmethod
    def like(cls, tree: Any, constants: tuple[Any, ...]) -> "_Static":
        return cls(jax.tree.structure(tree), constants)

    def join(self, arrays: Sequence[Any]) -> Any:
        leaves = (c if a is None else a for a, c in zip(arrays, self.constants, strict=True))
        return self.structure.unflatten(leaves)


jax.tree_util.register_static(_Static)


def _split(tree: Any) -> tuple[list[Any], _Static]:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf if eqx.is_array(leaf) else None for leaf in leaves]
    constants = (
        leaf if array is None else None for leaf, array in zip(leaves, arrays, strict=True)
    )
    return arrays, _Static(structure, tuple(constants))


def _is_large_on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.size > (2**13 if devices.on_cpu() else 64)


def shapes_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """``eqx.filter_eval_shape``, remembered: tracing costs far more than checking a series."""
    arrays, static = _split(arguments)
    kinds = tuple(None if array is None else (array.shape, array.dtype) for array in arrays)
    return _shapes_of(function, static, kinds)


@functools.lru_cache(maxsize=256)
def _shapes_of(function: Callable[..., Any], static: _Static, kinds: tuple[Any, ...]) -> Any:
    arrays = [kind and jax.ShapeDtypeStruct(*kind) for kind in kinds]
    return eqx.filter_eval_shape(function, *static.join(arrays))


class Resident:
    """A tuple of pytrees whose arrays share a leading axis of series.

    The axis is split over this host's devices if their number divides it.
    """

    def __init__(self, tree: tuple[Any, ...]) -> None:
        arrays, self._static = _split(tree)
        count = len(jax.tree.leaves(arrays)[0])
        self.devices = 1 if count % devices.count() else devices.count()
        if self.devices > 1:
            arrays = jax.device_put(arrays, NamedSharding(_mesh(), _SPLIT))
        else:
            # A compiled call takes in a small array several times faster than ``device_put``.
            arrays = [jax.device_put(a) if _is_large_on_host(a) else a for a in arrays]
        self._arrays = arrays

    @property
    def tree(self) -> tuple[Any, ...]:
        return self._static.join(self._arrays)

    def run(self, function: Callable[..., Any], *options: Any, rows: tuple[Any, ...] = ()) -> Any:
        """``function(*tree, *rows, *options)``, compiled, on each device's share of the series.

        ``rows`` are more arrays to split; ``options`` are any pytrees, which every device gets
        whole. The arrays of the result have the leading axis too.
        """
        return self.bind(function, *options)(*rows)

    def bind(self, function: Callable[..., Any], *options: Any) -> Callable[..., Any]:
        """``run`` as a function of the ``rows`` alone, for many short calls."""
        tree, parts = (self._arrays, self._static), _split(options)

        def call(*rows: Any) -> Any:
            arrays, static = _compiled(function, self.devices > 1, tree, rows, parts)
            return static.join(arrays)

        return call


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=_COMPILER_OPTIONS)
def _compiled(function: Any, sharded: bool, tree: Any, rows: Any, options: Any) -> Any:
    def on_one_device(tree: Any, rows: Any, options: Any) -> Any:
        return _split(function(*tree[1].join(tree[0]), *rows, *options[1].join(options[0])))

    if sharded:
        on_one_device = jax.shard_map(
            on_one_device,
            mesh=_mesh(),
            in_specs=(_SPLIT, _SPLIT, PartitionSpec()),
            out_specs=_SPLIT,
            check_vma=False,
        )
    elif trace_with is not None:
        return trace_with(function, on_one_device, tree, rows, options)
    return on_one_device(tree, rows, options)
