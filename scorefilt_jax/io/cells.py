"""What kind of thing each cell holds, by which a table's header, times and end are told."""

from collections.abc import Sequence

import numpy as np

from scorefilt_jax._host.dates import Dates, matches
from scorefilt_jax.io.numbers import is_missing, is_number
from scorefilt_jax.io.table import SAMPLE_ROWS, Table

EMPTY, WORD, NUMBER, DATE = range(4)


def kinds(rows: Sequence[Sequence[str]]) -> np.ndarray:
    """The kind of each cell, with short rows filled up as ``EMPTY``."""
    import pandas as pd

    sizes = np.array([len(row) for row in rows], dtype=int)
    codes, spellings = pd.factorize(pd.Series([cell for row in rows for cell in row], dtype="str"))
    cells = pd.Series(spellings)
    found = np.select([is_missing(cells), is_number(cells)], [EMPTY, NUMBER], WORD)
    if len(open_ := np.flatnonzero((found == WORD) & matches(cells, r"\D*\d.{0,60}"))):
        found[open_[Dates.of(cells.iloc[open_]).forms != ""]] = DATE
    grid = np.full((len(rows), sizes.max(initial=0)), EMPTY)
    grid[np.arange(grid.shape[1]) < sizes[:, None]] = found[codes]
    return grid


def spread(table: Table) -> np.ndarray:
    """A sample of rows from the whole length of a table."""
    return np.unique(np.linspace(0, len(table) - 1, SAMPLE_ROWS).astype(int))


def rows_of(table: Table, rows: slice | np.ndarray) -> list[tuple[str, ...]]:
    """Some rows of a table, as text."""
    part = table.take(rows)
    return list(zip(*(part.strings(j).tolist() for j in range(len(part.names))), strict=True))
