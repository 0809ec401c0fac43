"""Positions in WGS84 degrees, from degrees or from projected coordinates."""

import re
import warnings

import numpy as np
import pyproj

from scorefilt_jax.io import Table
from scorefilt_jax.tracks.order import InOrder
from scorefilt_jax.tracks.plane import wrap

# No animal keeps up this speed, over steps too long for the error of a fix to explain.
IMPOSSIBLE_KMH, IMPOSSIBLE_STEP_KM = 200.0, 30.0
# About a degree. A usual step as long is more likely a metre or a kilometre.
DOUBTFUL_STEP_KM = 100.0
# A projection is often used somewhat beyond the area that it was made for.
AREA_MARGIN_DEGREES = 10.0

_ASK_FOR_CRS = (
    "name their coordinate system with --crs (crs= in Python), such as EPSG:32633 for UTM zone 33N"
)

Fault = tuple[np.ndarray, str]


def coordinate_system(crs: str | int | None) -> pyproj.CRS | None:
    """What the user's ``crs`` stands for."""
    if crs is None:
        return None
    try:
        system = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError:
        system = None
    if system is None or not (system.is_projected or system.is_geographic):
        raise ValueError(
            f"crs must name a system of map coordinates, as EPSG:32633 does, not {crs!r}"
        )
    return system


def read_positions(
    table: Table, roles: dict[str, str], crs: pyproj.CRS | None
) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
    """Longitudes, latitudes, and the rows whose position cannot be used, with the reasons."""
    x, y = (table.numbers(roles[role], strict=False) for role in ("lon", "lat"))
    projected = crs is not None and crs.is_projected
    _check_numbers(table, roles, x, y, "is no number" if projected else "is not in decimal degrees")
    if not projected:
        _check_degrees(table, roles, x, y)
    elif _named_as_degrees(roles) and not _off_the_globe(x, y).any():
        raise ValueError(f"{_both(roles)} are in degrees already; leave out --crs, or name others")
    lon, lat = (x, y) if crs is None else _to_wgs84(crs, x, y)
    faults = []
    for role, word, values in (("lon", "longitude", x), ("lat", "latitude", y)):
        if np.isnan(values).any():
            faults.append((table.blank(roles[role]), f"no {word}"))
            faults.append((np.isnan(values), f"unreadable {word}"))
    failed = (x == 0) & (y == 0)
    faults += [
        (_looks_swapped(lon, lat), "latitude beyond 90 degrees: swapped with longitude?"),
        (_off_the_globe(lon, lat) | np.isnan(lon + lat), "coordinates out of range"),
        (failed, "position 0, 0 marks a failed fix"),
    ]
    return np.where(failed, 0.0, lon), np.where(failed, 0.0, lat), faults


def check_steps(roles: dict[str, str], fixes: InOrder) -> None:
    """Refuse numbers within the range of degrees that no animal could have moved by."""
    steps = fixes.steps()
    hours = fixes.hours(*steps)
    km, hours = fixes.km(*steps)[hours > 0], hours[hours > 0]
    leaps = km > np.maximum(IMPOSSIBLE_STEP_KM, IMPOSSIBLE_KMH * hours)
    if not _named_as_degrees(roles):
        leaps |= km > DOUBTFUL_STEP_KM
    if 2 * leaps.sum() > len(leaps):
        raise ValueError(
            f"{_both(roles)} do not look like degrees of one animal: the usual step would be "
            f"{np.median(km):,.0f} km in {np.median(hours):.3g} h; {_ASK_FOR_CRS}, or "
            "EPSG:4326 if they are degrees after all"
        )


def _to_wgs84(crs: pyproj.CRS, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        transformer = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True)
    except pyproj.exceptions.ProjError as error:
        raise ValueError(f"{crs.name} cannot be converted to WGS84: {error}") from None
    lon, lat = (np.where(np.isfinite(v), v, np.nan) for v in transformer.transform(x, y))
    if area := crs.area_of_use:
        width = (area.east - area.west) % 360 or 360
        east = wrap(lon - area.west - width / 2)
        beyond = np.max([abs(east) - width / 2, area.south - lat, lat - area.north], axis=0)
        if 2 * np.sum(beyond < AREA_MARGIN_DEGREES) < np.sum(~np.isnan(x + y)):
            warnings.warn(
                f"most fixes lie far outside the area of {crs.name}; check the system, its unit "
                "and which column is the easting",
                stacklevel=2,
            )
    return lon, lat


def _both(roles: dict[str, str]) -> str:
    return f"columns {roles['lon']!r} and {roles['lat']!r}"


def _named_as_degrees(roles: dict[str, str]) -> bool:
    return re.search(r"lon|lng|lat|deg|°", roles["lon"], re.I) is not None


def _looks_swapped(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    return (np.abs(lat) > 90) & ~_off_the_globe(lat, lon)


def _off_the_globe(lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
    return (np.abs(lon) > 360) | (np.abs(lat) > 90)


def _check_numbers(
    table: Table, roles: dict[str, str], x: np.ndarray, y: np.ndarray, fault: str
) -> None:
    for role, values in (("lon", x), ("lat", y)):
        if np.isnan(values).all():
            table.refuse(~table.blank(roles[role]), roles[role], fault)
            raise ValueError(f"column {roles[role]!r} is empty")
    if np.isnan([x[0], y[0]]).all() and not table.take(slice(1)).blank(roles["lon"])[0]:
        table.refuse(np.arange(len(table)) == 0, roles["lon"], fault)


def _check_degrees(table: Table, roles: dict[str, str], lon: np.ndarray, lat: np.ndarray) -> None:
    located, named = np.sum(~np.isnan(lon + lat)), _named_as_degrees(roles)
    swapped, few = _looks_swapped(lon, lat), max(1, 0.05 * located)
    if named and swapped.sum() > few and np.sum(np.abs(lon) > 90) <= 0.01 * located:
        table.refuse(
            swapped,
            roles["lat"],
            "is beyond 90 degrees, so latitude and longitude look swapped; if they are, use "
            f"--lon {roles['lat']!r} --lat {roles['lon']!r}, and if they are not degrees, --crs",
        )
    # Under a name that promises degrees, a minority of wild numbers are codes for failed fixes.
    if _off_the_globe(lon, lat).sum() > (located / 2 if named else few):
        raise ValueError(f"{_both(roles)} are not in degrees east and north; {_ASK_FOR_CRS}")
