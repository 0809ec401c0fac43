"""Maps of made-up results; nothing here is fitted."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf


def tracks(names):
    row = np.tile(np.arange(20), len(names))
    lon, lat = 179.9 + row / 100, 60 + np.sin(row) / 50 + np.arange(len(row)) // 20 / 10
    fixes = pd.DataFrame({"id": np.repeat(names, 20), "lon": lon, "lat": lat, "unused": ""})
    fixes = fixes.assign(observed_lon=lon, observed_lat=lat, outlier=False)
    return SimpleNamespace(fixes=fixes, times=row)


def fixes_in_frame(panel):
    marks = [line for line in panel.lines if line.get_label() in ("fix", "outlier", "left out")]
    return sum(panel.viewLim.contains(*point) for line in marks for point in line.get_xydata())


def test_every_fix_is_in_a_frame_and_a_dwarfed_track_gets_a_close_up():
    found = tracks(["wild", "unfitted"])
    found.fixes.loc[3, ["observed_lat", "outlier"]] = 20.0, True
    found.fixes.loc[4, ["observed_lon", "unused"]] = 150.0, "visible is false"
    found.fixes.loc[20:, ["lon", "lat", "unused"]] = np.nan, np.nan, "animal not fitted"
    panels = sf.plots.track_map(found).axes
    assert [fixes_in_frame(panel) for panel in panels] == [20, 18, 20]
    assert panels[1].viewLim.width < 20 < 4000 < panels[0].viewLim.width
    with pytest.raises(ValueError, match="some of the ids"):
        sf.plots.track_map(found, ["other"])


@pytest.mark.parametrize("count", [1, 2, 70])
def test_every_name_and_the_legend_lie_whole_within_the_figure(count):
    names = [f"_{number}$" + "W" * (90 if number < 2 else 3) for number in range(count)]
    figure = sf.plots.track_map(tracks(names))
    figure.draw_without_rendering()
    titles, legend = [panel.title for panel in figure.axes], figure.legends[0]
    shown = "".join(text.get_text() for text in [*titles, *legend.get_texts()])
    assert all(name in shown.replace("\n", "").replace("\\", "") for name in names)
    boxes = [artist.get_window_extent() for artist in [*titles, legend]]
    for box in boxes:
        assert all(figure.bbox.contains(*corner) for corner in box.corners())
        assert box.count_overlaps(boxes) == 1
