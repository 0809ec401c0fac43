"""Files that the first release wrote open with the values that it found in them."""

import json
import shutil

import numpy as np
import pytest

import scorefilt_jax as sf

FITS = (
    *("t_leverage", "gjr", "skew_t", "poisson_two_lags", "two_returns", "seasonal_dated"),
    *("autoregression", "bellman", "robust_level", "robust_track"),
)


@pytest.mark.parametrize("name", FITS)
def test_a_saved_fit_opens_whole_and_filters_as_it_did(reference, name, tmp_path):
    expected = json.loads((reference / "released" / "_expected.json").read_text())
    assert set(expected) == set(FITS)
    expected, fit = expected[name], sf.load(reference / "released" / f"{name}.json")
    y = np.array(expected["y"], float)
    assert fit.log_likelihood == expected["log_likelihood"]
    np.testing.assert_array_equal(fit.y, y[:300])
    total = sf.filter(fit.model, y).log_likelihood
    assert total == pytest.approx(expected["model_log_likelihood_on_y"], rel=1e-11)
    for marks in {"outliers", "breaks"} & set(expected):
        assert np.flatnonzero(getattr(fit, marks)).tolist() == expected[marks]
    sf.save(fit, tmp_path / "again.json")
    assert sf.load(tmp_path / "again.json").summary() == fit.summary()


def test_the_results_of_an_experiment_open(reference, tmp_path):
    # SQLite may write to a file that it opens.
    source = reference / "released" / "local-level-replications.sqlite"
    results = sf.experiments.load(shutil.copyfile(source, tmp_path / source.name))
    assert results.table()["mean"].sum() == pytest.approx(53.28266964488325, rel=1e-12)
