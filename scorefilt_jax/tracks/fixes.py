"""From a table to fixes: who, when and where, and why a row cannot be used."""

import re
import unicodedata
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from scorefilt_jax.io import Table
from scorefilt_jax.io.table import TEXT

_FALSE = ("false", "f", "no", "n", "0", "0.0", "falsch", "faux", "falso", "onwaar")
_TRUE = ("true", "t", "yes", "y", "1", "1.0", "wahr", "vrai", "verdadero", "vero", "waar")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)?", re.I)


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
    given_time: np.ndarray
    time: np.ndarray
    lon: np.ndarray
    lat: np.ndarray
    unused: np.ndarray
    keep: np.ndarray
    others: pd.DataFrame

    def beside(self, results: pd.DataFrame) -> pd.DataFrame:
        """``results``, which has a row for each fix, followed by the input's other columns."""
        return pd.concat([results, self.others.set_axis(results.index)], axis=1)

    def rows_by_animal(self) -> dict[str, np.ndarray]:
        """The rows of each id, in the order in which the ids first appear."""
        codes, names = pd.factorize(self.animal)
        ends = np.cumsum(np.bincount(codes))[:-1]
        return dict(zip(names, np.split(np.argsort(codes, kind="stable"), ends), strict=True))


def read_fixes(
    table: Table, roles: dict[str, str], date_order: str | None, time_unit: str | None
) -> Fixes:
    """Read the columns in ``roles``. A fault of one row is noted; one of the whole table raises."""
    table = _with_clock(table, roles)
    time = table.times(roles["time"], date_order, time_unit)
    lon, lat = (table.numbers(roles[role], strict=False) for role in ("lon", "lat"))
    _check_degrees(table, roles, lon, lat)
    animal = _animals(table, roles.get("id"))
    faults = [
        (_hidden(table, roles.get("visible")), "visible is false"),
        ((animal == "") & np.any(animal != ""), "no animal id"),
    ]
    for role, word, values in (
        ("time", "time", time),
        ("lon", "longitude", lon),
        ("lat", "latitude", lat),
    ):
        if np.any(values != values):
            faults.append((table.blank(roles[role]), f"no {word}"))
            faults.append((values != values, f"unreadable {word}"))
    faults += [
        (_looks_swapped(lon, lat), "latitude beyond 90 degrees: swapped with longitude?"),
        (_off_the_globe(lon, lat), "coordinates out of range"),
        ((lon == 0) & (lat == 0), "position 0, 0 marks a failed fix"),
    ]
    unused = np.full(len(table), "", dtype=object)
    for faulty, reason in reversed(faults):
        unused[faulty] = reason
    # A fix that is listed twice was still measured once.
    usable = np.flatnonzero(unused == "")
    facts = pd.DataFrame({"animal": animal, "time": time, "lon": lon % 360, "lat": lat})
    unused[usable[facts.iloc[usable].duplicated().to_numpy()]] = "repeats another fix exactly"
    keep, others = np.zeros(len(table), dtype=bool), pd.DataFrame(index=range(len(table)))
    return Fixes(animal, table.cells(roles["time"]), time, lon, lat, unused, keep, others)


def _with_clock(table: Table, roles: dict[str, str]) -> Table:
    """The table with the time of day joined to the date, where the two have separate columns."""
    if "clock" not in roles:
        return table
    # Spreadsheets and DataFrames hold a date as its midnight.
    dates = [re.sub(r"[ T]00:00(:00(\.0+)?)?$", "", d) for d in table.text(roles["time"]).tolist()]
    if any(map(_CLOCK.search, dates)):
        return table
    clocks, blank = table.text(roles["clock"]), table.blank(roles["clock"])
    if any(map(_CLOCK.match, clocks.tolist())):
        blank |= table.blank(roles["time"])
        joined = np.where(blank, "", np.array(dates, dtype=TEXT) + " " + clocks)
    elif any(map(_CLOCK.search, clocks.tolist())):
        joined = table.cells(roles["clock"])  # which holds the date as well
    else:
        fault = 'is no time of day such as 17:05; to go by the date alone, use --clock ""'
        table.refuse(~blank, roles["clock"], fault)
        return table
    columns = list(table.columns)
    columns[table.names.index(roles["time"])] = joined
    return replace(table, columns=tuple(columns))


def _animals(table: Table, column: str | None) -> np.ndarray:
    if column is None:
        return np.full(len(table), "", dtype=object)
    codes, spellings = pd.factorize(table.text(column).astype(object))
    # macOS and Windows store the same accented name in different ways.
    return np.array([unicodedata.normalize("NFC", s) for s in spellings], dtype=object)[codes]


def _hidden(table: Table, column: str | None) -> np.ndarray:
    if column is None:
        return np.zeros(len(table), dtype=bool)
    words = pd.Series(table.text(column).astype(object)).str.lower()
    known = words.isin(_FALSE + _TRUE).to_numpy() | table.blank(column)
    table.refuse(~known, column, "is neither true nor false")
    return words.isin(_FALSE).to_numpy()


def _looks_swapped(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    return (np.abs(lat) > 90) & ~_off_the_globe(lat, lon)


def _off_the_globe(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    return (np.abs(lon) > 360) | (np.abs(lat) > 90)


def _check_degrees(table: Table, roles: dict[str, str], lon: np.ndarray, lat: np.ndarray) -> None:
    for role, values in (("lon", lon), ("lat", lat)):
        if np.isnan(values).all():
            table.refuse(~table.blank(roles[role]), roles[role], "is not in decimal degrees")
            raise ValueError(f"column {roles[role]!r} is empty")
    if np.isnan([lon[0], lat[0]]).all() and not table.take(slice(1)).blank(roles["lon"])[0]:
        table.refuse(np.arange(len(table)) == 0, roles["lon"], "is not in decimal degrees")
    located = np.sum(~np.isnan(lon + lat))
    swapped = _looks_swapped(lon, lat)
    if swapped.sum() > max(1, 0.05 * located) and np.sum(np.abs(lon) > 90) <= 0.01 * located:
        table.refuse(
            swapped,
            roles["lat"],
            "is beyond 90 degrees, so latitude and longitude look swapped; if they are, use "
            f"--lon {roles['lat']!r} --lat {roles['lon']!r}",
        )
    if np.sum(_off_the_globe(lon, lat) & ~swapped) > located / 2:
        raise ValueError(
            f"columns {roles['lon']!r} and {roles['lat']!r} are not in degrees; convert projected "
            "coordinates to longitude and latitude first"
        )
