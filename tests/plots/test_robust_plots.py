from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax.robust import Path, RobustFit
from scorefilt_jax.robust.result import without_errors

ROWS = np.arange(30)
FITTED = np.column_stack([ROWS, np.sqrt(ROWS)])
Y = FITTED + np.outer(ROWS == 4, [0, 9]) + np.outer(ROWS == 20, [1e6, 1e6])
COUNTS = np.array([5, 2, 1])
FIT = RobustFit(
    model=sf.kalman.DCRW(),
    log_likelihood=-1.0,
    **without_errors(sf.kalman.DCRW(), Y),
    outliers=np.isin(ROWS, (4, 20)),
    shifts=Y - FITTED,
    breaks=ROWS == 12,
    fitted=FITTED,
    fitted_covariance=np.tile(4 * np.eye(2), (30, 1, 1)),
    status=sf.Status.CONVERGED,
    penalty=3.0,
    path=Path(np.array([2.0, 3, 4]), np.array([9.0, 7, 8]), 0, COUNTS, 0, COUNTS < 5, {}, 0, 1),
    y=pd.DataFrame(Y, pd.period_range("2000", periods=30, freq="M"), ["$east_$", "north"]),
)


def labelled(panel):
    return {artist.get_label(): artist for artist in (*panel.lines, *panel.collections)}


def test_a_track_circles_its_outliers_and_is_not_flattened_by_a_wild_one(tmp_path):
    figure = sf.plots.robust_fit(FIT)
    sf.plots.save(figure, tmp_path / "track.png")
    drawn = labelled(figure.axes[0])
    np.testing.assert_array_equal(drawn["outliers"].get_offsets(), Y[[4]])
    np.testing.assert_array_equal(drawn["smoothed path"].get_xydata(), FITTED)
    np.testing.assert_array_equal(drawn["breaks"].get_xydata(), FITTED[[12]])
    assert len(drawn["outliers beyond the view"].get_xdata()) == 1
    assert figure.axes[0].get_xlim()[1] < 100


def test_series_have_bands_and_breaks_and_own_up_to_failure():
    top, bottom = sf.plots.robust_series(replace(FIT, status=sf.Status.STALLED), ROWS).axes
    band = labelled(bottom)["95% band"].get_paths()[0].vertices[:, 1]
    assert band.min() == pytest.approx(-3.92, abs=0.001)
    assert labelled(top)["breaks"].get_segments()[0][0, 0] == 12
    assert "NOT CONVERGED" in top.get_title() and bottom.get_ylabel() == "north"
    dated = sf.plots.robust_series(FIT).axes[0].lines[0].get_xdata()
    assert dated[1] == np.datetime64("2000-02-01")


def test_the_path_marks_the_selected_and_the_unconverged():
    drawn = labelled(sf.plots.robust_path(FIT).axes[0])
    assert drawn["selected: 3"].get_xdata()[0] == 3
    assert drawn["not converged"].get_xydata().tolist() == [[2, 9]]
    with pytest.raises(ValueError, match="no path"):
        sf.plots.robust_path(replace(FIT, path=None, method="huber"))
