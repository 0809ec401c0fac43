"""The frame, and the fit, robust and demo commands. The fits share the demo's compiled code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax import cli
from scorefilt_jax.cli import score_model

YEARS, FLOW = sf.io.nile()


@pytest.fixture(autouse=True)
def nile(command):
    rows = {"year": YEARS, "flow": FLOW, "dam": 1 * (YEARS > 1898), "note": ["=dry"] * 100}
    pd.DataFrame(rows).assign(gappy=np.where(YEARS == 1880, np.nan, 1)).to_csv(
        "nile.csv", index=False
    )


def test_the_demo_finds_the_dam_and_keeps_an_older_figure(command):
    Path("scorefilt-demo.png").write_text("mine")
    status, out, _ = command("demo")
    assert status == 0
    assert out.count("converged") == 4
    assert "breaks in 1899." in out
    assert "20 of the track's 20 shifted rows" in out
    assert Path("scorefilt-demo.png").read_text() == "mine"
    assert Path("scorefilt-demo-2.png").read_bytes().startswith(b"\x89PNG")


def test_fit_reports_what_the_library_finds(command):
    files = "--out out.csv --plot out.svg --save fit.json"
    status, out, err = command(f"fit nile.csv --column Flow --density normal --json {files}")
    assert (status, err) == (0, "")
    fit, record = sf.fit(sf.ScoreFilter(sf.densities.Normal()), FLOW), json.loads(out)
    assert record["converged"] is True
    assert record["log_likelihood"] == fit.log_likelihood
    assert record["std_errors"]["persistence"] == fit.std_errors["persistence"]
    rows = pd.read_csv("out.csv")
    assert list(rows) == ["year", "flow", "predicted_mean", "filtered_mean", "log_density"]
    np.testing.assert_allclose(rows["filtered_mean"], sf.filter(fit.model, FLOW).filtered)
    assert "<svg" in Path("out.svg").read_text()
    assert sf.load("fit.json").y.index.tolist() == YEARS.tolist()


def test_a_robust_fit_reports_marks_and_skips_its_outliers(command):
    table = pd.read_csv("nile.csv")
    table.loc[60, "flow"] *= 30
    table.to_csv("nile.csv", index=False)
    line, files = "fit nile.csv --column flow --density normal", "--out out.csv --plot out.svg"
    status, out, err = command(f"{line} --robust --json {files} --save fit.json")
    record, rows, fit = json.loads(out), pd.read_csv("out.csv"), sf.load("fit.json")
    assert (status, err, record["outliers"]) == (0, "", [60])
    assert rows["year"][rows["outlier"]].tolist() == fit.y.index[fit.outliers].tolist() == [1931]
    assert rows["filtered_mean"][60] == rows["predicted_mean"][60] == rows["fitted_flow"][60]
    assert rows["suspicion"][60] > 0.99 and rows["shift_flow"][60] > 20_000
    assert "outliers beyond the view" in Path("out.svg").read_text()
    assert "1, at 1931\n" in command(f"{line} --robust")[1]
    assert command(f"{line} --penalty 4")[::2] == (
        1,
        "scorefilt: error: --penalty is for --robust\n",
    )


def test_robust_reports_outliers_and_breaks(command):
    table = pd.read_csv("nile.csv")
    table.loc[60, "flow"] += 2000
    table.to_excel("nile.xlsx", index=False)
    files = "--out out.csv --plot out.png --save fit.json"
    status, out, _ = command(f"robust nile.xlsx --columns flow --model local-level --json {files}")
    record, rows = json.loads(out), pd.read_csv("out.csv")
    assert (status, record["converged"], record["outliers"]) == (0, True, [60])
    assert rows["year"][rows["break"]].tolist() == [1899]
    assert rows["shift_flow"][60] == pytest.approx(2000, abs=300)
    assert sf.load("fit.json").log_likelihood == record["log_likelihood"]
    assert "1, at 1899\n" in command("robust nile.xlsx --columns flow --model local-level")[1]


def test_options_reach_the_model_and_its_inputs():
    line = (
        "fit nile.csv --column flow --density Zero-Inflated-Binomial --varying inflation "
        "--link probit --update explicit --scaling 0.5 --regressors dam --trials year "
        "--fixed persistence=0.9,mean=1 --fixed learning_rate=0.2"
    )
    arguments = cli._parser("fit").parse_args(line.split())
    model = score_model.build(arguments)
    assert model.update == sf.Explicit(0.5)
    assert (model.density.varying, model.density.links) == (("inflation",), ("probit",))
    assert dict(arguments.fixed) == {"persistence": 0.9, "mean": 1, "learning_rate": 0.2}
    _, y, x = score_model.load(arguments, model)[()]
    np.testing.assert_array_equal(
        [y, x["trials"], x["regressors"][:, 0]], [FLOW, YEARS, YEARS > 1898]
    )


def test_a_fit_that_did_not_converge_fails_and_writes_nothing(command, monkeypatch):
    whole = sf.fit
    monkeypatch.setitem(
        vars(sf), "fit", lambda *given, **named: whole(*given, **named, max_steps=1)
    )
    status, out, err = command(
        "fit nile.csv --column flow --density normal --json --out o --save s"
    )
    assert (status, json.loads(out)["converged"]) == (1, False)
    assert err.startswith("scorefilt: error: the fit did not converge")
    assert os.listdir() == ["nile.csv"]


FIT = "fit nile.csv --density normal --column"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "required: COMMAND"),
        ("fit nile.csv --density norml", "invalid choice"),
        ("fit gone.csv --density normal", "gone.csv: No such file"),
        ("fit nile.csv --density normal", "name the columns"),
        (f"{FIT} flo", "no column 'flo'"),
        (f"{FIT} note", "line 2, column 'note'"),
        (f"{FIT} flow --regressors gappy", "line 11, column 'gappy'"),
        (f"{FIT} flow --varying rate", "no parameter 'rate'"),
        (f"{FIT} flow --fixed mean", "name=number"),
        (f"{FIT} flow --out ./nile.csv", "is the input file"),
        (f"{FIT} flow --plot a.docx", "name it .png"),
        ("robust nile.csv --columns flow --model dcrw", "2 columns"),
        ("robust nile.csv --columns flow --model seasonal", "needs --period"),
        ("robust nile.csv --columns flow --model dcrw --order 2", "--order is for"),
        ("robust nile.csv --columns flow --model local-level --penalty -1", "positive"),
        ("track nile.csv", "no column of times"),
        ("track nile.csv --step 1h", "needs --regular"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(command, line, message):
    before = Path("nile.csv").read_bytes()
    status, out, err = command(line)
    assert status != 0
    assert out == ""
    assert err.startswith("scorefilt: error: ")
    assert err.count("\n") == 1
    assert message in err
    assert Path("nile.csv").read_bytes() == before


def test_a_second_fit_reuses_its_programs_and_imports_nothing_slow(tmp_path):
    def run(setup=""):
        program = (
            f"import sys; from scorefilt_jax.cli import main; {setup}\n"
            "assert main() == 0\n"
            "slow = {'optax', 'matplotlib', 'scipy.stats'}\n"
            "assert not slow & set(sys.modules), slow & set(sys.modules)"
        )
        command = [sys.executable, "-c", program, *FIT.split(), "flow", "--json", "--out", "o.csv"]
        return subprocess.run(command, env=settings, check=True, stdout=subprocess.PIPE).stdout

    settings = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    settings |= {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    first = run()
    assert run("from scorefilt_jax.fitting import likelihood; likelihood._Climb = None") == first
    assert list(tmp_path.glob("**/scorefilt/*"))


def test_an_offset_is_not_a_regressor_and_regressors_keep_their_names(command):
    random = np.random.default_rng(0)
    exposure, law = random.normal(2, 0.5, 100), 1.0 * (np.arange(100) % 2)
    counts = random.poisson(np.exp(exposure - 0.5 * law))
    pd.DataFrame({"n": counts, "law": law, "miles": exposure}).to_csv("roads.csv", index=False)
    model = "--density poisson --update explicit --fixed persistence=0.5,learning_rate=0.01"
    line = f"fit roads.csv --column n {model} --regressors law --offset miles --save fit.json"
    status, out, _ = command(line)
    assert status == 0
    assert "coefficients[law]" in out and "miles" not in out
    fit = sf.load("fit.json")
    expected = sf.log_likelihood(fit.model, counts, {"regressors": law, "offset": exposure})
    assert fit.log_likelihood == pytest.approx(expected)
    assert fit.parameters["coefficients"] == pytest.approx([-0.5], abs=0.15)
    pd.DataFrame({"miles": [3.0], "law": [1.0]}).to_csv("ahead.csv", index=False)
    record = json.loads(command("forecast fit.json --future ahead.csv --json")[1])
    ahead = {"regressors": np.append(law, 1), "offset": np.append(exposure, 3)}
    state = sf.filter(fit.model, np.append(counts, 0), ahead).predicted[-1]
    assert record["mean"] == pytest.approx([np.exp(state)])
