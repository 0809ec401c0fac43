"""A large file that a program wrote is converted as it is split, with the same results."""

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax.io import delimited

TIMES = pd.date_range("2020-01-01", periods=400, freq="h", name="when")
VALUES = np.random.default_rng(0).normal(size=len(TIMES)).round(5)
VALUES[[7, 300]] = np.nan
FRAME = pd.DataFrame({"y": VALUES, "shop": "007"}, TIMES)


@pytest.fixture(autouse=True)
def small_is_large(monkeypatch):
    monkeypatch.setattr(delimited, "_LARGE", 8000)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("text", "is_typed"),
    [
        (FRAME.to_csv(), True),
        ("A title\r\n\r\n" + FRAME[::-1].to_csv(lineterminator="\r\n"), True),
        (FRAME.to_csv(date_format="%Y-%m-%dT%H:%M:%SZ") + ",12.5,\n", True),
        (FRAME.to_csv() + "Total,12.5,\n", False),
        (FRAME.to_csv().replace("13 12:00:00,,", "13 12:00:00,..,"), False),
    ],
    ids=["plain", "titled and reversed", "zoned with a sum", "a late word", "a late mark"],
)
def test_it_gives_what_its_text_would(text, is_typed, tmp_path):
    (path := tmp_path / "large.csv").write_bytes(text.encode())
    series = sf.io.read_series(path, ["y"])
    assert isinstance(series.table.columns[1], np.ndarray) == is_typed
    np.testing.assert_array_equal(series.times, TIMES)
    np.testing.assert_array_equal(series.values[:, 0], VALUES)
    assert set(series.table.text("shop")) == {"007"}


def test_a_fault_is_given_its_line(tmp_path):
    FRAME.iloc[[*range(400), 5]].to_csv(tmp_path / "large.csv")
    with pytest.raises(ValueError, match="line 402"):
        sf.io.read_series(tmp_path / "large.csv", ["y"])
