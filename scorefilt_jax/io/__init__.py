"""Reading tables, and writing files safely. pandas is loaded only when a table is read."""

from scorefilt_jax.io.chronology import read_series
from scorefilt_jax.io.datasets import nile
from scorefilt_jax.io.reading import read_table
from scorefilt_jax.io.series import Series
from scorefilt_jax.io.table import Table
from scorefilt_jax.io.writing import atomic, check_outputs, to_json, write_csv, write_json

__all__ = [
    "Series",
    "Table",
    "atomic",
    "check_outputs",
    "nile",
    "read_series",
    "read_table",
    "to_json",
    "write_csv",
    "write_json",
]
