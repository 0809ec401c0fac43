"""The error that each fix is said to have, as a covariance east and north in km²."""

from dataclasses import dataclass

import numpy as np

from scorefilt_jax.io import Table
from scorefilt_jax.tracks.columns import DEVIATIONS, ELLIPSE
from scorefilt_jax.tracks.devices import FASTLOC_COUNTS, GPS_DEVICES, read_devices

# Standard deviations east and north relative to class 3, as used by the R package aniMotum.
CLASS_RATIOS = {
    "3": (1.0, 1.0),
    "2": (1.54, 1.29),
    "1": (3.72, 2.55),
    "0": (13.51, 14.99),
    "A": (23.9, 22.0),
    "B": (44.22, 32.53),
}
CLASS_3_KM = 0.3
GPS_KM = 0.02
KM_PER_DOP = 0.005
# By the number of satellites: the maker's (Wildtrack's) 95% radii, as standard deviations.
FASTLOC_KM = {4: 0.257, 5: 0.057, 6: 0.029, 7: 0.020, 8: 0.016, 9: 0.014, 10: 0.013}
# Orders of magnitude, for a fix that states no error; the fit estimates a factor for each.
OTHER_DEVICES_KM = {"geolocator": 100.0, "sigfox": 5.0, "radio": 0.3, "acoustic": 0.3}


@dataclass(frozen=True, eq=False)
class Errors:
    """What the table says of each fix's error.

    Attributes:
        source: ``"gps"``, ``"dop"`` or ``"fastloc"`` for GPS; ``"ellipse"`` or ``"class 3"`` to
            ``"class B"`` for Argos; a key of ``OTHER_DEVICES_KM``; ``"stated"`` for an error in
            metres; ``"generic"`` for one on each axis of a fix not known to be GPS; or
            ``"unknown"``. The fit estimates a factor for each source.
        axes: Shape (rows, 2, 2). Each column is a principal axis of the error, east and north in
            km, as long as its standard deviation; the covariance is ``axes @ axes.T``.
    """

    source: np.ndarray
    axes: np.ndarray


def read_errors(table: Table, roles: dict[str, str]) -> Errors:
    """The best that each row offers: a stated error, or else what its kind of device reports."""
    n = len(table)
    source = np.full(n, "unknown", dtype=object)
    axes = np.tile(GPS_KM * np.eye(2), (n, 1, 1))

    def assign(rows: np.ndarray, name: str, deviations: np.ndarray) -> None:
        source[rows] = name
        axes[rows] = np.broadcast_to(deviations, (n, 2))[rows, None, :] * np.eye(2)

    def numbers(role: str) -> np.ndarray:
        # One spoilt cell leaves its row to the next best source; a column of them is a mistake.
        values = table.numbers(roles[role], strict=False)
        if np.isnan(values).all():
            fault = f'is no number; set the column aside with --{role.replace("_", "-")} ""'
            table.refuse(~table.blank(roles[role]), roles[role], fault)
        return values

    def positive(role: str) -> np.ndarray:
        values = numbers(role) if role in roles else np.full(n, np.nan)
        return np.where(values > 0, values, np.nan)

    device, classes = read_devices(table, roles)
    gps, argos, unnamed = np.isin(device, GPS_DEVICES), device == "argos", device == ""
    assign(gps, "gps", np.array(GPS_KM))
    counts = np.where(np.isin(classes, FASTLOC_COUNTS), classes, np.nan).astype(float)
    counts = np.fmax(counts, positive("satellites"))
    fastloc = (device == "fastloc") | ((gps | unnamed) & (counts > 0))
    # Six satellites stand in for a count that is not given.
    by_count = np.interp(np.nan_to_num(counts, nan=6), list(FASTLOC_KM), list(FASTLOC_KM.values()))
    assign(fastloc, "fastloc", by_count[:, None])
    dop = positive("dop")
    assign((gps | unnamed) & (dop > 0), "dop", KM_PER_DOP * dop[:, None])
    classes = np.where(np.isin(classes, list(CLASS_RATIOS)), classes, "B")
    for code, ratios in CLASS_RATIOS.items():
        assign(argos & (classes == code), f"class {code}", CLASS_3_KM * np.array(ratios))
    if ELLIPSE[0] in roles:
        # Argos draws its ellipse at √2 standard deviations.
        semi_axes = np.column_stack([positive(role) for role in ELLIPSE[:2]]) / 1000 / np.sqrt(2)
        bearing = np.radians(numbers("orientation"))
        whole = (argos | unnamed) & ~np.isnan(semi_axes.sum(axis=1) + bearing)
        sin, cos = np.sin(bearing), np.cos(bearing)
        directions = np.moveaxis(np.array([[sin, cos], [cos, -sin]]), -1, 0)
        source[whole], axes[whole] = "ellipse", (directions * semi_axes[:, None, :])[whole]
    stated = positive("error") / 1000
    assign(stated > 0, "stated", stated[:, None])
    for name, usual in OTHER_DEVICES_KM.items():
        assign(device == name, name, np.nan_to_num(stated, nan=usual)[:, None])
    by_axis = np.column_stack([positive(role) for role in DEVIATIONS]) / 1000
    given = (by_axis > 0).all(axis=1)
    assign(given & gps, "stated", by_axis)
    assign(given & ~gps, "generic", by_axis)
    return Errors(source, axes)
