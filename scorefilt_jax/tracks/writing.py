"""Tables of tracks as files, in the format that a file's name gives."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from scorefilt_jax import io
from scorefilt_jax.io.writing import PathLike
from scorefilt_jax.tracks.plane import wrap

Writer = Callable[[PathLike, pd.DataFrame], None]


def write_table(path: PathLike, table: pd.DataFrame) -> None:
    """Write a table atomically as CSV, Parquet or, if it has ``lon`` and ``lat``, GeoJSON."""
    write = writer_for(path, positions="lon" in table)
    # No format has a type for a column of lists, shapes, or numbers among words.
    kinds = {name: pd.api.types.infer_dtype(column) for name, column in table.items()}
    mixed = [name for name, kind in kinds.items() if kind in ("mixed", "mixed-integer")]
    text = {name: table[name].map(str, na_action="ignore") for name in mixed}
    write(path, pd.DataFrame({name: text.get(name, table[name]).array for name in table}))


def writer_for(path: PathLike, positions: bool = True) -> Writer:
    """The writer of the format that ``path`` names. Without a suffix, as for a pipe, it is CSV."""
    writers: dict[str, Writer] = {"": _write_csv, ".csv": _write_csv}
    writers |= {".parquet": _write_parquet, ".pq": _write_parquet}
    if positions:
        writers |= {".geojson": _write_geojson, ".json": _write_geojson}
    if (suffix := Path(path).suffix.lower()) not in writers:
        offer = ".csv, .parquet or .geojson" if positions else ".csv or .parquet"
        raise ValueError(f"cannot write {path} as {suffix}; name it {offer}")
    return writers[suffix]


def _write_csv(path: PathLike, table: pd.DataFrame) -> None:
    # As NumPy arrays, whole numbers with gaps would become floats, and durations bare counts.
    exact = {name: object for name, kind in table.dtypes.items() if kind.kind in "ium"}
    io.write_csv(path, table.astype(exact))


def _write_parquet(path: PathLike, table: pd.DataFrame) -> None:
    with io.atomic(path, binary=True) as file:
        file.write(table.to_parquet(index=False))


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
