"""Which column of a tracking export holds what."""

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from scorefilt_jax.io import Table
from scorefilt_jax.io.table import name_key
from scorefilt_jax.tracks.clock import pair_date_and_clock, time_by_contents
from scorefilt_jax.tracks.devices import location_class

# Names by preference: Movebank's, then those of Argos and tag makers, then plain ones. Letter
# case, spaces and punctuation do not count, and "local time" columns are never taken unasked.
KNOWN_NAMES = {
    "id": (
        "individual-local-identifier", "individual-id", "animal-id", "id-animal", "individual",
        "animal", "animal-name", "bird-id", "deployid", "deployment-id", "track-id", "id",
        "tag-local-identifier", "tag-id", "tag", "ptt", "ptt-id", "platform-id", "platform-id-no",
        "collar-id", "id-collar", "collar", "collar-serial-number", "ctn", "device-id",
        "device-name", "dev-name", "device", "bird", "name",
    ),
    "time": (
        "timestamp", "datetime", "datetime-utc", "datetime-gmt", "timestamp-utc", "utc-datetime",
        "loc-date", "location-date", "gps-fix-time", "acquisition-time", "acq-time-utc",
        "rec-datetime", "pass-date", "date", "utc-date", "date-utc", "gmt-date", "date-gmt",
        "fix-date", "time", "utc-time", "time-utc", "gmt-time", "time-gmt", "gmt", "utc", "t",
    ),
    "clock": ("time", "utc-time", "time-utc", "gmt-time", "time-gmt"),
    "lon": (
        "location-long", "longitude", "lon", "long", "lng", "longitude-deg", "lon-deg",
        "gps-longitude", "argos-longitude",
    ),
    "lat": (
        "location-lat", "latitude", "lat", "latitude-deg", "lat-deg", "gps-latitude",
        "argos-latitude",
    ),
    "quality": (
        "argos:lc", "lc", "location-class", "loc-class", "loc-quality", "location-quality",
        "qualclass", "argos-class", "argos-location-class", "quality", "class",
    ),
    "semi_major": (
        "argos:semi-major", "error-semi-major-axis", "semi-major-axis", "semi-major", "smaj",
    ),
    "semi_minor": (
        "argos:semi-minor", "error-semi-minor-axis", "semi-minor-axis", "semi-minor", "smin",
    ),
    "orientation": (
        "argos:orientation", "error-ellipse-orientation", "ellipse-orientation", "eor",
        "orientation",
    ),
    "error": (
        "location-error-numerical", "eobs:horizontal-accuracy-estimate", "horizontal-accuracy",
        "gps-horizontal-error", "horizontal-error", "gps-error", "error-m", "error",
    ),
    "sd_east": ("x.sd",),
    "sd_north": ("y.sd",),
    "dop": (
        "gps:hdop", "hdop", "gps-horizontal-dilution", "gps:dop", "dop", "gps:pdop", "pdop",
        "gps-positional-dilution",
    ),
    "satellites": ("satellites",),
    "sensor": ("sensor-type", "sensor-type-id", "sensor", "loc-type", "type"),
    "visible": ("visible",),
    "marked": (
        "manually-marked-outlier", "algorithm-marked-outlier", "import-marked-outlier",
        "predeployment-data",
    ),
    # Not "keep" itself: aniMotum gives that name to every fix that passes its speed filter.
    "keep": ("manually-marked-valid",),
}  # fmt: skip

PROJECTED_NAMES = {
    "lon": ("utm-easting", "gps-utm-easting", "easting", "utm-x", "x", "east"),
    "lat": ("utm-northing", "gps-utm-northing", "northing", "utm-y", "y", "north"),
}
ELLIPSE = ("semi_major", "semi_minor", "orientation")
DEVIATIONS = ("sd_east", "sd_north")
_NEEDED = {"time": "times", "lon": "longitudes", "lat": "latitudes"}
_SETS = {
    ELLIPSE: "an error ellipse needs three columns",
    DEVIATIONS: "an error on each axis needs two columns",
}

Choices = Mapping[str, str | None]


def expected_names(chosen: Choices) -> list[str]:
    """Every name by which a header can be told."""
    known = [name for names in (*KNOWN_NAMES.values(), *PROJECTED_NAMES.values()) for name in names]
    return known + [name for name in chosen.values() if name]


def with_time(table: Table, chosen: Choices) -> tuple[Table, Choices]:
    """The table and the choices, with the times found by their contents if no name tells."""
    if "time" in chosen or "clock" in chosen:
        return table, chosen
    known = next(_candidates(table, "time", set(), False), None)
    table, found = time_by_contents(table, known)
    return table, chosen if found == known else {**chosen, "time": found}


def recognise(table: Table, chosen: Choices, projected: bool = False) -> dict[str, str]:
    """The table's column for each role that it has. A role chosen as ``None`` stays unfilled."""
    if unknown := set(chosen) - set(KNOWN_NAMES):
        raise ValueError(f"{min(unknown)!r} is no role of a column; use {', '.join(KNOWN_NAMES)}")
    roles = {role: table.require(name) for role, name in chosen.items() if name}
    for role in (role for role in KNOWN_NAMES if role not in chosen):
        if name := next(_candidates(table, role, set(roles.values()), projected), None):
            roles[role] = name
    for role, word in _NEEDED.items():
        if role not in roles:
            advice = ", and give --crs if they are projected" * (role != "time" and not projected)
            raise ValueError(
                f"no column of {word} was recognised among {table.listing()}; name it with "
                f"--{role} (columns={{{role!r}: ...}} in Python){advice}"
            )
    for members, need in _SETS.items():
        if missing := [role for role in members if role not in roles]:
            if any(chosen.get(role) for role in members):
                raise ValueError(f"{need}; name the one for {missing[0]}")
            roles = {role: name for role, name in roles.items() if role not in members}
    return pair_date_and_clock(table, roles, clock_chosen="clock" in chosen)


def _candidates(table: Table, role: str, taken: set[str], projected: bool) -> Iterator[str]:
    """The columns that could fill a role, best first."""
    names = (*(PROJECTED_NAMES.get(role, ()) if projected else ()), *KNOWN_NAMES[role])
    if role == "id":
        # A Fastloc file has an "Id" for each satellite.
        counts = Counter(map(name_key, table.names))
        names = tuple(sorted(names, key=lambda name: counts[name_key(name)] > 1))
    empty = []
    for name in filter(None, map(table.find, names)):
        if name in taken:
            continue
        # Movebank leaves the individual blank until tags have been assigned to animals.
        if table.blank(name).all():
            empty.append(name)
        elif _suits(table, name, role):
            yield name
    if role in _NEEDED:
        yield from empty


def _suits(table: Table, name: str, role: str) -> bool:
    """Whether a column holds what its name suggests; some names have other uses."""
    if role == "quality":
        return _holds_classes(table, name)
    if role == "satellites":
        return not np.isnan(table.numbers(name, strict=False)).all()
    # Telonics reports faults of transmission under this name.
    return not (name_key(name) == "error" and table.find("gps-fix-attempt"))


def _holds_classes(table: Table, name: str) -> bool:
    cells = Counter(table.text(name)[~table.blank(name)].tolist())
    classes = {cell: code for cell in cells if (code := location_class(cell))}
    mostly = sum(cells[cell] for cell in classes) > cells.total() / 2
    if name_key(name) in ("quality", "class"):
        # Numbers on both sides of 3, with no letter among them, are somebody's score.
        numbers = [int(code) for code in classes.values() if code.isdigit()]
        return mostly and not (len(numbers) == len(classes) and min(numbers) <= 3 < max(numbers))
    if not mostly:
        commonest = next(cell for cell, _ in cells.most_common() if cell not in classes)
        message = f"column {name!r} is not used: {commonest[:40]!r} is no location class"
        warnings.warn(message, stacklevel=2)
    return mostly
