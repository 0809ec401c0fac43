"""Turning what users pass into checked floating-point arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scorefilt_jax._core.arrays import is_traced, require
from scorefilt_jax._host.labels import is_pandas

MISALIGNED = "x and y have different indexes; align them, or pass x.to_numpy()"


def as_rows(values: Any, name: str = "y") -> Any:
    """A float array with one row per time step: NumPy if concrete, JAX if traced.

    Masked entries, ``None`` and ``pandas.NA`` become NaN.
    """
    rows = _as_floats(values, name)
    if not is_traced(rows):
        require(~np.isinf(rows), rows, name, "is infinite; write NaN for a missing value")
    return rows


def _as_floats(values: Any, name: str) -> Any:
    if is_traced(values):
        return jnp.asarray(values, dtype=float)
    try:
        if is_pandas(values):
            rows = values.astype("Float64") if np.any(values.dtypes == "object") else values
            _require_real(np.atleast_1d(rows.dtypes))
            rows = rows.to_numpy(dtype=float, na_value=np.nan)
        else:
            rows = np.ma.asarray(values) if np.ma.isMaskedArray(values) else np.asarray(values)
            _require_real([rows.dtype])
            rows = np.ma.filled(rows.astype(float, copy=False), np.nan)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if rows.ndim == 0:
        raise ValueError(f"{name} must have one row per time step, but it is a single number")
    if rows.size == 0:
        raise ValueError(f"{name} is empty: its shape is {rows.shape}")
    return rows


def _require_real(dtypes: Any) -> None:
    for dtype in dtypes:
        if dtype.kind in "cmM":
            advice = "; make the times its index, with set_index" * (dtype.kind == "M")
            raise TypeError(f"it holds {dtype} values{advice}")


def as_inputs(x: Any, n_rows: int) -> Any:
    """Per-row inputs as arrays: ``None``, one array, or a dict of arrays, free of NaN."""
    if x is None:
        return None
    if isinstance(x, dict):
        return {key: _input(value, n_rows, f"x[{key!r}]") for key, value in x.items()}
    return _input(x, n_rows, "x")


def check_aligned(y: Any, x: Any) -> None:
    """Rows are matched by position, so pandas inputs that are labelled otherwise are refused."""
    for rows in x.values() if isinstance(x, dict) else [x]:
        comparable = is_pandas(y) and is_pandas(rows) and len(y) == len(rows)
        if comparable and not y.index.equals(rows.index):
            raise ValueError(MISALIGNED)


def _input(values: Any, n_rows: int, name: str) -> Any:
    rows = _as_floats(values, name)
    if len(rows) != n_rows:
        raise ValueError(f"{name} has {len(rows)} rows, but {n_rows} are needed")
    # One pass clears large inputs, which are nearly always sound.
    if not (is_traced(rows) or np.isfinite(rows).all()):
        as_rows(rows, name)
        columns = getattr(values, "columns", None)
        require(
            ~np.isnan(rows), rows, name, "is missing; inputs need a value in every row", columns
        )
    return rows


def copied(data: Any) -> Any:
    """Data for a result to keep: pandas objects and numeric arrays as they are, others as rows."""
    if isinstance(data, dict):
        return {name: copied(rows) for name, rows in data.items()}
    if data is None or isinstance(data, jax.Array):
        return data
    if is_pandas(data) or (type(data) is np.ndarray and data.dtype.kind in "biuf"):
        return data.copy()
    try:
        return as_rows(data).copy()
    except ValueError:  # A batch goes on past a series that it cannot read.
        return None
