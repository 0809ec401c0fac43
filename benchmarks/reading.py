"""Reading a million rows, against ``pandas.read_csv`` with its dates parsed."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import scorefilt_jax as sf
from benchmarks.harness import print_table, side_by_side

ROWS = 10**6
# How each file is written. Our reader is told nothing, and pandas what it cannot guess.
LAYOUTS = {
    "ISO times, one column": (1, "%Y-%m-%d %H:%M:%S", {}),
    "ISO times with Z, five columns": (5, "%Y-%m-%dT%H:%M:%SZ", {}),
    "31.01.2024 17:05, decimal commas": (1, "%d.%m.%Y %H:%M", {"sep": ";", "decimal": ","}),
}


def main() -> None:
    times = pd.date_range("2020-01-01", periods=ROWS, freq="min", name="when")
    rng, rows = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "series.csv")
        for name, (width, layout, marks) in LAYOUTS.items():
            frame = pd.DataFrame(rng.normal(size=(ROWS, width)).round(6), times.strftime(layout))
            frame.add_prefix("y").to_csv(path, **marks)
            ours = functools.partial(sf.io.read_series, path, ["y0"])
            told = marks | {"date_format": layout} if marks else {}
            theirs = functools.partial(pd.read_csv, path, parse_dates=["when"], **told)
            np.testing.assert_array_equal(ours().times, times)
            seconds = [timing.warm for timing in side_by_side(ours, theirs, repeats=3)]
            rows.append([name, *seconds, seconds[0] / seconds[1]])
    print_table("Reading a million rows", ["file", "ours, s", "pandas, s", "ours / pandas"], rows)


if __name__ == "__main__":
    main()
