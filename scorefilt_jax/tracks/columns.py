"""Which column of a tracking export holds what."""

from collections.abc import Mapping

from scorefilt_jax.io import Table

# Names by preference: Movebank's, then those of Argos and tag makers, then plain ones. Letter
# case, spaces and punctuation do not count, and "local time" columns are never taken unasked.
KNOWN_NAMES = {
    "id": (
        "individual-local-identifier", "individual-id", "animal-id", "individual", "animal",
        "deployid", "deployment-id", "track-id", "id", "tag-local-identifier", "tag-id", "tag",
        "ptt", "platform-id", "platform-id-no", "collar-id", "device-id", "name",
    ),
    "time": (
        "timestamp", "datetime", "datetime-utc", "timestamp-utc", "utc-datetime", "loc-date",
        "location-date", "acquisition-time", "date", "utc-date", "date-utc", "gmt-date", "time",
        "gmt", "utc", "t",
    ),
    "clock": ("time", "utc-time", "time-utc", "gmt-time"),
    "lon": ("location-long", "longitude", "lon", "long", "lng", "longitude-deg", "lon-deg"),
    "lat": ("location-lat", "latitude", "lat", "latitude-deg", "lat-deg"),
    "quality": (
        "argos:lc", "lc", "location-class", "loc-class", "loc-quality", "location-quality",
        "qualclass", "argos-class", "quality", "class",
    ),
    "semi_major": (
        "argos:semi-major", "error-semi-major-axis", "semi-major-axis", "semi-major", "smaj",
    ),
    "semi_minor": (
        "argos:semi-minor", "error-semi-minor-axis", "semi-minor-axis", "semi-minor", "smin",
    ),
    "orientation": ("argos:orientation", "error-ellipse-orientation", "ellipse-orientation", "eor"),
    "error": (
        "location-error-numerical", "eobs:horizontal-accuracy-estimate", "horizontal-accuracy",
        "horizontal-error", "gps-error", "error-m", "error",
    ),
    "dop": ("gps:hdop", "hdop", "gps:dop", "dop"),
    "sensor": ("sensor-type", "sensor", "type"),
    "visible": ("visible",),
}  # fmt: skip

ELLIPSE = ("semi_major", "semi_minor", "orientation")

Choices = Mapping[str, str | None]


def expected_names(chosen: Choices) -> list[str]:
    """Every name by which a header can be told."""
    known = [name for names in KNOWN_NAMES.values() for name in names]
    return known + [name for name in chosen.values() if name]


def recognise(table: Table, chosen: Choices) -> dict[str, str]:
    """The table's column for each role that it has. A role chosen as ``None`` stays unfilled."""
    if unknown := set(chosen) - set(KNOWN_NAMES):
        raise ValueError(f"{min(unknown)!r} is no role of a column; use {', '.join(KNOWN_NAMES)}")
    roles = {role: table.require(name) for role, name in chosen.items() if name}
    for role, names in KNOWN_NAMES.items():
        if role in chosen:
            continue
        free = [n for n in map(table.find, names) if n is not None and n not in roles.values()]
        # Movebank leaves the individual blank until tags have been assigned to animals.
        filled = (name for name in free if not table.blank(name).all())
        if name := next(filled, free[0] if free and role in ("time", "lon", "lat") else None):
            roles[role] = name
    for role, word in (("time", "times"), ("lon", "longitudes"), ("lat", "latitudes")):
        if role not in roles:
            raise ValueError(
                f"no column of {word} was recognised among {table.listing()}; name it with "
                f"--{role} (columns={{{role!r}: ...}} in Python)"
            )
    if (
        "quality" not in chosen
        and "quality" in roles
        and not _holds_classes(table, roles["quality"])
    ):
        del roles["quality"]
    missing = [role for role in ELLIPSE if role not in roles]
    if missing and any(chosen.get(role) for role in ELLIPSE):
        raise ValueError(f"an error ellipse needs three columns; name the one for {missing[0]}")
    return {role: name for role, name in roles.items() if not (missing and role in ELLIPSE)}


def _holds_classes(table: Table, name: str) -> bool:
    """A column called "class" or "quality" may be about something other than Argos."""
    cells = table.text(name)[~table.blank(name)]
    return sum(argos_class(cell) is not None for cell in cells.tolist()) > len(cells) / 2


def argos_class(cell: str) -> str | None:
    """One of G, 3, 2, 1, 0, A, B and Z, from the spellings in use; otherwise ``None``."""
    code = cell.upper().removesuffix(".0").removeprefix("LC").removeprefix("L").strip()
    code = {"-1": "A", "-2": "B", "-9": "Z", "GPS": "G"}.get(code, code)
    return code if len(code) == 1 and code in "G3210ABZ" else None
