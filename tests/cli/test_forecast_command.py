"""``scorefilt forecast``, and the figures of forecasts and residuals."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax.robust.result import without_errors

NOISE = np.random.default_rng(0).normal(size=(60, 3))
DATES = pd.date_range("2020-01-31", periods=64, freq="ME", name="date")
FUTURE = "Rain;date;Price\n1;2025-02-28;0,5\n0;2025-01-31;2\n0;2025-03-31;0\n1;2025-04-30;1\n"


def fit_of(model, y, x=None):
    """A fit at the model's own numbers, which spares a search."""
    fields = without_errors(model, np.asarray(y))
    return sf.Fit(model=model, log_likelihood=-1.0, status=sf.Status.CONVERGED, y=y, x=x, **fields)


@pytest.fixture
def level():
    return fit_of(sf.kalman.LocalLevel(0.3, 2.0), pd.Series(NOISE[:, 0], DATES[:60], name="$a$"))


@pytest.fixture
def regression(command):
    model = sf.ScoreFilter(sf.densities.Poisson(), sf.Explicit(), 1.0, coefficients=[0.5, -0.2])
    x = pd.DataFrame(NOISE[:, 1:], DATES[:60], ["price", "rain"])
    fit = fit_of(model, pd.Series(np.floor(np.exp(1 + NOISE[:, 0] / 2)), DATES[:60]), x)
    sf.save(fit, "fit.json")
    Path("future.csv").write_text(FUTURE)
    return fit


def test_a_saved_fit_is_forecast_with_its_dates(command, level):
    sf.save(level, "fit.json")
    status, out, _ = command("forecast fit.json --horizon 4 --json --out out.csv --plot fan.png")
    table = pd.read_csv("out.csv", index_col="date", parse_dates=True)
    assert status == 0
    assert list(table.index) == list(DATES[60:])
    np.testing.assert_allclose(table, sf.forecast(level, 4).table())
    np.testing.assert_allclose(json.loads(out)["upper"], table.upper)
    assert Path("fan.png").read_bytes().startswith(b"\x89PNG")


def test_future_regressors_are_read_by_name_and_date(command, regression):
    status, out, _ = command("forecast fit.json --future future.csv --json")
    expected = sf.forecast(regression, 4, future_x=[[2, 0], [0.5, 1], [0, 0], [1, 1]])
    assert status == 0
    np.testing.assert_allclose(json.loads(out)["mean"], expected.mean)


@pytest.mark.parametrize(
    ("options", "text", "message"),
    [
        ("", FUTURE, "regressors (price, rain); give their future values"),
        ("--future future.csv --horizon 5", FUTURE, "has 4 rows"),
        ("--future future.csv", FUTURE.replace("Price", "cost"), "price"),
        ("--future future.csv", FUTURE.replace("0,5", ""), "is missing"),
        ("--future future.csv", FUTURE.replace("2025", "2021"), "must go on from the end"),
        ("--future future.csv --out future.csv", FUTURE, "is the input file"),
    ],
)
def test_bad_futures_are_named(command, regression, options, text, message):
    Path("future.csv").write_text(text)
    status, _, error = command(f"forecast fit.json {options}")
    assert status == 1
    assert message in error


def test_figures_draw_the_numbers_of_the_results(level):
    forecast, predictions = sf.forecast(level, 4), sf.forecasting.predictive(level)
    panel = sf.plots.fan(forecast).axes[0]
    np.testing.assert_allclose(panel.lines[-1].get_ydata(), forecast.median)
    assert panel.collections[0].get_paths()[0].vertices[:, 1].max() == forecast.upper.max()
    assert panel.get_ylabel() == r"\$a\$"
    drawn = sf.plots.diagnostics(level).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(drawn, predictions.quantile_residuals())
    marked = sf.plots.value_at_risk(level, 0.3).axes[0].lines[-1].get_ydata()
    with pytest.warns(RuntimeWarning, match="1 of 60"):  # the diffuse start
        assert len(marked) == predictions.backtest(0.3).exceedances > 0


def test_risk_over_several_rows_is_reported(command, level):
    sf.save(level, "fit.json")
    options = "--horizon 4 --cumulative --risk 0.05 --tail upper"
    status, out, _ = command(f"forecast fit.json {options} --json --out out.csv")
    expected = sf.forecast(level, 4).cumulative().table(0.05, "upper")
    assert status == 0
    np.testing.assert_allclose(pd.read_csv("out.csv", index_col="date"), expected)
    np.testing.assert_allclose(json.loads(out)["expected_shortfall"], expected.expected_shortfall)
    assert "is for --risk" in command("forecast fit.json --tail upper")[2]
    assert "not a moving parameter" in command("forecast fit.json --parameter scale")[2]


def test_an_expectile_is_fitted_saved_and_forecast(command):
    pd.DataFrame({"y": NOISE.cumsum()}).to_csv("y.csv", index=False)
    line = "fit y.csv --column y --density expectile --update explicit"
    assert "--level" in command(line)[2]
    assert command(f"{line} --level 0.2 --save fit.json")[0] == 0
    fit, (status, out, _) = sf.load("fit.json"), command("forecast fit.json --json --plot fan.png")
    mean, persistence = fit.parameters["mean"], fit.parameters["persistence"]
    expected = mean + persistence * (sf.filter(fit.model, fit.y).filtered.iloc[-1] - mean)
    assert status == 0
    assert fit.model.density.level == 0.2
    np.testing.assert_allclose(json.loads(out)["expectile"], [expected])
