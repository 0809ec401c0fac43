"""Reading exports into fixes and errors; nothing here is fitted."""

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from benchmarks import track_data
from scorefilt_jax.io import Table
from scorefilt_jax.tracks.animal import Animal
from scorefilt_jax.tracks.columns import recognise
from scorefilt_jax.tracks.errors import read_errors
from scorefilt_jax.tracks.fixes import read_fixes
from scorefilt_jax.tracks.plane import Plane

PLAIN = track_data.argos(0, 30)[["time", "lon", "lat"]]


def read(frame, **chosen):
    table = Table.from_frame(frame)
    roles = recognise(table, chosen)
    return read_fixes(table, roles, None, None), read_errors(table, roles), roles


def test_movebank_argos_and_plain_headers_are_recognised():
    names = ["TIMESTAMP", "Location.Long", "location_lat", "argos:lc", "tag-local-identifier"]
    frame = pd.DataFrame(dict(zip(names, [*PLAIN.T.values, "A", "007"], strict=True)))
    fixes, _, roles = read(frame.assign(**{"individual-local-identifier": ""}))
    assert [roles[role] for role in ("time", "lon", "lat", "quality", "id")] == names
    assert set(fixes.animal) == {"007"}
    assert "quality" not in read(PLAIN.assign(**{"class": "Aves"}))[2]
    assert "id" not in read(PLAIN.assign(id=range(30)), id=None)[2]
    assert read(PLAIN.rename(columns={"lon": "east"}), lon="East")[2]["lon"] == "east"


def test_a_date_and_a_time_of_day_in_two_columns_are_joined():
    times = PLAIN["time"].dt
    for dates in (times.strftime("%d/%m/%Y"), times.normalize()):
        frame = PLAIN.assign(Date=dates, time=times.strftime("%H:%M:%S"))
        np.testing.assert_array_equal(read(frame)[0].time, PLAIN["time"])
    np.testing.assert_array_equal(read(PLAIN.assign(date=times.date))[0].time, PLAIN["time"])


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (PLAIN.drop(columns="lon"), "no column of longitudes.*--lon"),
        (PLAIN.rename(columns={"lon": "lat", "lat": "lon"}), "look swapped"),
        (PLAIN.assign(lon=5e5, lat=6e6), "not in degrees"),
        (PLAIN.assign(lat="60°12'N"), "not in decimal degrees"),
        (PLAIN.assign(time="01/02/2024 10:00"), "ambiguous"),
        (PLAIN.assign(time=range(30)), "--time-unit"),
        (PLAIN.assign(visible="maybe"), "neither true nor false"),
        (PLAIN.assign(lon=1.0, lat=2.0), "no animal could be fitted.*same position"),
        (PLAIN.assign(time=PLAIN["time"][0]), "same time"),
        (PLAIN.assign(id=range(30)), "names no animals"),
        (PLAIN.assign(error="none seen"), "set the column aside"),
        (PLAIN.assign(date="2024-01-31", time=1705), "no time of day"),
        (PLAIN.rename(columns={"lon": "x", "lat": "y"}), "no column of longitudes"),
        (pd.concat([PLAIN[:1].assign(lon="deg", lat="deg"), PLAIN]), "holds units"),
        (PLAIN[:2], "2 usable fixes are too few"),
        (PLAIN[:0], "no rows"),
    ],
)
def test_a_table_that_cannot_be_used_says_why(frame, message):
    with pytest.raises(ValueError, match=message):
        sf.tracks.fit(frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 6}, "must be a duration"),
        ({"step": "-1h"}, "must be a duration"),
        ({"step": "1ms"}, "over the limit"),
        ({"model": "dcrw"}, "needs a regular grid"),
        ({"columns": {"longitude": "lon"}}, "no role"),
        ({"columns": {"semi_major": "axis"}}, "needs three columns"),
    ],
)
def test_bad_options_are_refused_before_any_fit(options, message):
    with pytest.raises(ValueError, match=message):
        sf.tracks.fit(PLAIN.assign(axis=1.0), **options)


def test_each_row_takes_the_best_error_that_it_offers():
    nan = np.nan
    frame = PLAIN[:7].assign(
        lc=["3", "3", "Z", "?", "", "b", ""],
        smaj=[2000, 2000, nan, 0, nan, nan, nan],
        smin=[500, "#REF!", nan, 0, nan, nan, nan],
        eor=[30, 30, nan, 0, nan, nan, nan],
        sensor=["argos"] * 4 + ["gps", "argos", "GPS"],
        error=[nan] * 6 + [12],
    )
    errors = read(frame)[1]
    assert list(errors.source) == [
        "ellipse",
        "class 3",
        *["class B"] * 2,
        "gps",
        "class B",
        "stated",
    ]
    covariance = errors.axes @ errors.axes.swapaxes(1, 2)
    both = (4 - 0.25) * np.sqrt(3) / 8
    wanted = [[(4 / 4 + 0.25 * 3 / 4) / 2, both], [both, (4 * 3 / 4 + 0.25 / 4) / 2]]
    np.testing.assert_allclose(covariance[0], wanted)
    np.testing.assert_allclose(covariance[6], 0.012**2 * np.eye(2))


def test_a_few_fixes_without_an_error_count_among_the_worst():
    stated = np.r_[np.nan, np.linspace(10, 300, 29)]
    fixes, errors, _ = read(PLAIN.assign(error=stated))
    parts = Animal.of(fixes, errors, np.arange(30)).parts
    assert list(parts) == ["stated"]
    assert 0.25 < np.sqrt(parts["stated"][0, 0, 0]) < 0.3


def test_north_points_at_the_pole_wherever_the_fix_lies():
    plane, lon, lat = Plane(0.0, 90.0), np.array([0.0, 90.0, 200.0]), np.full(3, 89.0)
    points = plane.project(lon, lat)
    inwards = -points / np.hypot(*points.T)[:, None]
    np.testing.assert_allclose(plane.compass(lon, lat)[:, :, 1], inwards, atol=1e-4)
