"""Turning what users pass into floating-point arrays, and giving pandas labels back."""

import sys
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, so that its values cannot be checked."""
    if isinstance(tree, np.ndarray):
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def as_parameter(value: Any) -> Array:
    """A float array with a fixed dtype: Python floats would retrace and get no gradient."""
    if isinstance(value, jax.Array) or is_traced(value):
        return jnp.asarray(value, dtype=float)
    # Converting on the host spares a compilation for each new shape.
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(value, dtype=float))


def _is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def as_rows(values: Any, name: str = "y") -> Any:
    """A float array with one row per time step: NumPy if concrete, JAX if traced.

    Masked entries, ``None`` and ``pandas.NA`` become NaN.
    """
    if is_traced(values):
        return jnp.asarray(values, dtype=float)
    try:
        if _is_pandas(values):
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
    require(~np.isinf(rows), rows, name, "is infinite; write NaN for a missing value")
    return rows


def missing_rows(y: np.ndarray, axes: int = 1) -> np.ndarray:
    """Where every value is NaN, for each place along the first ``axes`` axes."""
    gaps = np.isnan(y)
    return gaps.reshape(*y.shape[:axes], -1).all(axis=-1) if y.ndim > axes else gaps


def _require_real(dtypes: Any) -> None:
    for dtype in dtypes:
        if dtype.kind in "cmM":
            raise TypeError(f"it holds {dtype} values")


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
        comparable = _is_pandas(y) and _is_pandas(rows) and len(y) == len(rows)
        if comparable and not y.index.equals(rows.index):
            raise ValueError("x and y have different indexes; align them, or pass x.to_numpy()")


def _input(values: Any, n_rows: int, name: str) -> Any:
    rows = as_rows(values, name)
    if len(rows) != n_rows:
        raise ValueError(f"{name} has {len(rows)} rows, but {n_rows} are needed")
    if not is_traced(rows):
        columns = getattr(values, "columns", None)
        require(
            ~np.isnan(rows), rows, name, "is missing; inputs need a value in every row", columns
        )
    return rows


def require(valid: Any, values: Any, name: str, fault: str, columns: Any = None) -> None:
    """Raise a ``ValueError`` that names the first entry where ``valid`` is false."""
    if np.asarray(valid).all():
        return
    places = np.argwhere(~np.asarray(valid))
    first = tuple(places[0])
    where = f"row {first[0]}"
    if len(first) > 1:
        where += f", column {first[1] if columns is None else repr(columns[first[1]])}"
    others = f" ({len(places)} such values in all)" if len(places) > 1 else ""
    raise ValueError(f"{name} at {where} (counting from 0), {values[first]}, {fault}{others}")


@dataclass(frozen=True, eq=False)
class Labels:
    """The index and column names of a pandas input; both ``None`` for any other input."""

    index: Any = None
    columns: Any = None

    @classmethod
    def of(cls, data: Any) -> "Labels":
        return cls(data.index, getattr(data, "columns", None)) if _is_pandas(data) else cls()

    def attach(self, rows: Any, like_data: bool = False) -> Any:
        """``rows`` as a Series or DataFrame on the index, where it has that shape.

        ``like_data`` says that the columns are those of the data, so they take its names.
        """
        shape = np.shape(rows)
        if self.index is None or len(shape) not in (1, 2) or shape[0] != len(self.index):
            return rows
        pandas = sys.modules["pandas"]
        if len(shape) == 1:
            return pandas.Series(np.array(rows), index=self.index)
        columns = self.columns if like_data else None
        return pandas.DataFrame(np.array(rows), index=self.index, columns=columns)
