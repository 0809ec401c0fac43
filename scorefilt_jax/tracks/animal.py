"""One animal's fixes as a series in a plane, in kilometres and hours."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from scorefilt_jax.tracks.errors import Errors
from scorefilt_jax.tracks.fixes import Fixes
from scorefilt_jax.tracks.plane import Plane, kilometres

HOUR = np.timedelta64(1, "h")
# Fewer fixes than this that say nothing of their error are given that of other fixes.
FEW_SILENT = 20
# Only a GPS puts this share of its fixes so near the one before, and it states no greater error.
CLOSE_SHARE, PRECISE_KM = 0.1, 0.1
# A track this short may hold no rest, and so no close pair.
SHORT = 100
ELLIPSE_PARTS = ("major axis", "minor axis")


@dataclass(frozen=True, eq=False)
class Animal:
    """The usable fixes of one animal, oldest first.

    Attributes:
        rows: Their rows in the table.
        time: Their times.
        plane: The projection.
        y: (n, 2), their positions in it.
        parts: The covariances (n, 2, 2) that each get a factor, by name.
        is_precise: Whether each fix is from a GPS or as good.
        keep: Whether the user says that it must not be flagged.
    """

    rows: np.ndarray
    time: np.ndarray
    plane: Plane
    y: np.ndarray
    parts: dict[str, np.ndarray]
    is_precise: np.ndarray
    keep: np.ndarray

    @classmethod
    def of(cls, fixes: Fixes, errors: Errors, rows: np.ndarray) -> "Animal":
        # Fixes of one moment go in an order that depends neither on the file's nor on longitude.
        sizes = np.sum(errors.axes[rows] ** 2, axis=(1, 2))
        rows = rows[np.lexsort((fixes.lat[rows], sizes, fixes.time[rows]))]
        lon, lat = fixes.lon[rows], fixes.lat[rows]
        plane = Plane.around(lon, lat)
        y = plane.project(lon, lat)
        source, axes = _with_likely_errors(errors.source[rows], errors.axes[rows])
        is_precise = np.sum(axes**2, axis=(1, 2)) <= 2 * PRECISE_KM**2
        is_precise &= source != "unknown"
        is_precise |= source == "fastloc"
        parts = _split_errors(source, plane.compass(lon, lat) @ axes)
        return cls(rows, fixes.time[rows], plane, y, parts, is_precise, fixes.keep[rows])

    @functools.cached_property
    def variances(self) -> np.ndarray:
        """The stated mean square error of each fix."""
        return np.einsum("knii->n", list(self.parts.values()))

    def count(self, part: str) -> int:
        """How many fixes have this part in their error."""
        return int(np.sum(np.any(self.parts[part], axis=(1, 2)))) if part in self.parts else 0

    def as_noisy_as(self, factors: np.ndarray) -> "Animal":
        """With unknown errors at their fitted size, given the squared factors of the parts."""
        found = dict(zip(sorted(self.parts), factors, strict=True))
        parts = {n: e * (found[n] if n == "unknown" else 1) for n, e in self.parts.items()}
        return replace(self, parts=parts)

    def inputs(self, part_names: list[str]) -> dict[str, np.ndarray]:
        """The ``x`` of a ``CTCRW`` whose factors are those named, some of which may be idle."""
        parts = [self.parts.get(name, np.zeros((len(self.y), 2, 2))) for name in part_names]
        return {"gap": gaps(self.time), "error": np.stack(parts, axis=1)}


def gaps(time: np.ndarray) -> np.ndarray:
    return np.diff(time, prepend=time[:1]) / HOUR


def _with_likely_errors(source: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few fixes that say nothing of their error are taken to be among the animal's worst."""
    silent = source == "unknown"
    if silent.all() or not 0 < silent.sum() < min(FEW_SILENT, len(source) / 2):
        return source, axes
    variances = np.sum(axes[~silent] ** 2, axis=(1, 2)) / 2
    poor = np.argsort(variances)[int(0.9 * len(variances))]
    source, axes = source.copy(), axes.copy()
    source[silent], axes[silent] = source[~silent][poor], np.sqrt(variances[poor]) * np.eye(2)
    return source, axes


def with_likely_devices(fixes: Fixes, errors: Errors, animals: Sequence[np.ndarray]) -> Errors:
    """Fixes that say nothing of their error are from a GPS if they often lie close together.

    Where that holds for most of the ``animals``, whose rows are given, far fewer will do.
    """
    silent = [rows[errors.source[rows] == "unknown"] for rows in animals]
    silent = [rows[np.argsort(fixes.time[rows])] for rows in silent if len(rows) > 1]
    shares = np.zeros(len(silent))
    for i, (start, end) in enumerate((rows[:-1], rows[1:]) for rows in silent):
        steps = kilometres(fixes.lon[start], fixes.lat[start], fixes.lon[end], fixes.lat[end])
        shares[i] = np.mean(steps[steps > 0] < PRECISE_KM) if np.any(steps) else 0.0
    source, are_most = errors.source.copy(), 2 * np.sum(shares >= CLOSE_SHARE) > len(shares)
    for rows, share in zip(silent, shares, strict=True):
        if share >= CLOSE_SHARE or (are_most and (share > 1 / SHORT or len(rows) < SHORT)):
            source[rows] = "gps"
    return replace(errors, source=source)


def _split_errors(source: np.ndarray, axes: np.ndarray) -> dict[str, np.ndarray]:
    along = np.einsum("nia,nja->anij", axes, axes)
    parts: dict[str, np.ndarray] = {}
    for name in np.unique(source):
        rows = (source == name)[:, None, None]
        if name == "ellipse":
            # Argos is known to understate the minor axis more than the major one.
            parts |= dict(zip(ELLIPSE_PARTS, rows * along, strict=True))
        else:
            parts[name] = rows * along.sum(axis=0)
    return parts
