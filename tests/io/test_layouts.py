"""Finding a table's times and its ends, in files laid out as their sources write them."""

import warnings

import numpy as np
import pandas as pd
import pytest

from scorefilt_jax import io
from scorefilt_jax.io.series import read_rows


@pytest.fixture
def read(tmp_path):
    def read(text, *columns, **options):
        (tmp_path / "data.csv").write_text(text, encoding="utf-8")
        return read_rows(tmp_path / "data.csv", columns, **options)

    return read


def starts(text):
    return np.array(text.split(), dtype="datetime64[us]")


DAYS = "2023-12-30 2023-12-31 2024-01-01"
MONTHS = "2023-12 2024-01 2024-02"
QUARTERS = "2023-10 2024-01 2024-04"
WEEKS = "2020-12-28 2021-01-04 2021-01-11"
HOURS = "2024-01-31T23 2024-02-01T00 2024-02-01T01"


@pytest.mark.parametrize(
    ("cells", "times", "period"),
    [
        ("30.12.2023|31.12.2023|01.01.2024", DAYS, ""),
        ("12/30/23|12/31/23|1/1/24", DAYS, ""),
        ("Sat, 30 Dec 2023|Sun, 31 Dec 2023|Mon, 1 Jan 2024", DAYS, ""),
        ("30. Dezember 2023|31. Dezember 2023|1. Januar 2024", DAYS, ""),
        ("30DEC2023|31DEC2023|01JAN2024", DAYS, ""),
        ("20231230|20231231|20240101", DAYS, ""),
        ("2024-03-09 00:00-05:00|2024-03-11 00:00-04:00", "2024-03-09 2024-03-11", ""),
        ("1/31/24 11:00 PM|2/1/24 12:00 AM|2/1/24 1:00 AM", HOURS, ""),
        ("2024-02-01T00:00+01:00|2024-02-01T00:00|2024-02-01T01:00Z", HOURS, ""),
        ("202401312300|202402010000|202402010100", HOURS, ""),
        ("2024-02-01 00:00 CET|2024-01-31 19:00 EST|2024-02-01 10:30 ACST", HOURS, ""),
        ("Sat Mar 30 00:00:00 CET 2024|Mon Apr 1 00:00:00 CEST 2024", "2024-03-30 2024-04-01", ""),
        ("1 Feb 2024 0:00 GMT+0100 (Paris)|2024-02-01T02:00+02:00[Asia/Gaza]", HOURS[:27], ""),
        ("31.01.2024 23:00 - 01.02.2024 00:00|01.02.2024 00:00 - 01:00", HOURS[:27], ""),
        ("31.1.2024 23.00|1.2.2024 0.00.00|1.2.2024 1.00", HOURS, ""),
        ("20240131 230000|20240201 000000|20240201 010000", HOURS, ""),
        ('=""2023-12-30""|=""2023-12-31""|=""2024-01-01""', DAYS, ""),
        ("Dec 2023 [r]|Jan 2024*|Feb 2024 (p)", MONTHS, "M"),
        ("2023-12|2024-01|2024-02", MONTHS, "M"),
        ("2023M12|2024M01|2024M02", MONTHS, "M"),
        ("2023 DEC|2024 JAN|2024 FEB", MONTHS, "M"),
        ("Dez 23|Jan 24|Feb 24", MONTHS, "M"),
        ("déc.-23|janv.-24|févr.-24", MONTHS, "M"),
        ("12/2023|1/2024|2/2024", MONTHS, "M"),
        ("12.2023|01.2024|02.2024", MONTHS, "M"),
        ("202312|202401|202402", MONTHS, "M"),
        ("1871.09|1871.1|1871.11", "1871-09 1871-10 1871-11", "M"),
        ("01/12/2023|01/01/2024|01/02/2024", MONTHS, ""),
        ("12/01/2023|01/01/2024|02/01/2024", MONTHS, ""),
        ("23/12/01|24/01/01|24/02/01", MONTHS, ""),
        ("2023-Q4|2024-Q1|2024-Q2", QUARTERS, "Q"),
        ("Q4 2023|Q1 2024|Q2 2024", QUARTERS, "Q"),
        ("4Q23|1Q24|2Q24", QUARTERS, "Q"),
        ("4. Quartal 2023|1. Quartal 2024|2. Quartal 2024", QUARTERS, "Q"),
        ("2023-T4|2024-T1|2024-T2", QUARTERS, "Q"),
        ("2023:4|2024:1|2024:2|2024:3", QUARTERS + " 2024-07", "Q"),
        ("IV 2023|I 2024|II 2024", QUARTERS, "Q"),
        ("2023-S2|2024-S1", "2023-07 2024-01", "M"),
        ("2020-W53|2021-W01|2021-W02", WEEKS, "W"),
        ("KW 53/2020|KW 1/2021|KW 2/2021", WEEKS, "W"),
        ("202052|202053|202101|202102", "2020-12-21 " + WEEKS, "W"),
    ],
)
def test_times_are_found_by_their_spelling_under_any_name(read, cells, times, period):
    rows = "".join(f'{i * i}.5,"{cell}"\n' for i, cell in enumerate(cells.split("|")))
    series = read("sales,when\n" + rows)
    np.testing.assert_array_equal(series.times, starts(times))
    assert (series.names, list(series.labels), series.period) == (("sales",), ["when"], period)


@pytest.mark.parametrize(
    ("header", "cells", "times"),
    [
        ("Year,Month", "2023,12|2024,1|2024,2", MONTHS),
        ("Monat,Jahr", "Dezember,2023|Januar,2024|Februar,", MONTHS),
        ("year,quarter", "2023.0,4.0|2024.0,1.0|2024.0,2.0", QUARTERS),
        ("Year,Period", "2023,M12|2024,M01|2024,M02", MONTHS),
        ("year,week", "2020,53|2021,1|2021,2", WEEKS),
        ("year,month,day", "2023,12,30|2023,12,31|2024,1,1", DAYS),
        ("yr,mo,dy", "23,12,30|23,12,31|24,1,1", DAYS),
        ("year,month,day,hour", "2024,1,31,23|2024,2,1,0|2024,2,1,1", HOURS),
        ("Datum,Uhrzeit", "31.01.2024,23:00|01.02.2024,00:00|01.02.2024,01:00", HOURS),
        ("date,hour", "2024-01-31,23|2024-02-01,0|2024-02-01,1", HOURS),
        ("date,time", "2023-12-30,08:12|2023-12-31,09:40|2024-01-01,07:55", DAYS),
        ("year,day", "2023,2023-12-30|2023,2023-12-31|2024,2024-01-01", DAYS),
        ("updated,when", "2024-06-01,2023-12|2024-06-01,2024-01|2024-06-01,2024-02", MONTHS),
        ("a,b", "2023,Dezember|2024,Januar|2024,Februar", MONTHS),
        ("yearweek", "202101|202102", "2021-01-04 2021-01-11"),
        ("day,at", "2024-01-31,23:00|2024-01-31,24:00", "2024-01-31T23 2024-02-01"),
        ("Date", "45290|45291|45292", DAYS),
        ("Date", "30122023|31122023|1012024", DAYS),
        ("Date", "12302023|12312023|01012024", DAYS),
        ("Date", "991230|991231|000101", "1999-12-30 1999-12-31 2000-01-01"),
        ("Date", "200130|200131|200201", "2020-01-30 2020-01-31 2020-02-01"),
        ("Date", "2023364|2023365|2024001", DAYS),
        ("YEAR,DOY", "2023,364|2023,365|2024,1", DAYS),
        ("<DATE>,<TIME>", "20240131,230000|20240201,000000|20240201,010000", HOURS),
        ("year,doy,hour", "2024,31,2300|2024,32,0|2024,32,100", HOURS),
        ("year,month", "2023,10|,11|,12|2024,1|,2", "2023-10 2023-11 " + MONTHS),
    ],
)
def test_times_in_several_columns(read, header, cells, times):
    rows = "".join(f"{cell},{i * i}.5\n" for i, cell in enumerate(cells.split("|")))
    np.testing.assert_array_equal(read(f"{header},y\n{rows}", "y").times, starts(times))


@pytest.mark.parametrize("layout", ["%d/%m/%y", "%d-%b-%y", "%b %y", "%y/%m/%d"])
@pytest.mark.parametrize(("first", "last"), [(1949, 1960), (1931, 2024), (1995, 2030)])
def test_two_digit_years_keep_a_series_together(read, layout, first, last):
    times = pd.date_range(str(first), str(last), freq="MS")
    series = read("when,y\n" + "".join(f"{cell},1\n" for cell in times.strftime(layout)))
    np.testing.assert_array_equal(series.times, times)


def test_dates_that_keep_their_order_either_way_are_read_with_a_warning(read):
    text = "date,y\n01/01/2024,1\n01/02/2024,2\n01/03/2024,4\n"
    with pytest.warns(UserWarning, match="ambiguous.*read as dmy"):
        assert read(text).times[2] == np.datetime64("2024-03-01")
    assert read(text, date_order="mdy").times[2] == np.datetime64("2024-01-03")


@pytest.mark.parametrize(
    "text",
    [
        ",y\n2,1\n1,2\n0,4\n",
        '"","y"\n"1",1\n"5",2\n"6",4\n',
        "flow,y\n1995,1\n1840,2\n2101,4\n",
        "month,y\n11,1\n12,2\n1,4\n",
    ],
)
def test_row_numbers_and_other_figures_are_no_times(read, text):
    times = read(text, "y").times
    assert (times.dtype.kind, times.tolist()) == ("i", [0, 1, 2])


@pytest.mark.parametrize(
    ("cells", "times"),
    [
        ("2010 2001 2000", [2010, 2001, 2000]),
        ("2011/12 2012/13 2013/14", [2011, 2012, 2013]),
        ("2020.5 2020.25 2020", [2020.5, 2020.25, 2020]),
        ("1704240000 1704153600 1704067200", [1704240000, 1704153600, 1704067200]),
    ],
)
def test_years_and_seconds_need_no_name(read, cells, times):
    assert read("x,y\n" + "".join(f"{cell},1\n" for cell in cells.split())).times.tolist() == times


def test_a_year_that_is_a_regressor_is_the_time_unless_it_repeats(read):
    assert read("year,y\n2002,3\n2001,2\n", "y", "year").times.tolist() == [2002, 2001]
    assert read("year,y\n2002,3\n2001,2\n2002,5\n", "y", "year").times.tolist() == [0, 1, 2]


def test_uneven_times_may_start_again_for_each_id(read):
    text = "id,time,y\na,0,1\na,0.7,2\na,9,2\nb,0.1,1\nb,4,3\n"
    assert read(text, "y", id="id").times.tolist() == [0, 0.7, 9, 0.1, 4]
    assert read(text.replace("b,4", "b,0"), "y", id="id").times.tolist() == [0, 1, 2, 3, 4]


def test_the_time_column_can_be_named_or_set_aside(read):
    text = "ordered,sent,n,y\n2024-01-01,2024-01-09,86400,1\n2024-01-02,2024-01-05,0,2\n"
    assert list(read(text, "y").labels) == ["ordered"]
    assert read(text, "y", time="sent").times[1] == np.datetime64("2024-01-05")
    assert read(text, "y", time="n").times.tolist() == [86400, 0]
    assert read(text, "y", time="n", time_unit="s").times[0] == np.datetime64("1970-01-02")
    assert read(text, "y", time="").labels == {}
    with pytest.warns(UserWarning, match="'date' holds no dates that can be read"):
        read("date,y\nday 2,1\nday 1,2\n", "y")
    with pytest.warns(UserWarning, match="'logged' holds no dates that can be read"):
        read("logged,y\n2024-01-02 09:00 IST,1\n2024-01-01 10:00 IST,2\n", "y")


SOURCES = {
    "fred": ("observation_date,DGS10\n2024-01-02,1.5\n2024-01-03,.\n2024-01-04,4\n", ""),
    "ecb": (
        '"DATE","TIME PERIOD","HICP - Overall index (ICP.M.U2)"\n"2023-12-31","2023Dec","1.5"\n'
        '"2024-01-31","2024Jan",""\n"2024-02-29","2024Feb","4"\n',
        "",
    ),
    "eurostat": (
        "DATAFLOW,LAST UPDATE,freq,geo,TIME_PERIOD,OBS_VALUE,OBS_FLAG,DECIMALS\n"
        + "".join(
            f"ESTAT:X(1.0),19/01/24 23:00:00,A,DE,{row},1\n"
            for row in ("2021,1.5,", "2022,,c", "2023,4,p")
        ),
        "",
    ),
    "eurostat, wide": (
        "freq,geo\\TIME_PERIOD\t2021 \t2022 \t2023 \nA,DE\t1.5 \t: \t4 p\nA,FR\t7 \t8 \t9 \n",
        "A.DE",
    ),
    "world bank": (
        '"Data Source","World Development Indicators",\n\n"Last Updated Date","2024-06-28",\n\n'
        '"Country Name","Country Code","Indicator Name","2021","2022","2023",\n'
        '"Aruba","ABW","GDP","7","8","9",\n"Chad","TCD","GDP","1.5","","4",\n',
        "Chad",
    ),
    "databank": (
        "Series Name,Country Name,2021 [YR2021],2022 [YR2022],2023 [YR2023]\nGDP,Chad,1.5,..,4\n"
        ",,,,\nData from database: World Development Indicators,,,,\n",
        "",
    ),
    "ons": (
        '"Title","Output"\n"CDID","ABMI"\n"PreUnit","£"\n"Release date","22-12-2023"\n'
        '"Important notes",\n"2023 Q1","1.5"\n"2023 Q2",""\n"2023 Q3","4"\n',
        "",
    ),
    "yfinance": (
        "Price,Close,High\nTicker,AAPL,AAPL\nDate,,\n"
        "2024-01-02,1.5,9\n2024-01-03,,9\n2024-01-04,4,8\n",
        "Close",
    ),
    "yfinance, two tickers": (
        "Price,Close,Close\nTicker,AAPL,MSFT\nDate,,\n"
        "2024-01-02,9,1.5\n2024-01-03,9,\n2024-01-04,8,4\n",
        "Close MSFT",
    ),
    "german excel": ("Umsatz 2024;\n;\nDatum;Wert\n29.01.24;1,5\n30.01.24;#NV\n31.01.24;4\n", ""),
    "write.csv": ('"","d","v"\n"1",2024-01-02,1.5\n"2",2024-01-03,NA\n"3",2024-01-04,4\n', ""),
    "write.table": ('"d" "v"\n"1" 2024-01-02 1.5\n"2" 2024-01-03 NA\n"3" 2024-01-04 4\n', ""),
    "unquoted": ("d\tv\n1\t2024-01-02\t1.5\n2\t2024-01-03\tNA\n3\t2024-01-04\t4\n", ""),
    "dates as row names": ("v\n2024-01-02 1.5\n2024-01-03 NA\n2024-01-04 4\n", ""),
    "destatis": (";;Index\n2023;Dezember;1,5\n2024;Januar;...\n2024;Februar;4\n", ""),
    "stata": ("m,v\n2023m12,1.5\n2024m1,.a\n2024m2,4\n", ""),
    "to_csv": (",0\n2024-01-02,1.5\n2024-01-03,\n2024-01-04,4\n", ""),
    "no header": ("2024-01-02,1.5\n2024-01-03,\n2024-01-04,4\n", ""),
}


@pytest.mark.parametrize("source", SOURCES)
def test_series_as_their_sources_save_them(read, source):
    text, column = SOURCES[source]
    with warnings.catch_warnings(action="error"):
        series = read(text, *filter(None, [column]))
    np.testing.assert_array_equal(series.values[:, 0], [1.5, np.nan, 4])
    assert series.labels
    assert np.all(series.times[1:] > series.times[:-1])


def test_a_table_with_a_row_for_each_series_asks_which(read):
    with pytest.raises(ValueError, match=r"2 rows are named 'GDP'.*'Aruba', 'Chad'"):
        read(SOURCES["world bank"][0], "GDP")


def test_each_column_of_times_keeps_its_labels(read):
    assert list(read(SOURCES["destatis"][0]).labels) == ["time", "column 2"]


ABOVE = "month,y\n2023-11,1\n2023-12,2\n2024-01,4\n"


@pytest.mark.parametrize(
    "below",
    [
        ",7\n",
        "Total,7\nMittelwert,2.3\n",
        "\nAll of 2023,3\n",
        "2023,3\n2024,4\n",
        "2020-2024,3\n",
        "\nForecast\nmonth,y\n2024-02,5\n2024-03,6\n",
        "\nmonth,y\n2023-11,5\n2023-12,6\n",
        "month,other\n2024-02,5\n",
        "\nmonth,low,high\n2024-02,5,6\n",
    ],
)
def test_a_table_ends_where_its_times_do(read, tmp_path, below):
    with pytest.warns(UserWarning, match="left out"):
        assert read(ABOVE + below, "y").values[:, 0].tolist() == [1, 2, 4]
    with pytest.warns(UserWarning, match="left out"):
        assert io.read_table(tmp_path / "data.csv").numbers("y").tolist() == [1, 2, 4]


@pytest.mark.parametrize("first", [("192611", "192612", "192701"), ("0.5", "0.1", "0.7")])
def test_a_second_block_is_no_data_whether_or_not_there_are_times(read, first):
    text = "Factors\n\n,y\n{},1\n{},2\n{},4\n\n Annual\n,y\n1927,8\n1928,9\n".format(*first)
    with pytest.warns(UserWarning, match="left out"):
        assert read(text, "y").values[:, 0].tolist() == [1, 2, 4]


def test_blank_lines_and_repeated_headers_end_no_table(read):
    with warnings.catch_warnings(action="error"):
        series = read(ABOVE + "\nmonth,y\n2024-02,5\n,\n2024-03,6\n\nSource: us, and, too\n")
        assert len(read(ABOVE + "\n2024-06,\n").times) == 3
    assert series.values[:, 0].tolist() == [1, 2, 4, 5, 6]
    assert series.table.lines.tolist() == [2, 3, 4, 7, 9]
