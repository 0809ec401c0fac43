"""One animal's fixes as a series in a plane, in kilometres and hours."""

from dataclasses import dataclass

import numpy as np

from scorefilt_jax.tracks.errors import Errors
from scorefilt_jax.tracks.fixes import Fixes
from scorefilt_jax.tracks.plane import Plane

HOUR = np.timedelta64(1, "h")
# A source of error gets a factor of its own if it has this many of an animal's fixes.
FIXES_PER_FACTOR = 20
# No fix is believed to be over twenty times as precise as it is said to be. Without a floor,
# an error variance that the data cannot tell from zero would promise exact positions.
ERROR_FLOOR = 0.05**2


@dataclass(frozen=True, eq=False)
class Animal:
    """The usable fixes of one animal, oldest first.

    Attributes:
        rows: Their rows in the table.
        time: Their times.
        plane: The projection.
        y: (n, 2), their positions in it.
        parts: The covariances (n, 2, 2) that each get an estimated factor, by name.
        known: (n, 2, 2), the rest of their error.
    """

    rows: np.ndarray
    time: np.ndarray
    plane: Plane
    y: np.ndarray
    parts: dict[str, np.ndarray]
    known: np.ndarray

    @classmethod
    def of(cls, fixes: Fixes, errors: Errors, rows: np.ndarray) -> "Animal":
        # Fixes of one moment go in an order that depends neither on the file's nor on longitude.
        sizes = np.sum(errors.axes[rows] ** 2, axis=(1, 2))
        rows = rows[np.lexsort((fixes.lat[rows], sizes, fixes.time[rows]))]
        lon, lat = fixes.lon[rows], fixes.lat[rows]
        plane = Plane.around(lon, lat)
        source, axes = _with_likely_errors(errors.source[rows], errors.axes[rows])
        parts, known = _split_errors(source, plane.compass(lon, lat) @ axes)
        return cls(rows, fixes.time[rows], plane, plane.project(lon, lat), parts, known)

    def inputs(self, part_names: list[str]) -> dict[str, np.ndarray]:
        """The ``x`` of a ``CTCRW`` whose factors are those named, some of which may be idle."""
        parts = [self.parts.get(name, np.zeros_like(self.known)) for name in part_names]
        return {"gap": gaps(self.time), "error": np.stack(parts, axis=1), "known_error": self.known}


def gaps(time: np.ndarray) -> np.ndarray:
    return np.diff(time, prepend=time[:1]) / HOUR


def _with_likely_errors(source: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few fixes that say nothing of their error are taken to be among the animal's worst."""
    silent = source == "unknown"
    if silent.all() or not 0 < silent.sum() < min(FIXES_PER_FACTOR, len(source) / 2):
        return source, axes
    variances = np.sum(axes[~silent] ** 2, axis=(1, 2)) / 2
    poor = np.argsort(variances)[int(0.9 * len(variances))]
    source, axes = source.copy(), axes.copy()
    source[silent], axes[silent] = source[~silent][poor], np.sqrt(variances[poor]) * np.eye(2)
    return source, axes


def _split_errors(source: np.ndarray, axes: np.ndarray) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The covariances whose factors the fixes can support, and those to take as stated."""
    along = np.einsum("nia,nja->anij", axes, axes)
    whole = along.sum(axis=0)
    names, counts = np.unique(source, return_counts=True)
    rare = [name for name in names[counts < FIXES_PER_FACTOR] if name.startswith("class")]
    source = np.where(np.isin(source, rare), "other classes", source)
    names, counts = np.unique(source, return_counts=True)
    estimated = names[counts >= min(FIXES_PER_FACTOR, int(counts.max()))]
    parts: dict[str, np.ndarray] = {}
    for name in estimated:
        rows = (source == name)[:, None, None]
        if name == "ellipse":
            # Argos is known to understate the minor axis more than the major one.
            parts |= {"major axis": rows * along[0], "minor axis": rows * along[1]}
        else:
            parts[name] = rows * whole
    return parts, np.where(np.isin(source, estimated), ERROR_FLOOR, 1.0)[:, None, None] * whole
