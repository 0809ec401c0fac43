"""The error that each fix is said to have, as a covariance east and north in km²."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from scorefilt_jax.io import Table
from scorefilt_jax.tracks.columns import ELLIPSE, argos_class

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


@dataclass(frozen=True, eq=False)
class Errors:
    """What the table says of each fix's error.

    Attributes:
        source: ``"stated"``, ``"ellipse"``, ``"class 3"`` to ``"class B"``, ``"dop"``, ``"gps"``
            or ``"unknown"``. The fit estimates a factor for each source.
        axes: Shape (rows, 2, 2). Each column is a principal axis of the error, east and north in
            km, as long as its standard deviation; the covariance is ``axes @ axes.T``.
    """

    source: np.ndarray
    axes: np.ndarray


def read_errors(table: Table, roles: dict[str, str]) -> Errors:
    """The best that each row offers: a stated error, an ellipse, a class, then a dilution."""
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

    classes = _classes(table, roles)
    assign(classes == "G", "gps", np.array(GPS_KM))
    dop = positive("dop")
    assign(dop > 0, "dop", KM_PER_DOP * dop[:, None])
    for code, ratios in CLASS_RATIOS.items():
        assign(classes == code, f"class {code}", CLASS_3_KM * np.array(ratios))
    if ELLIPSE[0] in roles:
        # Argos draws its ellipse at √2 standard deviations.
        semi_axes = np.column_stack([positive(role) for role in ELLIPSE[:2]]) / 1000 / np.sqrt(2)
        bearing = np.radians(numbers("orientation"))
        whole = ~np.isnan(semi_axes.sum(axis=1) + bearing)
        sin, cos = np.sin(bearing), np.cos(bearing)
        directions = np.moveaxis(np.array([[sin, cos], [cos, -sin]]), -1, 0)
        source[whole], axes[whole] = "ellipse", (directions * semi_axes[:, None, :])[whole]
    stated = positive("error") / 1000
    assign(stated > 0, "stated", stated[:, None])
    return Errors(source, axes)


def _classes(table: Table, roles: dict[str, str]) -> np.ndarray:
    """Each row's class: B for Z and unknown ones, G for GPS, and empty where nothing is said."""
    classes = np.full(len(table), "", dtype=object)
    if "sensor" in roles:
        sensor = pd.Series(table.text(roles["sensor"]).astype(object)).str.lower()
        classes[sensor.str.contains("argos").to_numpy(dtype=bool)] = "B"
        classes[sensor.str.contains("gps").to_numpy(dtype=bool)] = "G"
    if "quality" in roles:
        codes, spellings = pd.factorize(table.text(roles["quality"]).astype(object))
        named = np.array(
            [(argos_class(s) or "B").replace("Z", "B") for s in spellings], dtype=object
        )
        # A GPS fix relayed by Argos may carry the class of the message that brought it.
        rows = ~table.blank(roles["quality"]) & (classes != "G")
        classes[rows] = named[codes][rows]
    return classes
