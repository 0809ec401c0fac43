"""Whole fits. All but the real files are padded to one shape, so they compile once."""

import json

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from benchmarks import track_data
from scorefilt_jax.cli import main
from scorefilt_jax.tracks.plane import kilometres

N = 250
SEAL = track_data.argos(1, N)


@pytest.fixture(scope="module")
def seal():
    return sf.tracks.fit(SEAL)


def root_mean_square(tracks, table):
    return np.sqrt(np.nanmean(track_data.misses(tracks.fixes, table)[0] ** 2))


def test_tracks_with_outliers_come_close_to_the_oracle_and_their_regions_cover():
    table = pd.concat([track_data.argos(seed, N).assign(id=seed) for seed in range(8)])
    inside = table.groupby("id")["bad"].transform(lambda b: (~b).cummax() & (~b)[::-1].cummax())
    table = table[inside.to_numpy()]
    ours = sf.tracks.fit(table)
    oracle = sf.tracks.fit(table[~table["bad"]], robust=False)
    classical = sf.tracks.fit(table, robust=False)
    good = ~table["bad"].to_numpy()
    distances, covered = track_data.misses(ours.fixes, table)
    assert np.sqrt(np.mean(distances[good] ** 2)) < 1.15 * root_mean_square(oracle, table[good])
    assert root_mean_square(classical, table) > 2 * root_mean_square(ours, table)
    assert 0.92 < covered.mean() < 0.98
    assert np.mean(ours.fixes["outlier"].to_numpy() == ~good) > 0.99
    assert not classical.fixes["outlier"].any()


@pytest.mark.parametrize("movement", ["bouts", "trips"])
def test_flights_are_movement_and_not_error(movement):
    table = pd.concat([track_data.gps(s, N, 0.03, movement).assign(id=s) for s in range(4)])
    tracks, bad = sf.tracks.fit(table), table["bad"].to_numpy()
    assert tracks.fixes["outlier"][~bad].mean() < 0.01
    assert tracks.fixes["outlier"][bad].mean() > 0.9
    assert set(tracks.animals["movement"]) == {"bouts"}


def test_a_fit_is_the_smoother_of_its_own_model_and_survives_saving(seal, tmp_path):
    sf.save(seal.fits[""], tmp_path / "seal.json")
    fit = sf.load(tmp_path / "seal.json")
    again = sf.smooth(fit.model, np.where(fit.outliers[:, None], np.nan, fit.y), fit.x)
    np.testing.assert_allclose(again.fitted, fit.fitted, atol=1e-8)
    assert again.log_likelihood == pytest.approx(seal.log_likelihood, rel=1e-10)


@pytest.mark.parametrize(("middle", "west"), [(180, -180), (180, 0), (0, -180), (0, 0)])
def test_crossing_180_or_0_in_either_convention_changes_nothing(seal, middle, west):
    move = middle - SEAL["lon"].median()
    moved = sf.tracks.fit(SEAL.assign(lon=(SEAL["lon"] + move - west) % 360 + west)).fixes
    assert moved["outlier"].equals(seal.fixes["outlier"])
    assert moved["lon"].between(west, west + 360).all()
    gaps = kilometres(moved["lon"] - move, moved["lat"], seal.fixes["lon"], seal.fixes["lat"])
    assert gaps.max() < 1e-3


def test_a_track_round_the_pole_is_as_good_as_any(seal):
    polar = track_data.argos(1, N, origin=(0.0, 89.9))
    tracks = sf.tracks.fit(polar)
    assert np.ptp(polar["true_lon"]) > 90
    assert root_mean_square(tracks, polar) < 1.2 * root_mean_square(seal, SEAL)
    assert np.mean(tracks.fixes["outlier"] == polar["bad"]) > 0.98
    sf.plots.track_map(tracks)._repr_png_()


def test_rows_come_back_in_their_order_with_their_times_as_given(seal):
    zoned = SEAL["time"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    shuffled = SEAL.assign(time=zoned).sample(frac=1, random_state=0)
    fixes = sf.tracks.fit(shuffled).fixes
    assert fixes["time"].equals(shuffled["time"])
    pd.testing.assert_frame_equal(
        fixes.sort_index().drop(columns="time"), seal.fixes.drop(columns="time")
    )


def test_equal_times_seconds_apart_and_a_migration_in_a_gap_of_months():
    table = track_data.gps(2, 200, share=0).drop(columns="bad")
    table.loc[100:, "time"] += pd.Timedelta(days=120)
    table.loc[100:, ["lat", "true_lat"]] -= 30
    near = table[::10].assign(lon=lambda t: t["lon"] + 1e-4)
    table = pd.concat([table, near, near.assign(time=near["time"] + pd.Timedelta(seconds=1))])
    tracks = sf.tracks.fit(table)
    assert tracks.fixes["outlier"].sum() <= 2
    assert root_mean_square(tracks, table) < 0.03
    assert tracks.fixes["radius95_km"].between(1e-3, 0.5).all()


def test_errors_too_small_to_see_still_leave_some_uncertainty():
    table = track_data.gps(3, N, share=0)
    tracks = sf.tracks.fit(table.assign(lon=table["true_lon"], lat=table["true_lat"], error=None))
    assert tracks.converged
    assert tracks.fixes["radius95_km"].between(1e-3, 0.05).all()


def test_gps_mixed_with_argos_is_trusted_as_gps(seal):
    gps = (np.arange(N) % 4 == 0) & ~SEAL["bad"]
    noise = np.random.default_rng(0).normal(0, 2e-4, N)
    mixed = SEAL.assign(
        lon=SEAL["lon"].mask(gps, SEAL["true_lon"] + 2 * noise),
        lat=SEAL["lat"].mask(gps, SEAL["true_lat"] + noise[::-1]),
        lc=SEAL["lc"].mask(gps, ""),
        sensor_type=np.where(gps, "gps", "argos-doppler-shift"),
    )
    tracks = sf.tracks.fit(mixed)
    assert np.median(track_data.misses(tracks.fixes, mixed)[0][gps]) < 0.05
    assert root_mean_square(tracks, mixed) < root_mean_square(seal, SEAL)


def test_a_messy_export_gives_a_row_for_every_row(seal, tmp_path, capsys):
    clean = SEAL[["time", "lon", "lat", "lc"]].astype(str).assign(id="007", visible="TRUE")
    changes = {
        "visible is false": {"visible": "FALSE"},
        "no time": {"time": ""},
        "unreadable time": {"time": "soon"},
        "no longitude": {"lon": "", "lat": ""},
        "coordinates out of range": {"lat": "999"},
        "position 0, 0 marks a failed fix": {"lon": "0", "lat": "0"},
        "no animal id": {"id": ""},
        "repeats another fix exactly": {},
    }
    extra = [clean.iloc[[100]].assign(**change) for change in changes.values()]
    table = pd.concat([clean, *extra, clean[:2].assign(id="=$two$")], ignore_index=True)
    table.rename(columns=str.upper).to_csv(tmp_path / "in.csv", index=False, sep=";")
    files = {"out": "out.csv", "regular": "hourly.geojson", "summary": "s.csv", "plot": "map.png"}
    options = [f"--{name}={tmp_path / file}" for name, file in files.items()]
    assert main(["track", str(tmp_path / "in.csv"), "--json", "--step", "6h", *options]) == 0

    printed = capsys.readouterr()
    record = json.loads(printed.out)
    assert record["log_likelihood"] == pytest.approx(seal.log_likelihood)
    assert [animal["converged"] for animal in record["animals"]] == [True, False]
    assert not record["converged"]
    assert "=$two$" in printed.err
    out = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert out["time"].tolist() == table["time"].tolist()
    assert out["id"].iloc[[0, -1]].tolist() == ["007", "'=$two$"]
    assert out["unused"][N:-2].tolist() == list(changes)
    assert "too few" in out["unused"].iloc[-1]
    assert out["outlier"][:N].tolist() == [str(flag).lower() for flag in seal.fixes["outlier"]]
    # A row that was left out still gets the position at its time.
    assert float(out["lat"][N]) == pytest.approx(seal.fixes["lat"][100], abs=1e-7)
    assert float(out["radius95_km"][N]) == pytest.approx(seal.fixes["radius95_km"][100], rel=1e-4)

    points = json.loads((tmp_path / "hourly.geojson").read_text())["features"]
    times = pd.to_datetime([point["properties"]["time"] for point in points]).tz_convert(None)
    assert times.equals(pd.date_range(SEAL["time"][0].ceil("6h"), SEAL["time"][N - 1], freq="6h"))
    seconds = [(t - SEAL["time"][0]) / pd.Timedelta("1s") for t in (times, SEAL["time"])]
    straight = [np.interp(*seconds, seal.fixes[name]) for name in ("lon", "lat")]
    lon, lat = np.array([point["geometry"]["coordinates"] for point in points]).T
    assert np.median(kilometres(lon, lat, *straight)) < 0.5
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_the_dcrw_uses_one_fix_of_each_step():
    table = track_data.gps(4, 120)
    tracks = sf.tracks.fit(table, model="dcrw", step="5min")
    used = tracks.fixes["unused"] == ""
    assert used.sum() == table["time"].add(pd.Timedelta("150s")).dt.floor("5min").nunique() < 120
    assert tracks.fixes["outlier"][used & table["bad"]].mean() > 0.8
    assert root_mean_square(tracks, table) < 0.08
    assert np.all(np.diff(tracks.regular["time"]) == pd.Timedelta("5min"))
    assert tracks.animals["doubt"].tolist() == [""]

    rng = np.random.default_rng(0)
    table["lat"] += 0.1 * rng.uniform(0.5, 1.4, 120) * (rng.random(120) < 0.42)
    with pytest.warns(sf.robust.DoubtWarning):
        tracks = sf.tracks.fit(table, model="dcrw", step="5min")
    assert tracks.animals["doubt"][0] and "IN DOUBT" in tracks.summary()


def test_the_oystercatchers_flights_are_not_flagged(reference):
    tracks = sf.tracks.fit(reference / "robust" / "raw_movebank_oystercatcher_gps.csv")
    assert tracks.fixes["unused"].value_counts().to_dict() == {"": 1498, "visible is false": 2}
    assert tracks.fixes["outlier"].sum() <= 0.02 * 1498
    assert tracks.fixes["shift_km"].median() < 0.02
