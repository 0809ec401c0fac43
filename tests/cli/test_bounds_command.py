"""``scorefilt bounds``, and the figures of bounds and bands."""

import json

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax.bellman import Smoothed
from scorefilt_jax.cli import main


@pytest.fixture
def command(tmp_path):
    pd.DataFrame({"flow": sf.io.nile()[1]}).to_csv(tmp_path / "nile.csv", index=False)
    return ["bounds", str(tmp_path / "nile.csv"), "--column", "flow", "--density", "normal"]


def test_stated_moments_give_the_bound_of_the_fitted_filter(command, tmp_path, capsys):
    table = tmp_path / "bounds.csv"
    assert main([*command, "--state-noise", "1500", "--json", "--out", str(table)]) == 0
    record = json.loads(capsys.readouterr().out)
    phi, rate, variance = (
        record["parameters"][name] for name in ("persistence", "learning_rate", "density.variance")
    )
    kept = variance / (variance + rate)
    expected = kept**2 * (rate**2 / variance + 1500) / (1 - (kept * phi) ** 2)
    assert record["stability"]["rate"] == pytest.approx(kept * phi)
    assert record["mse"]["asymptotic"] == pytest.approx(expected)
    assert record["tuned"]["asymptotic"] < expected
    assert pd.read_csv(table)["filtered_bound"].iloc[-1] == pytest.approx(expected)


def test_moments_from_the_data_are_called_estimates(command, capsys):
    assert main(command) == 0
    assert "an estimate, since the moments come from data" in " ".join(
        capsys.readouterr().out.split()
    )
    assert main([*command, "--state-variance", "1"]) == 1
    assert "goes with --step-variance" in capsys.readouterr().err


def test_the_figure_sets_the_simulated_error_beside_its_bound():
    model = sf.ScoreFilter(sf.densities.Normal(variance=2.0), None, 0.0, 0.8, 1.0)
    by_time, by_rate = sf.plots.error_bound(model, sf.bounds.Correct(0.5, 0.2)).axes
    for panel in (by_time, by_rate):  # for a Gaussian mean the bound is exact
        bound, simulated = (line.get_ydata() for line in panel.lines[:2])
        np.testing.assert_allclose(simulated, bound, rtol=0.15)
    with pytest.raises(ValueError, match="one lag"):
        sf.plots.error_bound(sf.ScoreFilter(model.density, lags=(1, 2)), sf.bounds.Correct(0.5))


def test_the_band_has_a_panel_for_each_coordinate():
    result = Smoothed(np.zeros((5, 2)), np.tile(np.diag([1.0, 4.0]), (5, 1, 1)), 0.0)
    panels = sf.plots.state_band(result).axes
    tops = [panel.collections[0].get_paths()[0].vertices[:, 1].max() for panel in panels]
    assert tops == pytest.approx([1.959964, 2 * 1.959964])
