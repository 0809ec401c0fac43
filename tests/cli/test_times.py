"""The time axis in files, and several series in one file."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import scorefilt_jax as sf

ROBUST = "--model seasonal --period 4 --method classical"
SHOPS = "shops.csv --column units --density poisson --regressors price"
SPELLINGS = {
    "h": ["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%Y-%m-%dT%H:%MZ"],
    "D": ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%Y%m%d"],
    "W-MON": ["%Y-%m-%d", "%G-W%V", "%B %d, %Y"],
    "MS": ["%Y-%m", "%b %Y", "%YM%m", "%m/%Y", "%Y%m"],
    "QE": ["%Y-%m-%d", "%d-%b-%y"],
    "YS": ["%Y", "%Y-%m-%d"],
}
NAMES = ["date", "observation_date", "TIME_PERIOD", "Datum", "when", ""]


@pytest.mark.parametrize("seed", range(18))
def test_no_way_of_writing_a_series_changes_its_fit_or_forecast(command, seed):
    rng, frequency = np.random.default_rng(seed), list(SPELLINGS)[seed % 6]
    start = pd.Timestamp("1975-01-20") + pd.Timedelta(days=rng.integers(9000))
    times = pd.date_range(start, periods=(count := rng.integers(49, 64)) + 3, freq=frequency)
    values = rng.normal(size=count).cumsum() + np.resize(3 * rng.normal(size=4), count)
    values += rng.normal(size=count)
    values[rng.choice(np.arange(1, count - 1), 5, replace=False)] = np.nan
    plain = sf.fit(sf.kalman.Seasonal(4), values)
    expected = np.ravel(sf.forecast(plain, 3).upper)

    labels = times.strftime(str(rng.choice(SPELLINGS[frequency]))).rename(str(rng.choice(NAMES)))
    y = pd.Series(values, labels[:count], name="v")
    y = y.dropna() if rng.random() < 0.8 else y
    y = [y, y[::-1], y.sample(frac=1, random_state=rng)][rng.integers(3)]

    fit = sf.fit(sf.kalman.Seasonal(4), y)
    assert fit.log_likelihood == plain.log_likelihood
    forecast = sf.forecast(fit, 3).upper
    assert_array_equal(np.ravel(forecast), expected)
    assert [*fit.y.index, *forecast.index] == list(labels)

    y.to_csv("y.csv")
    status, out, err = command(f"robust y.csv {ROBUST} --json --save fit.json --out out.csv")
    assert status == 0, err
    assert_allclose(json.loads(out)["log_likelihood"], plain.log_likelihood, rtol=1e-9)
    assert list(pd.read_csv("out.csv", dtype=str).iloc[:, 0]) == list(labels[:count])
    record = json.loads(command("forecast fit.json --horizon 3 --json")[1])
    assert_allclose(np.ravel(record["upper"]), expected, rtol=1e-6)
    assert pd.to_datetime(list(map(str, record["index"]))).equals(times[count:])


@pytest.fixture
def shops(command):
    """Two shops in one shuffled file, one of them a month short. Returns their fits to arrays."""
    rng, months = np.random.default_rng(1), pd.date_range("2015", periods=60, freq="MS", name="day")
    tables = {}
    for name, level in (("north", 20), ("south/2", 60)):
        price = rng.normal(size=60)
        rate = level * np.exp(0.4 * np.sin(np.arange(60) / 4) - 0.2 * price)
        tables[name] = pd.DataFrame({"units": rng.poisson(rate) * 1.0, "price": price}, months)
    tables["north"].iloc[30] = np.nan
    long = pd.concat(tables, names=["shop"]).dropna().sample(frac=1, random_state=0)
    long.to_csv("shops.csv")
    ys = {name: table["units"].to_numpy() for name, table in tables.items()}
    xs = [table["price"].ffill().to_numpy() for table in tables.values()]
    fits = sf.fit_many(sf.ScoreFilter(sf.densities.Poisson()), ys, xs)
    return dict(zip(ys, fits, strict=True))


def test_each_series_of_a_file_gets_its_own_fit_and_forecast(command, shops):
    line = f"fit {SHOPS}"
    status, _, err = command(line)
    assert status == 1
    assert "by column 'shop'" in err
    assert "--id shop" in err

    files = "--out out.parquet --save fits.json --plot fit.svg"
    status, out, err = command(f"{line} --id Shop --json {files}")
    assert status == 0
    assert "missing rows: 1, from 2017-07-01 in 'north'" in err
    assert {path.name for path in Path().glob("*.svg")} == {"fit-north.svg", "fit-south_2.svg"}
    records = {record["id"]: record for record in json.loads(out)["series"]}
    rows = pd.read_parquet("out.parquet")

    future = pd.DataFrame({"day": ["2020-02-01", "2020-01-01"], "price": [1.0, -1.0]})
    pd.concat(dict.fromkeys(shops, future), names=["shop"]).droplevel(1).to_csv("future.csv")
    assert command("forecast fits.json --future future.csv --id shop --out ahead.csv")[0] == 0
    ahead = pd.read_csv("ahead.csv")
    for name, fit in shops.items():
        assert_allclose(records[name]["log_likelihood"], fit.log_likelihood, rtol=1e-8)
        assert_array_equal(rows.loc[rows["Shop"] == name, "units"], fit.y)
        own = ahead[ahead["shop"] == name]
        assert list(own["day"]) == ["2020-01-01", "2020-02-01"]
        assert_allclose(own["mean"], sf.forecast(fit, 2, future_x=[-1.0, 1.0]).mean, rtol=1e-4)


def test_one_bad_series_is_left_out_with_a_warning(command, shops):
    with open("shops.csv", "a") as file:
        file.write("new,2020-01-01,3,0.5\n")
    line = f"fit {SHOPS} --id shop"
    status, out, err = command(f"{line} --out out.csv")
    assert status == 0
    assert "1 of 3 series failed; 'new'" in err
    assert out.count("shop: ") == 3
    assert set(pd.read_csv("out.csv")["shop"]) == set(shops)
    record = json.loads(command(f"{line} --json")[1])
    assert (record["converged"], record["log_likelihood"]) == (False, None)


def test_a_row_without_data_needs_no_inputs(command, shops):
    with open("shops.csv", "a") as file:
        file.write("north,2017-07-01,,\n")
    records = json.loads(command(f"fit {SHOPS} --id shop --json")[1])["series"]
    for record in records:
        assert_allclose(record["log_likelihood"], shops[record["id"]].log_likelihood, rtol=1e-8)
    with open("shops.csv", "a") as file:
        file.write("north,2020-01-01,20,\n")
    assert "column 'price': '' is missing" in command(f"fit {SHOPS} --id shop")[2]


def test_bounds_take_the_same_axis(command, shops):
    out = command(f"bounds {SHOPS} --id shop --state-noise 0.01 --json")[1]
    records = {record["id"]: record for record in json.loads(out)["series"]}
    for name, fit in shops.items():
        assert_allclose(records[name]["log_likelihood"], fit.log_likelihood, rtol=1e-8)


def test_times_that_will_not_do_are_refused_by_their_lines(command):
    days = np.random.default_rng(0).integers(1, 40, 60).cumsum().astype("datetime64[D]")
    table = pd.DataFrame({"date": days, "v": np.random.default_rng(1).normal(size=60).cumsum()})
    table.to_csv("events.csv", index=False)
    table.iloc[[0, 1, 1, *range(2, 60)]].to_csv("twice.csv", index=False)
    for name, words in (("events", "irregular"), ("twice", f"{days[1]} at line 4 is repeated")):
        status, _, err = command(f"robust {name}.csv {ROBUST}")
        assert status == 1
        assert words in err
        assert command(f"robust {name}.csv {ROBUST} --column v --time=")[0] == 0
    with pytest.raises(ValueError, match="is repeated"):
        sf.io.read_series("twice.csv")


@pytest.mark.parametrize(
    "line",
    [
        "fit y.csv --density normal",
        "robust y.csv --model local-level",
        "bounds y.csv --density normal",
        "forecast fit.json",
    ],
)
def test_an_output_of_an_unknown_format_is_refused_first(command, line):
    status, _, err = command(f"{line} --out out.xlsx")
    assert status == 1
    assert "name it .csv or .parquet" in err
