"""From a table to fixes: who, when and where, and why a row cannot be used."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyproj
from pandas.api.extensions import ExtensionArray

from scorefilt_jax.io import Table
from scorefilt_jax.io.table import name_key
from scorefilt_jax.tracks.clock import with_clock
from scorefilt_jax.tracks.columns import KNOWN_NAMES
from scorefilt_jax.tracks.coordinates import Fault, read_positions
from scorefilt_jax.tracks.identity import read_ids
from scorefilt_jax.tracks.others import other_columns, side_by_side

_FALSE = ("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso", "onwaar")
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero", "vero", "waar")


@dataclass(frozen=True, eq=False)
class Fixes:
    """A row for each row of the table.

    Attributes:
        animal: The id as text.
        given_time: The time as it was written.
        time: The time in UTC, or NaT.
        lon: Degrees east in the table's convention, or NaN.
        lat: Degrees north, or NaN.
        unused: Why the row is left out of the fit; empty if it is not.
        keep: Whether the user says that the fix must not be flagged.
        others: The input's other columns.
    """

    animal: np.ndarray
    given_time: np.ndarray | ExtensionArray
    time: np.ndarray
    lon: np.ndarray
    lat: np.ndarray
    unused: np.ndarray
    keep: np.ndarray
    others: pd.DataFrame

    def beside(self, results: pd.DataFrame) -> pd.DataFrame:
        """``results``, which has a row for each fix, followed by the input's other columns."""
        return side_by_side(results, self.others)

    def rows_by_animal(self) -> dict[str, np.ndarray]:
        """The rows of each id, in the order in which the ids first appear."""
        codes, names = pd.factorize(self.animal)
        ends = np.cumsum(np.bincount(codes))[:-1]
        return dict(zip(names, np.split(np.argsort(codes, kind="stable"), ends), strict=True))


def read_fixes(
    table: Table,
    roles: dict[str, str],
    date_order: str | None,
    time_unit: str | None,
    crs: pyproj.CRS | None = None,
) -> Fixes:
    """Read the columns in ``roles``. A fault of one row is noted; one of the whole table raises."""
    table = with_clock(table, roles)
    time = table.times(roles["time"], date_order, time_unit)
    lon, lat, misplaced = read_positions(table, roles, crs)
    animal = read_ids(table, roles.get("id"))
    keep = _says(True, table, roles.get("keep"))
    faults = [(rows & ~keep, reason) for rows, reason in _set_aside(table, roles)]
    faults.append(((animal == "") & np.any(animal != ""), "no animal id"))
    if np.isnat(time).any():
        faults += [(table.blank(roles["time"]), "no time"), (np.isnat(time), "unreadable time")]
    unused = np.full(len(table), "", dtype=object)
    for faulty, reason in reversed(faults + misplaced):
        unused[faulty] = reason
    # A fix that is listed twice was still measured once. A copy that must be kept stands for it.
    usable = np.concatenate([np.flatnonzero((unused == "") & rows) for rows in (keep, ~keep)])
    facts = pd.DataFrame({"animal": animal, "time": time, "lon": lon % 360, "lat": lat})
    unused[usable[facts.iloc[usable].duplicated().to_numpy()]] = "repeats another fix exactly"
    # The results repeat these columns, but give coordinates only as WGS84.
    repeated = ("id", "time", "lon", "lat") if crs is None else ("id", "time")
    others = other_columns(table, {roles[role] for role in repeated if role in roles})
    return Fixes(animal, _as_given(table, roles["time"]), time, lon, lat, unused, keep, others)


def _as_given(table: Table, name: str) -> np.ndarray | ExtensionArray:
    cells = table.cells(name)
    # Typed times are held in UTC, but the caller's own may carry a zone.
    return table.originals[table.names.index(name)] if cells.dtype.kind == "M" else cells


def _set_aside(table: Table, roles: dict[str, str]) -> list[Fault]:
    """The rows that the data's owner has marked as bad."""
    marks = [roles["marked"]] if "marked" in roles else []
    if marks and name_key(marks[0]) in map(name_key, KNOWN_NAMES["marked"]):
        # Movebank has a column for each way in which a fix can come to be marked.
        marks = list(filter(None, map(table.find, KNOWN_NAMES["marked"])))
    hidden = _says(False, table, roles.get("visible")), "visible is false"
    return [hidden, *((_says(True, table, name), f"{name} is true") for name in marks)]


def _says(answer: bool, table: Table, column: str | None) -> np.ndarray:
    """The rows in which a column of true and false, if there is one, gives this answer."""
    if column is None:
        return np.zeros(len(table), dtype=bool)
    words = pd.Series(table.text(column).astype(object)).str.lower()
    known = words.isin(_FALSE + _TRUE).to_numpy() | table.blank(column)
    table.refuse(~known, column, "is neither true nor false")
    return words.isin(_TRUE if answer else _FALSE).to_numpy(copy=True)
