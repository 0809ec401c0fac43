"""The times of fixes, under names that no maker uses."""

import numpy as np
import pandas as pd
import pytest

from scorefilt_jax.tracks.reading import read_export

TIMES = pd.date_range("1968-12-31 20:00:07", periods=20, freq="37min", unit="us")
PLACES = pd.DataFrame({"lon": 8 + np.arange(20) ** 2 / 1e4, "lat": 47.0})


@pytest.mark.parametrize(
    "layouts",
    [
        {"Zeitpunkt": "%d.%m.%y %H:%M:%S"},
        {"": "%d-%b-%y %H:%M:%S"},
        {"Datum": "%d.%m.%Y", "Uhrzeit": "%H:%M:%S"},
        {"DATE": "%Y%m%d", "TIME": "%H%M%S"},
        {"Year": "%Y", "DOY": "%j", "Time": "%H:%M:%S"},
        {"Year": "%Y", "Month": "%m", "Day": "%d", "Time": "%H:%M:%S"},
        {"year": "%Y", "month": "%m", "day": "%d", "hour": "%H", "minute": "%M", "second": "%S"},
    ],
)
def test_times_are_found_by_their_contents_and_end_the_table(tmp_path, layouts):
    frame = PLACES.assign(**{name: TIMES.strftime(layout) for name, layout in layouts.items()})
    (tmp_path / "a.csv").write_text(frame.to_csv(index=False) + "8.01,47\n")
    with pytest.warns(UserWarning, match="line 22 was left out"):
        np.testing.assert_array_equal(read_export(tmp_path / "a.csv")[0].time, TIMES)


def test_local_times_are_not_taken_unasked():
    with pytest.raises(ValueError, match="no column of times"):
        read_export(PLACES.assign(study_local_timestamp=TIMES))


def test_a_last_fix_without_a_time_is_still_a_row(tmp_path):
    PLACES.assign(id="Ada", time=TIMES.where(TIMES[-1] > TIMES)).to_csv(tmp_path / "a.csv")
    assert read_export(tmp_path / "a.csv")[0].unused[-1] == "no time"
