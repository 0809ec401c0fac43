"""A plane in kilometres round one track, where the dateline and the poles are nothing special."""

from dataclasses import dataclass

import numpy as np
import pyproj

GLOBE = pyproj.Geod(ellps="WGS84")


@dataclass(frozen=True)
class Plane:
    """The azimuthal equidistant projection about a centre, given in degrees."""

    lon: float
    lat: float

    @classmethod
    def around(cls, lon: np.ndarray, lat: np.ndarray) -> "Plane":
        """The plane about the mean direction of some points from the centre of the Earth."""
        lon, lat = np.radians(lon), np.radians(lat)
        x, y, z = (
            (np.cos(lat) * np.cos(lon)).sum(),
            (np.cos(lat) * np.sin(lon)).sum(),
            np.sin(lat).sum(),
        )
        return cls(
            float(np.degrees(np.arctan2(y, x))), float(np.degrees(np.arctan2(z, np.hypot(x, y))))
        )

    def _projection(self) -> pyproj.Proj:
        return pyproj.Proj(proj="aeqd", lon_0=self.lon, lat_0=self.lat, ellps="WGS84", units="km")

    def project(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        """Points of the plane, shape (n, 2), from degrees in either convention."""
        return np.column_stack(self._projection()(wrap(lon), lat))

    def degrees(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The longitudes, from -180 to 180, and the latitudes of points of the plane."""
        lon, lat = self._projection()(points[:, 0], points[:, 1], inverse=True)
        return np.where(np.isfinite(lon), lon, np.nan), np.where(np.isfinite(lat), lat, np.nan)

    def compass(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        """Shape (n, 2, 2): the columns are what a km east and a km north become in the plane."""
        here, metres = self.project(lon, lat), np.full(len(lon), 10.0)
        ends = (GLOBE.fwd(lon, lat, np.full(len(lon), way), metres)[:2] for way in (90.0, 0.0))
        return np.stack([(self.project(*end) - here) * 100 for end in ends], axis=-1)


def wrap(lon: np.ndarray, west: float = -180.0) -> np.ndarray:
    """Longitudes from ``west`` to ``west`` + 360."""
    return lon - 360 * np.floor((lon - west) / 360)


def kilometres(
    lon: np.ndarray, lat: np.ndarray, other_lon: np.ndarray, other_lat: np.ndarray
) -> np.ndarray:
    """Distances on the WGS84 ellipsoid; NaN where a point is missing."""
    return GLOBE.inv(lon, lat, other_lon, other_lat)[2] / 1000
