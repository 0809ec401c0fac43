import json

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax.cli import main
from scorefilt_jax.experiments import dcrw, local_level, poisson

# From 1000 runs of a separate implementation: the MSE, its standard error, and the share failed.
REFERENCE = {
    (0.15, "implicit"): (0.1360, 0.0007, 0),
    (0.15, "implicit, scaling 0.5"): (0.1320, 0.0005, 0),
    (0.15, "explicit, scaling 0"): (0.1377, 0.0007, 0),
    (0.15, "explicit, scaling 0.5"): (0.1309, 0.0005, 0),
    (0.15, "explicit, scaling 1"): (0.147, 0.004, 0),
    (0.30, "implicit"): (0.376, 0.003, 0),
    (0.30, "implicit, scaling 0.5"): (0.326, 0.002, 0),
    (0.30, "explicit, scaling 0"): (3.8, 0.5, 0.96),
    (0.30, "explicit, scaling 0.5"): (0.333, 0.003, 0.54),
    (0.30, "explicit, scaling 1"): (4.4, 0.2, 0.86),
}


def test_the_poisson_command_agrees_with_the_reference_table(tmp_path, capsys):
    folder, count = tmp_path / "new", 32
    command = ["experiment", "poisson", "--replications", str(count), "--out", str(folder)]
    assert main(command) == 0
    assert "explicit, scaling 0.5" in capsys.readouterr().out
    assert (folder / "poisson-figure.png").read_bytes().startswith(b"\x89PNG")
    table = pd.read_csv(folder / "poisson-table.csv").set_index(["state_sd", "method", "measure"])
    for label, (mse, error, failing) in REFERENCE.items():
        row = table.loc[(*label, "mse")]
        assert abs(row["failed"] - count * failing) <= 3 * np.sqrt(count * failing * (1 - failing))
        if row["failed"] < count:
            ours = error * np.sqrt(1000 * (1 - failing) / (count - row["failed"]))
            assert abs(row["mean"] - mse) < 3 * np.hypot(error, ours), label
    means = table.sort_index().loc[0.30, "mean"]
    assert means["implicit", "overshoots_down"] == means["implicit", "overshoots_up"] == 0
    assert means["explicit, scaling 0", "overshoots_down"] == 1
    assert means["explicit, scaling 1", "overshoots_up"] == 1

    # The figure draws a run of the table.
    truth, estimates = poisson.paths(0, 5, **poisson.SETTINGS[1])
    saved = sf.experiments.load(folder / "poisson-replications.sqlite")
    errors = (np.asarray(estimates["implicit"]) - np.asarray(truth))[2500:]
    assert np.mean(errors**2) == pytest.approx(saved.values("mse", "implicit", state_sd=0.3)[5])

    assert main([*command, "--seed", "1"]) == 1
    assert "another seed" in capsys.readouterr().err


def test_fitted_filters_are_scored_out_of_sample(monkeypatch):
    monkeypatch.setattr(poisson, "RIVALS", ())  # each has a search of its own to compile
    results = poisson.fitted(4, progress=False)
    for state_sd, mse, rate in ((0.15, 0.139, 0.122), (0.30, 0.379, 0.255)):
        mean = {
            measure: results.values(measure, "implicit", state_sd=state_sd).mean()
            for measure in ("mse", "learning_rate", "converged")
        }
        assert mean == pytest.approx({"mse": mse, "learning_rate": rate, "converged": 1}, rel=0.25)


def test_the_local_level_bound_is_the_simulated_error(tmp_path, capsys):
    options = ["--replications", "96", "--out", str(tmp_path), "--json", "--quiet"]
    assert main(["experiment", "local-level", *options]) == 0
    table = pd.DataFrame(json.loads(capsys.readouterr().out)["table"])
    assert len(table) == sum(map(len, local_level.LEARNING_RATES.values()))
    assert np.all(np.abs(table["mean"] - table["bound"]) < 3 * table["std_error"])
    assert np.all(table["misspecified_bound"] >= table["bound"] * (1 - 1e-9))
    assert table["bound"].min() == pytest.approx(0.780776, abs=1e-5)


def textbook_forecasts(name, y, shifted, persistence=0.7, step=0.1, noise=0.4):
    transition = np.kron([[1 + persistence, -persistence], [1, 0]], np.eye(2))
    mean, covariance, forecasts = np.tile(y[0], 2), np.zeros((4, 4)), []
    for row, is_outlier in zip(y, shifted, strict=True):
        mean = transition @ mean
        covariance = transition @ covariance @ transition.T + np.diag([step, step, 0, 0])
        forecasts.append(mean[:2])
        error = row - mean[:2]
        stretch = np.maximum(np.abs(error) / np.sqrt(noise) / 2, 1) ** (name == "huber")
        inverse = np.linalg.inv(covariance[:2, :2] + np.diag(noise * stretch))
        if name == "fast-updating" and error @ inverse @ error > 3.0348543**2:
            covariance = 2 * covariance
        elif not (name == "oracle" and is_outlier):
            gain = covariance[:, :2] @ inverse
            mean, covariance = mean + gain @ error, covariance - gain @ covariance[:2]
    return forecasts


@pytest.mark.parametrize("name", ["fast-updating", "huber", "oracle"])
def test_each_forecast_filter_agrees_with_a_textbook_loop(name):
    shifted = np.isin(np.arange(20), (4, 14))
    y = np.random.default_rng(0).normal(0, 0.5, (20, 2)).cumsum(axis=0) + 4 * shifted[:, None]
    estimates = dict(zip(dcrw.PARAMETERS, np.array([[0.7], [0.1], [0.4]]), strict=True))
    forecasts = dcrw._forecast(name, estimates, y[None], np.tile(shifted[:, None], (1, 1, 2)))
    np.testing.assert_allclose(forecasts[0], textbook_forecasts(name, y, shifted), atol=1e-10)


def test_the_oracle_recovers_the_track_at_every_share_and_shift(monkeypatch):
    monkeypatch.setattr(dcrw, "METHODS", {"oracle": "oracle"})  # the others are slow to compile
    results = dcrw.study_2(3, progress=False)
    table = dcrw.table(results).set_index("measure")
    assert len(results.settings) == 9 and not table["failed"].any()
    for measure, most in (("persistence", 0.12), ("observation_variance", 0.12), ("signal", 0.6)):
        assert table.loc[f"rmse_{measure}", "mean"].between(0.005, most).all()
    squares = results.values("signal", "oracle", share=0)
    assert table.loc["rmse_signal", "mean"].iloc[0] == pytest.approx(np.sqrt(squares.mean()))
    # The oracle never sees a shift, so its size matters only to the ordinary filter.
    small, large = (
        [results.values(m, "oracle", shift=shift) for m in ("shifted_msfe", "shifted_msfe_kalman")]
        for shift in (1, 9)
    )
    np.testing.assert_allclose(small[0], large[0], rtol=1e-6)
    assert np.all(large[1] > small[1] + 2)
    assert len(sf.plots.study(results).axes) == 8


def test_detection_counts_each_kind_of_row():
    truth = np.array([[1, 1, 0, 0, 0, 0]], bool)
    train = sf.robust.simulators.Sample(None, None, None, truth, None)
    rates = dcrw._detection(np.array([[1, 0, 1, 0, 0, 0]], bool), train)
    assert rates == {"sensitivity": 0.5, "specificity": 0.75}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["poisson", "--replications", "0"], "replications must"),
        (["poisson", "--lengths", "200"], "only dcrw-1"),
        (["dcrw-1", "--lengths", "3"], "lengths must"),
        (["poisson", "--processes", "2"], "give all of"),
        (["poisson", "--out", __file__], "is a file"),
    ],
)
def test_bad_options_end_in_one_line(tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    assert main(["experiment", *options]) == 1
    assert message in capsys.readouterr().err
