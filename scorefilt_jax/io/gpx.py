"""The points of a GPX file as a table."""

from pathlib import Path

import numpy as np

from scorefilt_jax.io.table import Table

# Each column, and the attribute of a gpxpy point that fills it.
_FIELDS = {
    "time": "time",
    "lon": "longitude",
    "lat": "latitude",
    "elevation": "elevation",
    "hdop": "horizontal_dilution",
    "pdop": "position_dilution",
    "satellite_count": "satellites",
    "point_name": "name",
    "comment": "comment",
    "description": "description",
}


def read_gpx(path: Path, text: str) -> Table:
    """A row for each point of the tracks, whose names are the ``id``; or else of the waypoints."""
    import gpxpy.gpx
    import pandas as pd

    try:
        gpx = gpxpy.parse(text)
    except (gpxpy.gpx.GPXException, ValueError) as error:
        raise ValueError(f"{path} is not a readable GPX file: {error}") from None
    points = [
        (track.name or f"track {number}", point)
        for number, track in enumerate(gpx.tracks, 1)
        for point in track.walk(only_points=True)
    ] or [("", point) for point in gpx.waypoints]
    if not any(point.time for _, point in points):
        raise ValueError(f"{path} has no track points or waypoints with a time")
    values = {"id": [name for name, _ in points]}
    values |= {name: [getattr(p, field) for _, p in points] for name, field in _FIELDS.items()}
    cells = {name: ["" if v is None else str(v) for v in column] for name, column in values.items()}
    filled = {name: pd.array(column, dtype="str") for name, column in cells.items() if any(column)}
    return Table(tuple(filled), tuple(filled.values()), np.arange(1, len(points) + 1), "point")
