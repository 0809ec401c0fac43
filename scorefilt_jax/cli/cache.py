"""Programs kept from one run of the command to the next.

JAX's own cache spares compiling, but not tracing, which takes as long. So the traced programs are
kept too. Only the command does so: it runs no code but the package's, which the key can cover.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jaxlib
import numpy as np
import platformdirs
import scipy
from jax import export
from jax.extend.core import Jaxpr, jaxpr_as_fun

import scorefilt_jax
from scorefilt_jax._core import devices, loop
from scorefilt_jax.io import atomic

MOST_BYTES = 10**9
_NOT_PICKLABLE = (pickle.PicklingError, TypeError, AttributeError)


@contextlib.contextmanager
def in_use(keep_traces: bool) -> Iterator[None]:
    """Use the cache in the folder that the user chose, or else in their own cache folder."""
    # By default JAX skips whatever compiles in under a second, which is most of a fit.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.values["jax_enable_compilation_cache"]:
        folder = jax.config.values["jax_compilation_cache_dir"] or _own_folder()
        jax.config.update("jax_compilation_cache_dir", folder)
        if folder and keep_traces:
            devices.trace_with = functools.partial(_trace_once, Path(folder))
    try:
        yield
    finally:
        devices.trace_with = None


def _own_folder() -> str | None:
    """The folder, cut down to its limit; ``None`` without a home to write to."""
    try:
        folder = platformdirs.user_cache_path("scorefilt", appauthor=False)
        # The cache holds code, so no one else may write to it.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    with contextlib.suppress(OSError):  # Another run may be doing the same.
        files, size = {file: file.stat() for file in folder.iterdir() if file.is_file()}, 0
        for file in sorted(files, key=lambda file: -files[file].st_mtime):
            size += files[file].st_size
            if size > MOST_BYTES:
                file.unlink()
    return str(folder) if os.access(folder, os.W_OK) else None


@functools.cache
def _surroundings() -> bytes:
    """A digest of all that a trace depends on, besides the arguments."""
    versions = [sys.version, *(m.__version__ for m in (scorefilt_jax, jax, jaxlib, eqx, np, scipy))]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("JAX_"))
    digest = hashlib.sha256(repr((versions, settings)).encode())
    for source in sorted(Path(scorefilt_jax.__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.digest()


class _KeyPickler(pickle.Pickler):
    """Writes the same bytes for equal values in every process."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, frozenset):
            return sorted(value)
        if not isinstance(value, Jaxpr):
            return None
        program = jax.jit(functools.partial(jax.core.eval_jaxpr, value), keep_unused=True)
        constants, arguments = ([v.aval for v in part] for part in (value.constvars, value.invars))
        return program.lower(constants, *arguments).as_text()


def _key(name: Any, arguments: Any) -> str:
    leaves, structure = jax.tree.flatten(arguments)
    kinds = [(array.shape, str(array.dtype), array.weak_type) for array in map(jax.typeof, leaves)]
    written = io.BytesIO()
    pickler = _KeyPickler(written)
    pickler.fast = True
    pickler.dump((_surroundings(), jax.enable_x64.value, name, structure, kinds))
    return hashlib.sha256(written.getvalue()).hexdigest()


def _trace_once(folder: Path, name: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, from a file if one has it. ``name`` determines the function."""
    # A GPU's kernels cannot be exported.
    if not (loop.on_cpu() and folder.is_dir()):
        return function(*arguments)
    try:
        path, leaves = folder / f"{_key(name, arguments)}-trace", jax.tree.leaves(arguments)
    except _NOT_PICKLABLE:
        return function(*arguments)
    try:
        program, structure = pickle.loads(zlib.decompress(path.read_bytes()))
    except (OSError, zlib.error):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        structure = jax.tree.structure(shapes)
        try:
            pickle.dumps(structure)
        except _NOT_PICKLABLE:
            return jax.tree.unflatten(structure, jaxpr_as_fun(traced)(*leaves))
        program = export.export(jax.jit(jaxpr_as_fun(traced)))(*traced.in_avals).serialize()
        with contextlib.suppress(OSError, ValueError), atomic(path, binary=True) as file:
            # Compressed for the checksum, so that a damaged file is traced again.
            file.write(zlib.compress(pickle.dumps((program, structure)), level=1))
    return jax.tree.unflatten(structure, export.deserialize(program).call(*leaves))
