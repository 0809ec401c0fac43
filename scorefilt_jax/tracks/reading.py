"""From a file or a DataFrame to fixes and their errors."""

import os
import warnings
from typing import Any

import numpy as np
import pandas as pd

from scorefilt_jax import io
from scorefilt_jax.io.writing import PathLike
from scorefilt_jax.tracks.columns import Choices, expected_names, recognise, with_time
from scorefilt_jax.tracks.coordinates import check_steps, coordinate_system
from scorefilt_jax.tracks.errors import Errors, read_errors
from scorefilt_jax.tracks.fixes import Fixes, read_fixes
from scorefilt_jax.tracks.identity import check_for_merged_animals, refuse_row_numbers
from scorefilt_jax.tracks.order import InOrder


def read_export(
    data: pd.DataFrame | PathLike,
    columns: Choices | None = None,
    crs: str | int | None = None,
    date_order: str | None = None,
    time_unit: str | None = None,
    **reading: Any,
) -> tuple[Fixes, Errors, dict[str, str]]:
    """The fixes, their errors and the column of each role, for the arguments of ``fit``."""
    chosen, system = dict(columns or {}), coordinate_system(crs)
    if isinstance(data, pd.DataFrame):
        table = io.Table.from_frame(data, **reading)
    elif isinstance(data, str | os.PathLike):
        table = io.read_table(data, expected_names(chosen), **reading)
    else:
        raise TypeError(f"data must be a DataFrame or a path, not {type(data).__name__}")
    if not len(table):
        raise ValueError("the table has no rows")
    table, timed = with_time(table, chosen)
    roles = recognise(table, timed, projected=system is not None and system.is_projected)
    fixes = read_fixes(table, roles, date_order, time_unit, system)
    sequence = InOrder.of(fixes.unused == "", fixes.animal, fixes.time, fixes.lon, fixes.lat)
    if "id" in roles:
        refuse_row_numbers(roles["id"], fixes.animal)
    if "id" not in chosen:
        check_for_merged_animals(table, roles, sequence)
    if system is None:
        check_steps(roles, sequence)
    _warn_of_bare_dates(roles["time"], sequence)
    return fixes, read_errors(table, roles), roles


def _warn_of_bare_dates(name: str, fixes: InOrder) -> None:
    time, shared = fixes.time, np.sum(fixes.hours(*fixes.steps()) == 0)
    if shared > len(time) / 10 and np.all(time == time.astype("datetime64[D]")):
        warnings.warn(
            f"column {name!r} has no time of day, so {shared} fixes share a midnight with another; "
            "if a column holds it, name that with --clock",
            stacklevel=2,
        )
