"""Tables of tracks as files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scorefilt_jax import io
from scorefilt_jax.io.writing import PathLike
from scorefilt_jax.tracks.plane import wrap

_GEOJSON = (".geojson", ".json")


def write_table(path: PathLike, table: pd.DataFrame) -> None:
    """Write a table atomically, in the format that its name gives."""
    if Path(path).suffix.lower() in _GEOJSON:
        _write_geojson(path, table)
    else:
        io.write_csv(path, table)


def _write_geojson(path: PathLike, table: pd.DataFrame) -> None:
    def feature(row: dict[str, Any]) -> str:
        point = {"type": "Point", "coordinates": [wrap(row["lon"]), row["lat"]]}
        geometry = None if np.isnan(row["lon"]) else point
        return io.to_json({"type": "Feature", "geometry": geometry, "properties": row})

    with io.atomic(path) as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for number, row in enumerate(table.itertuples(index=False, name=None)):
            file.write(
                (",\n" if number else "\n") + feature(dict(zip(table.columns, row, strict=True)))
            )
        file.write("\n]}\n")
