"""What kind of device made each fix, from a column of sensors and one of location classes."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd

from scorefilt_jax.io import Table
from scorefilt_jax.io.table import name_key

GPS_DEVICES = ("gps", "fastloc")
FASTLOC_COUNTS = tuple(map(str, range(4, 16)))

_CLASS_DEVICES = (
    dict.fromkeys("3210ABZ", "argos")
    | dict.fromkeys(FASTLOC_COUNTS, "fastloc")
    | {"G": "gps", "GL": "geolocator"}
)
_CLASS_SPELLINGS = {"-1": "A", "-2": "B", "-9": "Z", "GPS": "G", "GLS": "GL"}
# The numbers are Movebank's sensor ids.
_SENSORS = {
    "653": "gps",
    "82798": "argos",
    **dict.fromkeys(("3886361", "gls", "gpe"), "geolocator"),
    **dict.fromkeys(("673", "radiotransmitter", "vhf"), "radio"),
    **dict.fromkeys(("1239574236", "acoustictelemetry"), "acoustic"),
    **dict.fromkeys(("2299894820", "sigfoxgeolocation", "sigfox"), "sigfox"),
}
# In this order, because "FastGPS" is Fastloc and "Argos GPS" is GPS.
_SENSOR_WORDS = {
    "fastgps": "fastloc",
    "fastloc": "fastloc",
    "gps": "gps",
    "gnss": "gps",
    "argos": "argos",
    "geolocator": "geolocator",
}


def location_class(cell: str) -> str:
    """An Argos class, G, GL or a count of satellites, from the spellings in use; or else empty."""
    code = unicodedata.normalize("NFKC", cell).upper().removesuffix(".0").removesuffix(".")
    code = code.removeprefix("LC").removeprefix("L").strip()
    code = _CLASS_SPELLINGS.get(code, code)
    return code if code in _CLASS_DEVICES else ""


def read_devices(table: Table, roles: dict[str, str]) -> tuple[np.ndarray, np.ndarray]:
    """Each row's device and location class; both are empty where the table does not say."""
    device = _translate(table, roles.get("sensor"), _device)
    if "gps" in name_key(roles["lon"]):
        device[device == ""] = "gps"
    if "quality" not in roles:
        return device, np.full(len(table), "", dtype=object)
    name = roles["quality"]
    classes = _translate(table, name, location_class)
    # A GPS fix relayed by Argos may carry the class of the message that brought it.
    by_class = np.isin(device, ("", "argos")) & ~table.blank(name)
    device[by_class] = [_CLASS_DEVICES.get(code, "argos") for code in classes[by_class]]
    if unknown := Counter(table.text(name)[by_class & (classes == "")].tolist()):
        listed = ", ".join(f"{cell[:40]!r} ({n} of the rows)" for cell, n in unknown.most_common(5))
        warnings.warn(
            f"column {name!r} has unknown location classes, which count as Argos class B: {listed}",
            stacklevel=2,
        )
    return device, classes


def _device(cell: str) -> str:
    key = name_key(cell.removesuffix(".0"))
    return _SENSORS.get(key) or next((d for word, d in _SENSOR_WORDS.items() if word in key), "")


def _translate(table: Table, name: str | None, meaning: Callable[[str], str]) -> np.ndarray:
    if name is None:
        return np.full(len(table), "", dtype=object)
    codes, spellings = pd.factorize(table.text(name).astype(object))
    return np.array([meaning(cell) for cell in spellings], dtype=object)[codes]
