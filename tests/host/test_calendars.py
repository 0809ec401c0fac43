"""Which rows the time axis adds, against the calendars of pandas. Nothing here is compiled."""

import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar

import scorefilt_jax as sf
from scorefilt_jax._host.verbs import Timed
from scorefilt_jax.forecasting.dates import future_index

LEVEL, Seasonal = sf.kalman.LocalLevel(), sf.kalman.Seasonal
WEEKDAYS = pd.bdate_range("2023-01-03", "2024-06-28")
TRADING = WEEKDAYS.difference(USFederalHolidayCalendar().holidays("2023", "2025"))
MONTHS = pd.date_range("2015", periods=60, freq="MS")


def series(index):
    return pd.Series(np.arange(len(index), dtype=float), index, name="v")


def on_axis(index, model=LEVEL):
    """Its labels, once it is seen that the rows keep theirs and that a second pass moves none."""
    given = series(index)
    y = Timed.of(model, given).y
    assert Timed.of(model, y).y is y
    assert y.count() == len(given)
    assert index.has_duplicates or np.array_equal(y.loc[index], given)
    return y.index


def assert_same(found, expected):
    assert found.equals(expected)
    assert (found.dtype, found.names) == (expected.dtype, expected.names)


def thinned(index, share=0.15, seed=0):
    """Shuffled, and without some rows between the first and the last."""
    rng = np.random.default_rng(seed)
    kept = np.r_[True, rng.random(len(index) - 2) > share, True]
    return index[rng.permutation(np.flatnonzero(kept))]


def hours(days, *times):
    return days.repeat(len(times)) + np.tile(pd.to_timedelta(list(times), "h"), len(days))


@pytest.mark.parametrize("zone", [None, "Europe/London", "America/Sao_Paulo"])
@pytest.mark.parametrize(
    "frequency",
    [
        "s",
        "15min",
        "h",
        "5h",
        "D",
        "3D",
        "W-FRI",
        "2W",
        "28D",
        "MS",
        "ME",
        "BME",
        "BMS",
        "QE",
        "YS",
    ],
)
def test_absent_times_of_a_calendar_come_back(frequency, zone):
    for start in ("2019-03-29 09:00", "2019-10-25 09:00"):
        whole = pd.date_range(start, periods=120, freq=frequency, tz=zone, name="when")
        for seed, share in enumerate([0.03, 0.2, 0.4]):
            for model in (LEVEL, Seasonal(4)):
                found = on_axis(thinned(whole, share, seed), model)
                assert_same(found, whole)


@pytest.mark.parametrize(
    "whole",
    [
        MONTHS + pd.Timedelta(days=14, hours=12),
        pd.DatetimeIndex([first + pd.DateOffset(day=30) for first in MONTHS]),
        pd.date_range("1700", periods=320, freq="YS", unit="ns"),
        hours(pd.date_range("2024-03-25", periods=20), *range(3, 27, 6)).tz_localize("Europe/Rome"),
        pd.period_range("2000Q1", periods=60, freq="Q-NOV"),
        pd.period_range("2000-01-01", periods=60, freq="W"),
        pd.period_range("2000-01-01", periods=60, freq="D"),
        pd.Index(MONTHS.date),
        MONTHS.strftime("%Y-%m"),
        MONTHS.strftime("%b %y").str.upper(),
        pd.period_range("2000Q1", periods=60, freq="Q").astype(str),
        MONTHS.strftime("%Y-%m-%d"),
        MONTHS.strftime("%Y%m").astype(int),
        pd.date_range("2024", periods=60, freq="h").strftime("%Y-%m-%dT%H:%M:%S"),
        pd.Index(np.arange(1871, 1931), name="Year"),
        pd.Index(np.arange(1700.0, 2000, 5)),
        pd.Index(np.arange(60) / 4 + 1990),
        pd.Index(np.arange(60), name="t"),
        pd.timedelta_range("1h", periods=60, freq="10min"),
        pd.MultiIndex.from_product([["north"], MONTHS], names=["shop", "month"]),
    ],
    ids=lambda index: str(index[1]),
)
def test_new_labels_are_of_the_kind_that_was_given(whole):
    assert_same(on_axis(thinned(whole), Seasonal(4)), whole)


def test_an_index_that_comes_again_gets_the_axis_of_its_model_and_name():
    y = series(TRADING)
    for model, index in ((LEVEL, TRADING), (Seasonal(5), WEEKDAYS), (LEVEL, TRADING)):
        assert Timed.of(model, y).y.index.equals(index)
    y = series(pd.Index([1, 2, 3, 5], name="t"))
    assert len(Timed.of(LEVEL, y).y) == 5
    y.index.name = "shop"
    assert len(Timed.of(LEVEL, y).y) == 4


def test_readings_need_not_be_punctual():
    whole = pd.date_range("2024-01-01 08:00", periods=200, freq="D")
    late = whole + pd.to_timedelta(np.random.default_rng(0).integers(-90, 90, 200), "min")
    assert on_axis(thinned(late), Seasonal(7)).normalize().equals(whole.normalize())
    # Local midnights in UTC fall on either side of a date.
    midnights = pd.date_range("2024", periods=400, tz="Europe/London").tz_convert(None)
    assert on_axis(thinned(midnights), Seasonal(7)).round("D").equals(midnights.round("D"))


@pytest.mark.parametrize(
    "index",
    [
        TRADING,
        TRADING[:7],
        TRADING.append(pd.DatetimeIndex(["2023-11-12"])).sort_values(),
        TRADING.to_period("D"),
        pd.Index(TRADING.as_unit("ms").asi8, name="timestamp"),
        pd.Index((TRADING - TRADING[0]).days, name="t"),
        pd.bdate_range("2024-01-01", periods=30, freq="C", weekmask="Sun Mon Tue Wed Thu"),
        pd.bdate_range("2024-01-01", periods=40, freq="C", weekmask="Mon Tue Wed Thu Fri Sat"),
        hours(TRADING[1:4], *np.arange(9.5, 16, 1 / 12).round(6)).round("s"),
        hours(TRADING[:90], *range(10, 17)).tz_localize("America/New_York").tz_convert("UTC"),
        hours(TRADING[:30], *range(24)),
        hours(pd.date_range("2024", periods=9), *range(8, 20)),
    ],
    ids=lambda index: f"{len(index)} from {index[0]}",
)
def test_trading_days_and_hours_are_consecutive(index):
    assert on_axis(index[np.random.default_rng(0).permutation(len(index))]).equals(index)


def test_chance_absences_are_not_taken_for_closures():
    for seed in range(60):
        for frequency, count in (("D", 25), ("h", 60), ("min", 4000)):
            whole = pd.date_range("2024-01-01", periods=count + seed, freq=frequency)
            assert on_axis(thinned(whole, 0.2, seed)).equals(whole)


def test_a_season_gets_the_calendar_that_it_counts():
    days = pd.date_range(TRADING[0], TRADING[-1])
    lagged = [sf.ScoreFilter(sf.densities.Normal(), lags=lags) for lags in ((1, 5, 6), (1, 5, 22))]
    online = sf.robust.OnlineFilter(Seasonal(5))
    both = sf.kalman.Structural(sf.kalman.Season(5), sf.kalman.Season(260.9, harmonics=2))
    cyclic = sf.kalman.Structural(sf.kalman.Level(), sf.kalman.Cycle())
    for model in (both, Seasonal(5), Seasonal(10), Seasonal(261), lagged[0], online):
        assert on_axis(TRADING, model).equals(WEEKDAYS)
    seconds = [pd.Index(d.as_unit("s").asi8, name="time") for d in (TRADING, WEEKDAYS)]
    assert on_axis(seconds[0], Seasonal(5)).equals(seconds[1])
    for model in (Seasonal(7), Seasonal(365)):
        assert on_axis(TRADING[TRADING < "2024"], model).equals(days[days < "2023-12-30"])
    for model in (Seasonal(21), Seasonal(252), lagged[1], cyclic):
        assert on_axis(TRADING, model).equals(TRADING)
    assert on_axis(WEEKDAYS, Seasonal(7)).equals(days)

    times = 9.5, 10.5, 11.5, 13, 14
    given, whole = (hours(d, *times).tz_localize("America/New_York") for d in (TRADING, WEEKDAYS))
    for period in (5, 25):
        assert on_axis(thinned(given, 0.05), Seasonal(period)).equals(whole)
    given = hours(TRADING[:40], *range(9, 17))
    assert on_axis(given, Seasonal(24)).equals(pd.date_range(given[0], given[-1], freq="h"))


@pytest.mark.parametrize(
    ("whole", "period"),
    [
        (pd.bdate_range("2024-01-01", periods=70, freq="C", weekmask="Mon Wed Fri"), 3),
        (MONTHS[MONTHS.month.isin(range(5, 10))], 5),
    ],
)
def test_a_season_may_leave_out_what_is_always_closed(whole, period):
    past = on_axis(whole[:-6].delete(7), Seasonal(period))
    assert past.append(future_index(past, 6)[0]).equals(whole)


def test_leap_days_stay_out_of_a_year_of_365_days():
    days = pd.date_range("2019", "2022")
    common = days.drop("2020-02-29")
    assert on_axis(common.delete(9), Seasonal(365)).equals(common)
    assert on_axis(common, Seasonal(7)).equals(days)


def test_sessions_that_would_shift_a_season_are_refused():
    with pytest.raises(ValueError, match=r"outside the usual days.*followed by 2023-11-12"):
        on_axis(TRADING.append(pd.DatetimeIndex(["2023-11-12"])), Seasonal(5))
    in_utc = hours(TRADING, *range(10, 17)).tz_localize("America/New_York").tz_convert(None)
    assert on_axis(in_utc, Seasonal(7)).equals(in_utc)
    with pytest.raises(ValueError, match="days differ in their number of rows"):
        on_axis(in_utc.delete(100), Seasonal(7))


@pytest.mark.parametrize("unit", ["s", "h", "D"])
@pytest.mark.parametrize("longest", [8, 40, 5000])
def test_irregular_times_are_events_unless_there_is_a_season(unit, longest):
    gaps = np.random.default_rng(0).integers(1, longest, 100)
    times = pd.DatetimeIndex(np.datetime64("1800-01-01", "s") + gaps.cumsum().astype(f"m8[{unit}]"))
    assert on_axis(times[::-1]).equals(times)
    for model in (Seasonal(4), sf.kalman.Structural(sf.kalman.Cycle())):
        with pytest.raises(ValueError, match=r"season or cycle.*irregular.*resample"):
            on_axis(times, model)


@pytest.mark.parametrize("model", [LEVEL, Seasonal(5)])
def test_a_mistyped_year_is_refused(model):
    minutes = pd.date_range("2024-01-01", periods=100_000, freq="min")
    for index in (minutes[:500], minutes, TRADING, MONTHS):
        for year in (2204, *[2025] * (index[1].minute == 1)):
            with pytest.raises(ValueError, match=f"is followed by {year}.*mistyped"):
                on_axis(index.delete(7).insert(7, index[7].replace(year=year)), model)
    with pytest.raises(ValueError, match="absent among 6,000 rows"):
        on_axis(minutes[:3000].append(minutes[:3000] + pd.DateOffset(years=90)), model)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(50)[::-1],
        thinned(pd.RangeIndex(3000)),
        pd.Index([0, 1, 2, 0, 1, 2]),
        pd.Index([5, 3, 9, 8], name="id"),
        pd.Index(list("cab")),
        pd.Index([100 * year + week for year in (2021, 2022) for week in range(1, 53)], name="t"),
        pd.Index([year + month / 100 for year in (1871, 1872, 1873) for month in range(1, 13)]),
        pd.MultiIndex.from_product([[2001, 2002], [1, 2, 3, 4]], names=["year", "quarter"]),
        pd.MultiIndex.from_product([TRADING[:3], range(24)], names=["day", "hour"]),
    ],
    ids=lambda index: str(list(index[:2])),
)
def test_other_labels_leave_the_rows_as_they_stand(index):
    y = series(index)
    assert Timed.of(Seasonal(4), y).y is y


def test_disordered_numbers_among_the_years_are_questioned():
    with pytest.warns(UserWarning, match="taken for row numbers"):
        assert Timed.of(LEVEL, series(pd.RangeIndex(1900, 1950)[::-1])).y.index[0] == 1949
    with pytest.warns(UserWarning, match="taken for years"):
        assert Timed.of(LEVEL, series(np.arange(1900, 1950)[::-1])).y.index[0] == 1900
    assert on_axis(pd.RangeIndex(1900, 1950, name="Year")[::-1])[0] == 1900
    assert on_axis(pd.RangeIndex(1900, 1950).delete(7)).equals(pd.RangeIndex(1900, 1950))


def test_repeated_times_are_refused_with_their_cause():
    index = pd.MultiIndex.from_product([MONTHS, ["a", "b"], [1, 2]], names=["day", "shop", "item"])
    table = series(index).reset_index().set_index("day")
    clock = pd.date_range("2024-10-26", periods=48, freq="h", tz="Europe/Paris").tz_localize(None)
    once = pd.DataFrame({"flag": np.arange(61) % 2, "v": 1.0}, MONTHS.insert(3, MONTHS[3]))
    for y, words in [
        (table[table["item"] == 1], r"2015-01-01 is repeated.*by column 'shop'.*fit_many"),
        (table, "by columns 'shop' and 'item'"),
        (series(index).xs(2, level="item"), "by column 'shop'"),
        (once, "2015-04-01 is repeated; drop or combine"),
        (series(clock), "clocks go back"),
    ]:
        with pytest.raises(ValueError, match=words):
            sf.fit(LEVEL, y)


def test_a_row_without_a_time_must_be_empty():
    y = series(MONTHS.delete(5).insert(2, pd.NaT))
    with pytest.raises(ValueError, match=r"row 2 .* has no time"):
        Timed.of(LEVEL, y)
    found = Timed.of(LEVEL, y.mask(y.index.isna()), np.arange(60))
    assert found.y.index.equals(MONTHS)
    assert list(found.x[:7]) == [0, 1, 3, 4, 5, 5, 6]


def test_text_that_is_nearly_all_dates_is_not_taken_as_it_stands():
    with pytest.raises(ValueError, match="'Total' is not one"):
        Timed.of(LEVEL, series(MONTHS.astype(str).insert(60, "Total")))
    with pytest.raises(ValueError, match=r"ambiguous.*to_datetime"):
        Timed.of(LEVEL, series(["01/02/2020", "02/01/2020", "05/11/2020", "11/03/2020"]))


def test_models_that_take_their_gaps_keep_their_rows():
    y = series(MONTHS[[4, 4, 1, 9]])
    for model in (sf.kalman.CTCRW(), sf.robust.OnlineFilter(sf.kalman.CTCRW())):
        assert Timed.of(model, y, np.ones(4)).y is y
