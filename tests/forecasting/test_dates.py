import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar

from scorefilt_jax.forecasting.dates import future_index


@pytest.mark.parametrize(
    "frequency", ["D", "B", "W-FRI", "MS", "ME", "BME", "QS", "QE", "YS", "YE", "h", "15min"]
)
@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_regular_dates_go_on_although_the_frequency_is_lost(frequency, zone):
    whole = pd.date_range("2020-02-20", periods=44, freq=frequency, tz=zone, name="when")
    future, note = future_index(pd.DatetimeIndex(list(whole[:30]), name="when"), 14)
    assert future.equals(whole[30:])
    assert (future.name, note) == ("when", None)


@pytest.mark.parametrize(
    "frequency", ["D", "B", "W-FRI", "MS", "ME", "BME", "BMS", "QE", "YS", "h"]
)
def test_a_dropped_row_does_not_change_the_dates(frequency):
    whole = pd.date_range("2001-03-05", periods=110, freq=frequency)
    assert future_index(whole[:100].delete([7, 40]), 10)[0].equals(whole[100:])


@pytest.mark.parametrize(
    "whole",
    [
        pd.period_range("2000Q1", periods=30, freq="Q"),
        pd.period_range("2000-01", periods=31, freq="M").delete(3),
        pd.bdate_range("2024-01-01", periods=30).to_period("D"),
        pd.RangeIndex(30),
        pd.Index(np.arange(1871, 1901)),
        pd.Index(np.arange(1800, 1950, 5)),
        pd.Index(np.arange(30) / 4 + 1990),
        pd.timedelta_range("1h", periods=30, freq="10min"),
        pd.date_range("2019-01-01", periods=30, freq="MS") + pd.Timedelta(days=14),
        pd.date_range("2019-01-01", periods=30, freq="MS").strftime("%Y-%m"),
        pd.date_range("2019-01-01", periods=30, freq="MS").strftime("%Y%m").astype(int),
        pd.bdate_range("2019-01-01", periods=30).strftime("%Y%m%d").astype(int),
    ],
    ids=lambda index: str(index[1]),
)
def test_other_indexes_go_on_in_their_own_kind(whole):
    assert list(future_index(whole[:22], 8)[0]) == list(whole[22:])


def test_trading_days_skip_weekends_and_the_holidays_of_earlier_years():
    holidays = USFederalHolidayCalendar().holidays("2009", "2020")
    days = pd.bdate_range("2009-01-02", "2019-09-30").difference(holidays)
    future, note = future_index(days[days <= "2018-11-15"], (days > "2018-11-15").sum())
    assert future.equals(days[days > "2018-11-15"])
    assert "holidays" in note


def test_sessions_go_on_at_their_own_hours_and_weekdays():
    days = pd.bdate_range("2024-03-03", periods=14, freq="C", weekmask="Sun Mon Tue Wed Thu")
    whole = days.repeat(7) + np.tile(pd.to_timedelta(np.arange(10, 17), "h"), 14)
    whole = whole.tz_localize("America/New_York")
    assert future_index(whole[:68], 30)[0].equals(whole[68:])


def test_indexes_that_cannot_go_on_say_so():
    for index in (pd.Index(list("abc")), pd.Index([3, 1, 2])):
        future, note = future_index(index, 2)
        assert list(future) == [1, 2]
        assert "steps ahead" in note
    assert "uneven" in future_index(pd.Index([0.0, 1.0, 2.0, 7.5]), 2)[1]
    with pytest.raises(ValueError, match="newest to oldest"):
        future_index(pd.date_range("2020", periods=9)[::-1], 2)
