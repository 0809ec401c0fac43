"""The input's other columns, which go through to the results."""

import itertools

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from scorefilt_jax.io import Table


def other_columns(table: Table, without: set[str]) -> pd.DataFrame:
    """The columns not named in ``without``, with the types that their source gave them."""
    places = [j for j, name in enumerate(table.names) if name not in without]
    columns = {j: table.originals[j] if table.originals else _typed(table, j) for j in places}
    frame = pd.DataFrame(columns, index=range(len(table)))
    return frame.set_axis([table.names[j] for j in places], axis=1)


def side_by_side(results: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    """Both tables, with a new name for each of ``others`` that has none of its own."""
    # A GIS or a database takes "Time" and "time" for the same name.
    ours = {name.casefold() for name in results.columns}
    theirs = {name.casefold() for name in others.columns}
    taken, names = set(ours), []
    for name in others.columns:
        stem = f"input_{name}" if name.casefold() in ours else name or "unnamed"
        spellings = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        barred = taken | (theirs - {name.casefold()})
        names.append(next(new for new in spellings if new.casefold() not in barred))
        taken.add(names[-1].casefold())
    renamed = others.set_axis(names, axis=1).set_axis(results.index)
    return pd.concat([results, renamed], axis=1)


def _typed(table: Table, place: int) -> np.ndarray | ExtensionArray:
    """Numbers if they would be written back as they were read; so 007 and 1.10 stay text."""
    cells = table.select([place]).text(table.names[place])
    missing = (cells == "") | (cells == "NA")
    filled = np.where(missing, "0", cells)
    for kind in (np.int64, np.float64):
        try:
            numbers = filled.astype(kind)
        except (ValueError, OverflowError):
            continue
        same = (numbers.astype(cells.dtype) == cells) & np.isfinite(numbers)
        if same.any() and np.all(same | missing):
            if kind is np.float64:
                return np.where(missing, np.nan, numbers)
            return pd.arrays.IntegerArray(numbers, missing) if missing.any() else numbers
    return cells.astype(object)
