"""Reading exports into fixes and errors; nothing here is fitted."""

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from benchmarks import track_data
from scorefilt_jax.tracks.animal import Animal
from scorefilt_jax.tracks.plane import Plane
from scorefilt_jax.tracks.reading import read_export

PLAIN = track_data.argos(0, 30)[["time", "lon", "lat"]]


def read(frame, **chosen):
    return read_export(frame, chosen)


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
    ("chosen", "hours"),
    [({}, 0), ({"time": "Date (GMT)"}, 0), ({"time": "Time (GMT)"}, 0), ({"time": "LMT_Date"}, 9)],
)
def test_a_date_takes_the_clock_of_its_own_zone(chosen, hours):
    frame, local = PLAIN.drop(columns="time"), PLAIN["time"] + pd.Timedelta(hours=9)
    for names, time in (("Date (GMT),Time (GMT)", PLAIN["time"]), ("LMT_Date,LMT_Time", local)):
        frame[names.split(",")] = time.astype(str).str.split(expand=True)
    wanted = PLAIN["time"] + pd.Timedelta(hours=hours)
    np.testing.assert_array_equal(read(frame, **chosen)[0].time, wanted)


def test_dates_alone_are_reported_if_fixes_share_them():
    with pytest.warns(UserWarning, match="no time of day"):
        read(PLAIN.assign(time=PLAIN["time"].dt.date))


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
        (PLAIN.assign(time="2024-01-31", hhmm="17:05"), "use --clock 'hhmm'"),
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
        ({"crs": "UTM"}, "crs must name a system"),
        ({"crs": 5703}, "crs must name a system"),
        ({"crs": 32633}, "in degrees already"),
        ({"columns": {"sd_east": "axis"}}, "needs two columns"),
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
    with pytest.warns(UserWarning, match=r"unknown location classes.*'\?' \(1 of"):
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


def deviations(errors):
    return np.sqrt(np.sum(errors.axes**2, axis=2))


def test_only_an_argos_fix_takes_an_ellipse_or_a_class():
    sensors = [653, 82798, "FastGPS", "gnss", 3886361, "radio-transmitter", "", "", "Argos"]
    frame = PLAIN[:9].assign(sensor_type_id=sensors, lc=[*"BBBBBBG7G"], smaj=9000, smin=800, eor=90)
    _, errors, _ = read(frame)
    wanted = ["gps", "ellipse", "fastloc", "gps", "geolocator", "radio", "gps", "fastloc", "gps"]
    assert list(errors.source) == wanted
    assert deviations(errors)[[0, 2, 3, 6, 7, 8]].max() < 0.05


def test_counts_of_satellites_are_fastloc_but_a_score_is_not():
    errors = read(PLAIN[:5].assign(quality=["4", "6", "11.0", "Ｂ", "3."]))[1]
    assert list(errors.source) == ["fastloc"] * 3 + ["class B", "class 3"]
    assert 0.5 > deviations(errors)[0, 0] > deviations(errors)[1, 0] > deviations(errors)[2, 0]
    assert "quality" not in read(PLAIN[:5].assign(quality=[1, 2, 3, 4, 5]))[2]
    with pytest.warns(UserWarning, match="'forest' is no location class"):
        assert "quality" not in read(PLAIN.assign(lc="forest"))[2]


def test_a_deviation_on_each_axis_is_in_metres():
    frame = PLAIN[:3].assign(lc=["GL", "GL", "G"], **{"x.sd": [50, None, 5], "y.sd": 3000})
    errors = read(frame)[1]
    assert list(errors.source) == ["generic", "geolocator", "stated"]
    np.testing.assert_allclose(deviations(errors), [[0.05, 3], [100, 100], [0.005, 3]])


def test_every_outlier_mark_counts_unless_the_fix_must_be_kept():
    frame = PLAIN[:4].assign(
        manually_marked_outlier=["true", "", "", "false"],
        algorithm_marked_outlier=["", "true", "true", ""],
        manually_marked_valid=["", "", "true", ""],
        keep=[1, 0, 0, 0],
    )
    fixes = read(frame)[0]
    marks = ["manually_marked_outlier is true", "algorithm_marked_outlier is true"]
    assert list(fixes.unused) == [*marks, "", ""]
    assert list(fixes.keep) == [False, False, True, False]
    assert list(read(frame, keep="keep")[0].keep) == [True, False, False, False]
    assert set(read(frame, marked=None)[0].unused) == {""}
    assert not read(PLAIN)[0].keep.any()
    twice = read(PLAIN.iloc[[0, 0]].assign(sure=[False, True]), keep="sure")[0]
    assert list(twice.unused) == ["repeats another fix exactly", ""]


def test_projected_coordinates_become_degrees():
    # In UTM zone 33N, the meridian 15°E has the easting 500,000, and 45°N on it this northing.
    frame = PLAIN[["time"]].assign(Easting=500_000.0, Northing=4_982_950.4 + np.arange(30))
    frame.loc[29, ["Easting", "Northing"]] = 0
    fixes = read_export(frame, crs="EPSG:32633")[0]
    np.testing.assert_allclose([fixes.lon[0], fixes.lat[0]], [15, 45], atol=1e-6)
    assert fixes.unused[29] == "position 0, 0 marks a failed fix"
    assert list(fixes.others) == ["Easting", "Northing"]
    with pytest.warns(UserWarning, match="outside the area"):
        read_export(frame, {"lon": "Northing", "lat": "Easting"}, crs=32633)


@pytest.mark.parametrize(("step", "hours"), [(0.5, 0.1), (2, 48), (5, 1), (5e4, 1)])
def test_metres_are_not_taken_for_degrees(step, hours):
    time = pd.date_range("2024-05-01", periods=30, freq=pd.Timedelta(hours=hours))
    frame = pd.DataFrame({"time": time, "x": step * np.arange(30), "y": step * np.arange(30)})
    with pytest.raises(ValueError, match="--crs"):
        read(frame, lon="x", lat="y")
    if step < 3:
        assert read_export(frame, {"lon": "x", "lat": "y"}, crs=4326)[0].lat[1] == step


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
