"""The input's other columns, and the formats of output files; nothing here is fitted."""

import json

import pandas as pd
import pytest

from scorefilt_jax.cli import main
from scorefilt_jax.tracks.reading import read_export
from scorefilt_jax.tracks.writing import write_table

FIXES = pd.DataFrame({"time": ["2024-05-01 10:00", "2024-05-01 11:00"], "lon": 9.5, "lat": 61.0})


def results(data):
    fixes = read_export(data)[0]
    return fixes.beside(pd.DataFrame({"lon": fixes.lon, "lat": fixes.lat, "outlier": False}))


def test_other_columns_come_back_as_written_under_names_of_their_own(tmp_path):
    cells = ["007,1.10,1.5,12345678901234567,yes,a,b,c,d", "12,2.5,,,no,e,f,g,=1+1"]
    header = "ring,version,depth,count,Outlier,input_outlier,note,note,"
    rows = [f"2024-05-01 1{i}:00,9.5,61,{row}" for i, row in enumerate(cells)]
    (tmp_path / "in.csv").write_text("\n".join([f"time,lon,lat,{header}", *rows]))
    table = results(tmp_path / "in.csv")
    assert table["depth"][0] == 1.5
    write_table(tmp_path / "out.csv", table)
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "lon,lat,outlier,ring,version,depth,count,input_Outlier_2,input_outlier,note,note_2,unnamed",
        *(f"9.5,61.0,false,{row}".replace("=", "'=") for row in cells),
    ]


def test_typed_columns_keep_their_types_from_parquet_to_parquet(tmp_path):
    others = pd.DataFrame(
        {
            "wet": [True, False],
            "code": ["1", "=2"],
            "sent": pd.date_range("2024-05-01", periods=2, tz="Asia/Tokyo"),
            "count": pd.array([1, None]),
            "sex": pd.Categorical(["f", "f"]),
        }
    )
    FIXES.join(others).to_parquet(tmp_path / "in.parquet")
    write_table(tmp_path / "out.parquet", results(tmp_path / "in.parquet"))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out.parquet")[list(others)], others)


def test_every_format_takes_mixed_columns_and_says_that_times_are_utc(tmp_path):
    table = results(FIXES.assign(odd=[[1, 2], "x"], wait=pd.Timedelta("1h")))
    table["time"] = pd.to_datetime(FIXES["time"], utc=True)
    for name in ("a.csv", "a.PARQUET", "a.geojson"):
        write_table(tmp_path / name, table)
    point = json.loads((tmp_path / "a.geojson").read_text())["features"][0]["properties"]
    tables = pd.read_csv(tmp_path / "a.csv"), pd.read_parquet(tmp_path / "a.PARQUET")
    for row in (point, *(table.iloc[0] for table in tables)):
        assert (row["odd"], str(row["time"])) == ("[1, 2]", "2024-05-01 10:00:00+00:00")
        assert pd.Timedelta(row["wait"]) == pd.Timedelta("1h")


@pytest.mark.parametrize("option", ["--out=y.gpkg", "--regular=y.xlsx", "--summary=y.geojson"])
def test_an_unknown_suffix_is_refused_before_the_input_is_read(
    option, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["track", "absent.csv", "--step=1h", option]) == 1
    assert "name it .csv" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
