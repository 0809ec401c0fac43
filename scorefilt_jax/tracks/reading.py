"""From a file or a DataFrame to fixes and their errors."""

import os
from dataclasses import replace
from typing import Any

import pandas as pd

from scorefilt_jax import io
from scorefilt_jax.io.writing import PathLike
from scorefilt_jax.tracks.columns import Choices, expected_names, recognise
from scorefilt_jax.tracks.errors import Errors, read_errors
from scorefilt_jax.tracks.fixes import Fixes, read_fixes


def read_export(
    data: pd.DataFrame | PathLike,
    columns: Choices | None = None,
    crs: str | int | None = None,
    date_order: str | None = None,
    time_unit: str | None = None,
    **reading: Any,
) -> tuple[Fixes, Errors, dict[str, str]]:
    """The fixes, their errors and the column of each role, for the arguments of ``fit``."""
    chosen = dict(columns or {})
    if isinstance(data, pd.DataFrame):
        table = io.Table.from_frame(data, **reading)
    elif isinstance(data, str | os.PathLike):
        table = io.read_table(data, expected_names(chosen), **reading)
    else:
        raise TypeError(f"data must be a DataFrame or a path, not {type(data).__name__}")
    if not len(table):
        raise ValueError("the table has no rows")
    roles = recognise(table, chosen)
    fixes = read_fixes(table, roles, date_order, time_unit)
    if len(set(fixes.animal)) == len(fixes.animal) > 10:
        raise ValueError(
            f"column {roles['id']!r} differs in every row, so it names no animals; name the right "
            'one with --id, or none with --id "" (columns={"id": None} in Python)'
        )
    if isinstance(data, pd.DataFrame) and fixes.given_time.dtype.kind == "M":
        # The table holds UTC, but the caller's own times may carry a zone.
        given = data.get(roles["time"], data.index if data.index.dtype.kind == "M" else None)
        fixes = fixes if given is None else replace(fixes, given_time=given.array)
    return fixes, read_errors(table, roles), roles
