"""Animals are not merged silently, and one animal is not taken for several."""

import numpy as np
import pandas as pd
import pytest

from benchmarks import track_data
from scorefilt_jax.tracks.reading import read_export

pytestmark = pytest.mark.filterwarnings("error")


def walk(seed, minutes=0, east=0.0, stride=1e-3):
    rng = np.random.default_rng(seed)
    lon, lat = rng.normal(0, stride, (2, 60)).cumsum(axis=1) + rng.normal(0, 1e-4, (2, 60))
    time = pd.date_range("2024-05-01", periods=60, freq="h") + pd.Timedelta(minutes=minutes)
    return pd.DataFrame({"time": time, "lon": 10 + east + lon, "lat": 50 + lat, "who": seed})


def by_time(*walks):
    return pd.concat(walks).sort_values("time")


PAIRS = {
    "apart at the same time": by_time(walk(0), walk(1, 7, east=0.1)),
    "together, listed in turn": pd.concat([walk(0, stride=0), walk(1, 7, stride=0)]),
    "together, on one schedule": by_time(walk(0, stride=0), walk(1, stride=0)),
    "after a pause": by_time(walk(0), walk(1, 10_000)),
    "after a leap": by_time(walk(0), walk(1, 3600, east=1)),
    "named like an id": by_time(walk(0, stride=0), walk(1, 3600, stride=0)).rename(
        columns={"who": "Wolf_ID"}
    ),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_a_column_that_separates_tracks_is_asked_about(pair):
    frame, name = PAIRS[pair], PAIRS[pair].columns[-1]
    with pytest.raises(ValueError, match=f"--id '{name}'"):
        read_export(frame)
    assert set(read_export(frame, {"id": name})[0].animal) == {"0", "1"}
    assert set(read_export(frame, {"id": None})[0].animal) == {""}


@pytest.mark.parametrize("name", ["idcollar", "BIRDID", "Device Name", "Collar"])
def test_the_makers_names_for_an_id_need_no_option(name):
    frame = PAIRS["apart at the same time"].rename(columns={"who": name})
    assert set(read_export(frame)[0].animal) == {"0", "1"}


def test_two_tags_far_apart_under_one_name_are_reported():
    frame = PAIRS["apart at the same time"].rename(columns={"who": "ring"}).assign(name="gannet")
    with pytest.warns(UserWarning, match="'ring' shows separate tracks"):
        read_export(frame)


@pytest.mark.parametrize("seed", range(3))
def test_the_other_columns_of_one_animal_raise_no_question(seed):
    frame, rows = track_data.gps(seed, 300, 0.1, "trips"), np.arange(300)
    read_export(
        frame.assign(
            poor=frame["bad"].astype(int),
            channel_id=np.random.default_rng(seed).integers(4, 9, 300),
            battery=100 - rows // 40,
            trip_id=rows // 100,
            side=np.where(frame["lon"] > frame["lon"].median(), "east", "west"),
        )
    )
