"""``scorefilt fit --model`` and ``--initial``, and forecasts from what they save."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import scorefilt_jax as sf
from scorefilt_jax import cli
from scorefilt_jax.cli import score_model, volatility_model


@pytest.fixture(autouse=True)
def returns(command):
    """With no compiled code, so that the tests of mistakes need none."""
    y, variance = np.random.default_rng(0).standard_t(8, 500), 4.0
    for t in range(len(y)):
        y[t] *= np.sqrt(0.75 * variance)
        variance = 0.05 + (0.05 + 0.15 * (y[t] < 0)) * y[t] ** 2 + 0.83 * variance
    dates = pd.bdate_range("2020-01-01", periods=len(y), name="date")
    pd.DataFrame({"r": y, "other": y[::-1]}, dates).to_csv("r.csv")
    return y


def test_gjr_is_fitted_written_and_forecast_from_its_file(command, returns):
    files = "--json --out out.csv --plot out.svg --save fit.json"
    model = "--model gjr --errors t --autoregression 1"
    status, out, err = command(f"fit r.csv --column r {model} {files}")
    assert (status, err) == (0, "")
    record, rows = json.loads(out), pd.read_csv("out.csv")
    assert record["model"] == "AR(1)-GJR-GARCH(1, 1), t errors"
    assert list(rows) == ["date", "r", "predicted_mean", "volatility", "log_density"]
    assert "AR(1)-GJR-GARCH" in Path("out.svg").read_text()

    p, variance = record["parameters"], rows["volatility"].to_numpy() ** 2
    means = p["mean"] + p["autoregression"][0] * (returns - p["mean"])
    assert_allclose(rows["predicted_mean"][1:], means[:-1])
    errors = returns - rows["predicted_mean"].to_numpy()
    after = p["omega"] + (p["alpha"] + p["gamma"] * (errors < 0)) * errors**2 + p["beta"] * variance
    assert_allclose(variance[1:], after[:-1])
    assert rows["log_density"].sum() == pytest.approx(record["log_likelihood"], abs=1e-6)

    # The saved fit keeps the start that it found.
    again = sf.filter(sf.load("fit.json").model, returns)
    assert_allclose(again.predicted, variance)
    status, out, _ = command("forecast fit.json --horizon 2 --parameter variance --json")
    persistence = p["alpha"] + p["gamma"] / 2 + p["beta"]
    assert status == 0
    assert_allclose(json.loads(out)["mean"], [after[-1], p["omega"] + persistence * after[-1]])


def parsed(options):
    return cli._parser("fit").parse_args(f"fit r.csv {options}".split())


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ("--model GARCH", "GARCH(1, 1), normal errors"),
        ("--model garch --leverage --errors skew-t", "GJR-GARCH(1, 1), skew-t errors"),
        ("--model egarch --errors ged --autoregression 2", "AR(2)-EGARCH(1, 1), ged errors"),
        ("--model dcc --leverage --errors t", "DCC(1, 1) over GJR-GARCH(1, 1), t errors"),
    ],
)
def test_options_reach_the_model(options, name):
    assert volatility_model.build(parsed(options)).describe() == name


@pytest.mark.parametrize(
    ("maker", "options"),
    [
        (score_model, "--density hansen-skew-t"),
        (volatility_model, "--model egarch"),
        (volatility_model, "--model dcc"),
    ],
)
def test_every_kind_of_model_takes_the_rule_for_its_start(maker, options):
    assert maker.build(parsed(options)).start.rule == "first-rows"
    assert maker.build(parsed(f"{options} --initial sample")).start.rule == "sample"
    assert maker.build(parsed(f"{options} --initial long-run")).start is None


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--column r", 2, "--density --model is required"),
        ("--column r --model garch --density normal", 2, "not allowed with"),
        ("--column r --model garch --scaling 0", 1, "--scaling goes with --density"),
        ("--column r --model garch --robust", 1, "--robust goes with --density"),
        ("--column r --model garch --regressors other", 1, "--regressors goes with --density"),
        ("--column r --density normal --errors t", 1, "--errors goes with --model"),
        ("--column r --model garch --autoregression -1", 1, "must be from 0"),
        ("--columns r,other --model dcc --errors ged", 1, '"normal" or "t"'),
        ("--columns r,other --model dcc --autoregression 1", 1, "constant means"),
        ("--columns r --model dcc", 1, "two or more assets"),
        ("--model dcc", 1, "name the columns"),
    ],
)
def test_a_mistake_is_named(command, options, status, message):
    found, out, err = command(f"fit r.csv {options}")
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert message in err
