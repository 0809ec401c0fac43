"""Files laid out as each maker's software writes them, with invented values."""

import gzip

import numpy as np
import pytest

from scorefilt_jax.tracks.reading import read_export

# The text above the data, a row with {h} for its hour, and the id and source of error to find.
LAYOUTS = {
    "Vectronic GPS Plus": (
        "No,CollarID,UTC_Date,UTC_Time,LMT_Date,LMT_Time,Latitude [°],Longitude [°],DOP,AnimalID",
        "{h},4711,31.05.2024,{h}:30:00,01.06.2024,03:00:00,61.5,9.{h},1.8,N/A",
        ("4711", "dop"),
    ),
    "Vectronic web": (
        "Collar ID;Acq. Time [UTC];Latitude[deg];Longitude[deg];DOP",
        "4711;2024-05-31 {h}:30:00;61,5;9,{h};1,8",
        ("4711", "dop"),
    ),
    "Vectronic API": (
        "idPosition,idCollar,acquisitionTime,scts,latitude,longitude,dop",
        "{h},4711,2024-05-31T{h}:30:00,2024-06-02T00:00:00,61.5,9.{h},1.8",
        ("4711", "dop"),
    ),
    "Lotek": (
        "Device Name, Device ID, Date & Time [GMT], Date & Time [Local], Latitude, Longitude, DOP",
        "Elk, 80123, 5/31/2024 {h}:30:00, 5/31/2024 4:00:00, 61.5, 9.{h}, 2.2",
        ("80123", "dop"),
    ),
    "Telonics": (
        "Telonics Data Report\n\nCTN,700001A\nMeasurement Units,,,degrees,degrees,,\n\n"
        "Acquisition Time,GPS Fix Time,GPS Fix Attempt,GPS Latitude,GPS Longitude,"
        "GPS Horizontal Dilution,Error",
        "2024.05.31 {h}:31:09,2024.05.31 {h}:30:00,Succeeded,61.5,9.{h},1.1,Bad checksum",
        ("", "dop"),
    ),
    "Wildlife Computers FastGPS": (
        ",,,,,,,,,,\nName,Day,Time,Satellites,InitTime,Latitude,Longitude,Id,Range,Id,Range",
        "seal,31-May-2024,{h}:30:00,7,01:00:00 30-May-2024,61.5,9.{h},{h},100,3,200",
        ("seal", "fastloc"),
    ),
    "Wildlife Computers Locations": (
        "DeployID,Ptt,Date,Type,Quality,Latitude,Longitude",
        "seal,123,{h}:30:00 31-May-2024,FastGPS,8,61.5,9.{h}",
        ("seal", "fastloc"),
    ),
    "Argos web service": (
        "platformId;locationDate;latitude;longitude;locationClass;semiMajor;semiMinor;orientation;hdop",
        "123;2024-05-31T{h}:30:00.000Z;61.5;9.{h};A;2000;300;80;450",
        ("123", "ellipse"),
    ),
}
TIMES = np.array(["2024-05-31T11:30", "2024-05-31T12:30"], dtype="datetime64[us]")


@pytest.mark.parametrize("maker", LAYOUTS)
def test_an_export_is_read_without_options(maker, tmp_path):
    head, row, (animal, source) = LAYOUTS[maker]
    text = "\n".join([head, row.format(h=11), row.format(h=12)])
    (tmp_path / "export.csv").write_text(text, encoding="utf-8")
    fixes, errors, _ = read_export(tmp_path / "export.csv")
    np.testing.assert_array_equal(fixes.time, TIMES)
    assert (list(fixes.lon), list(fixes.lat)) == ([9.11, 9.12], [61.5, 61.5])
    assert (set(fixes.animal), set(errors.source), set(fixes.unused)) == ({animal}, {source}, {""})


def gpx(tag, time=True):
    times = ["<time>2024-05-31T11:30:00Z</time>", "<time>2024-05-31T14:30:00+02:00</time>"]
    return "".join(f'<{tag} lat="61.5" lon="9.1">{t * time}<hdop>2</hdop></{tag}>' for t in times)


def test_each_gpx_track_is_an_animal_and_waypoints_serve_without_tracks(tmp_path):
    segment = f"<trkseg>{gpx('trkpt')}</trkseg>"
    named, nameless = f"<trk><name>Åse</name>{segment}</trk>", f"<trk>{segment}</trk>"
    text = f'<gpx version="1.1">{gpx("wpt")}{named}{nameless}</gpx>'
    (tmp_path / "a.GPX.gz").write_bytes(gzip.compress(text.encode()))
    fixes, errors, _ = read_export(tmp_path / "a.GPX.gz")
    assert list(fixes.animal) == ["Åse", "Åse", "track 2", "track 2"]
    np.testing.assert_array_equal(fixes.time, np.tile(TIMES, 2))
    assert (fixes.lon[0], fixes.lat[0], errors.source[0]) == (9.1, 61.5, "dop")
    (tmp_path / "b.gpx").write_text(f'<gpx version="1.1">{gpx("wpt")}</gpx>')
    np.testing.assert_array_equal(read_export(tmp_path / "b.gpx")[0].time, TIMES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<gpx><trk>", "not a readable GPX file"),
        ('<gpx><wpt lat="north" lon="9"/></gpx>', "not a readable GPX file"),
        (f"<gpx>{gpx('wpt', time=False)}</gpx>", "with a time"),
    ],
)
def test_a_gpx_file_without_fixes_says_why(text, message, tmp_path):
    (tmp_path / "a.gpx").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_export(tmp_path / "a.gpx")
