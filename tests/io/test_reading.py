import bz2
import os
import warnings
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pytest

from scorefilt_jax import io
from scorefilt_jax.io import reading

CLEAN = "date,y,note\n2024-01-30,1234.5,a\n2024-01-31,-0.25,b\n2024-02-01,,c\n2024-02-02,7,d\n"
VALUES = [1234.5, -0.25, np.nan, 7]


@pytest.fixture
def file(tmp_path):
    def write(text, name="data.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def values(path, **options):
    return io.read_series(path, ["y"], **options).values[:, 0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("y", "Y "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1\u00a0234"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("-0.25", "−２.5e-1").replace(",,", ",NA,"),
        'A 5" gauge, daily\n\nExported,2024-03-01,by me\n' + CLEAN + ",,\n\n",
        CLEAN.replace("b\n", "b\n\n,,\n  \ndate,y,note\n").replace(",d", ""),
        CLEAN.replace("a\n", '"two\nlines",\n'),
        CLEAN.replace(",,", ",NA,").replace(",", "  "),
        "```\n" + CLEAN + "\nSource: the 2024 survey,,\n```\n",
        CLEAN.replace("note\n", "note\n,(mm),\n"),
        CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "($0.25)").replace(",,", ",-,"),
        "date;y\n2021;1 234,5 €\n2022;-0,25 €\n2023;..\n2024;7 €\n",
        CLEAN.replace("5,", "5%,").replace("7,", "7 %,").replace(",,", ",:,"),
        CLEAN.replace("-0.25", "0.25-").replace("7,", "7 p,").replace(",,", ",: c,"),
        CLEAN.replace(",d\n", ",average\n").replace("b\n", "b\n# gauge moved\n"),
        "y,rating\n1234.5,good\n-0.25,poor\n,good\n7,average\n",
        'y\n1234.5\n-0.25\n""\n7\n\n',
        "y\n1234,5\n-0,25\nNA\n7",
    ],
)
def test_files_as_people_save_them_give_the_same_numbers(file, text):
    np.testing.assert_array_equal(values(file(text)), VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("y\n", "no rows of data"),
        ("1.5\n2.5\n", "no header"),
        (CLEAN.replace("y", "z"), "no column 'y'; the columns are 'date', 'z', 'note'"),
        (CLEAN.replace("note", "y"), "2 columns are named 'y'"),
        (CLEAN.replace(",7,", ",about 7,"), "line 5, column 'y': 'about 7' is not a finite"),
        (CLEAN.replace(",7,", ",inf,"), "line 5.*not a finite"),
        (CLEAN.replace(",7,", ",1_000,"), "line 5.*not a finite"),
        (CLEAN.replace(",7,", ',"7,5",'), "line 5.*not a finite"),
        (CLEAN.replace(",7,", ",7,5,"), "line 5 has 4 fields"),
        (CLEAN.replace(",a", ',"a'), "line 2 has a stray quote"),
        ("y\n(mm)\n1\n2\n", "line 2.*units"),
        ("shop,y\na,1\nb,2\nTotal,3\n", "line 4 looks like a row of totals"),
        ("shop,y\na,1\nb,2\nAverage,1.5\n", "line 4 looks like a row of totals"),
        (CLEAN.replace("2024-01-31", "unknown"), "line 3, column 'date': 'unknown' is not a date"),
        (CLEAN.replace("2024-01-31", ""), "line 3, column 'date': '' is not a date"),
        (CLEAN.replace("2024-01-30", ""), "line 2, column 'date': '' is not a date"),
        (CLEAN.replace("02-02", "02-30"), r"'2024-02-30' \(line 5\) does not exist"),
        (CLEAN.replace("02-02", "0?-02"), "line 5.*is not a date"),
        ("Year,Period,y\n2023,M12,1\n2023,M13,9\n2024,M01,2\n", "line 3.*does not exist"),
        ("t,y\n2023Q3,1\n2023Q4,2\n2023,3\n2024Q1,2\n", "line 4.*another span of time"),
        ("t,y\nJan-28,1\nJan-29,1\nJan-30,2\nJan-31,3\nFeb-01,4\n", "a day without its year"),
        ("t,y\n03/02/2024,1\n01/07/2024,2\n02/08/2024,3\n", "ambiguous.*--date-order"),
        (CLEAN.replace(",7,", ",7%,"), "line 2.*lacks the percent"),
        ("t,y\n1,$5\n2,€6\n", "line 3.*currency sign"),
        ("t;y\n1;1.120\n2;963\n", "line 2.*ambiguous.*--decimal"),
        ('t,y\n1,"1,120"\n2,963\n', "line 2.*ambiguous.*--decimal"),
    ],
)
def test_a_file_that_cannot_be_read_for_sure_says_why(file, text, message):
    with pytest.raises(ValueError, match=message):
        values(file(text))


def test_options_and_other_columns_settle_what_is_ambiguous(file):
    assert values(file("t;y\n1;1.120\n2;963\n"), decimal=",").tolist() == [1120, 963]
    assert values(file("z;y\n1,5;1.120\n2;963\n")).tolist() == [1120, 963]
    assert values(file("t,y\n1,1.120\n2,963\n")).tolist() == [1.12, 963]
    flows = [1120, 1160, 963, 1210, 1167, 1140]
    written = "y\n" + "".join(f'"{flow:,}"\n' for flow in flows)
    assert (
        values(file(written)).tolist() == values(file(written.replace(",", "."))).tolist() == flows
    )
    czech = file("Počet,y\n1,2\n", encoding="cp1250")
    assert io.read_table(czech, encoding="cp1250").names == ("Počet", "y")
    with pytest.raises(ValueError, match=r"not UTF-8.*--encoding"):
        values(czech, encoding="utf-8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(("word", "above"), [("€", 0), ("ñ", 3), ("Größe", 30_000)])
def test_usual_encodings_need_no_option(file, encoding, word, above):
    path = file("y,note\n" + "1,plain\n" * above + f"2,{word}\n", encoding=encoding)
    assert io.read_table(path).text("note")[-1] == word


def test_a_row_of_empty_cells_is_a_gap_when_nothing_else_numbers_the_rows(file):
    read = io.read_series(file("a,b\n1,2\n,\n3,4\n,\n"), ["a", "b"])
    np.testing.assert_array_equal(read.values, [[1, 2], [np.nan, np.nan], [3, 4]])
    with pytest.warns(UserWarning, match="blank lines, from line 3"):
        assert values(file("y\n1\n  \n2\n")).tolist() == [1, 2]


@pytest.mark.parametrize("dtype", ["float", "Int64"])
def test_counts_without_a_name_keep_their_zeros_and_missing_rows(file, dtype):
    counts = pd.Series([0, 3, None, 0, 2, 0], dtype=dtype)
    for text in (counts.to_csv(index=False), counts.to_csv()):
        np.testing.assert_array_equal(io.read_series(file(text)).values[:, 0], counts.astype(float))
    # These are also the bytes of six counts with no header.
    whole = file(counts.dropna().astype(int).to_csv(index=False))
    assert io.read_series(whole, ["0"]).values[:, 0].tolist() == [0, 3, 0, 2, 0]
    with pytest.raises(ValueError, match=r"may be a header or a count.*--column 0"):
        io.read_series(whole)


@pytest.mark.parametrize(
    "rows",
    [
        "2024-03-01,3\n2024-02-01,2\n2024-01-01,1",
        "01/02/2024,3\n01/01/2024,2\n01/12/2023,1",
        "31 Jan 2024,2\n1 Feb 2024,3\n30 Jan 2024,1",
        "1873,3\n1872,2\n1871,1",
    ],
)
def test_rows_come_oldest_first(file, rows):
    with pytest.warns(UserWarning, match="put in the order of column 'Date'"):
        assert values(file(f"Date,y\n{rows}")).tolist() == [1, 2, 3]


def test_a_last_row_without_a_value_is_not_a_footnote(file):
    assert len(values(file("quarter,y\n2023 Q4,1\n2024 Q1,\n"))) == 2


def test_a_time_column_of_durations_moves_no_rows(file):
    with warnings.catch_warnings(action="error"):
        assert values(file("time,y\n5,1\n2,2\n9,3\n")).tolist() == [1, 2, 3]


def test_parquet_and_xlsx_match_text(file, tmp_path):
    frame = pd.read_csv(file(CLEAN), parse_dates=["date"])
    frame.set_index("date").to_parquet(tmp_path / "data.PARQUET")
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    page = book.create_sheet("data")
    for row in [["Title"], [], list(frame), *frame.astype(object).where(frame.notna()).values]:
        page.append(list(row))
    book.save(tmp_path / "data.xlsx")
    for name in ("data.PARQUET", "data.xlsx"):
        read = io.read_series(tmp_path / name, ["y"])
        np.testing.assert_array_equal(read.values[:, 0], VALUES)
        np.testing.assert_array_equal(read.times, frame["date"])
    book.copy_worksheet(page)
    book.save(tmp_path / "data.xlsx")
    with pytest.raises(ValueError, match="name the sheet"):
        values(tmp_path / "data.xlsx")
    np.testing.assert_array_equal(values(tmp_path / "data.xlsx", sheet="data"), VALUES)
    for name in ("broken.xlsx", "broken.parquet"):
        with pytest.raises(ValueError, match="not a readable"):
            values(file(CLEAN, name))


def test_a_file_past_the_limit_is_refused(file, monkeypatch):
    monkeypatch.setattr(reading, "MAX_CELLS", 10)
    with pytest.raises(ValueError, match="over the limit"):
        values(file(CLEAN))


def times(*cells, **options):
    return io.Table.from_frame(pd.DataFrame({"t": cells})).times("t", **options)


@pytest.mark.parametrize(
    "cell",
    [
        "2024-01-31 17:05:00.000",
        "2024-01-31T17:05Z",
        "2024-01-31T19:05:00+02:00",
        "2024-01-31 19:05:00 UTC+2",
        "2024-01-31 17:05:00 UTC",
        "2024.01.31 17:05:00",
        "31/01/2024 17:05",
        "1/31/24 5:05 PM",
        "31.01.2024, 17:05",
        "17:05:00 31-Jan-2024",
        "January 31, 2024 17:05",
        "20240131T170500Z",
        pd.Timestamp("2024-01-31 12:05", tz="America/New_York"),
    ],
)
def test_spellings_of_one_moment(cell):
    assert times(cell)[0] == np.datetime64("2024-01-31T17:05")


def test_numbers_are_times_only_with_a_unit():
    with pytest.raises(ValueError, match=r"a number, not a date.*--time-unit"):
        times(45322.5, 45323.5)
    assert times(45322.5, time_unit="excel")[0] == np.datetime64("2024-01-31T12:00")
    assert times("86400", time_unit="s")[0] == np.datetime64("1970-01-02")


def test_what_is_no_whole_date_is_never_completed():
    read = times("2024-01-31", "17:05", "now", "2024-02-30", "2024-13-01", "March", "", "12")
    assert np.isnat(read).tolist() == [False] + [True] * 7
    with pytest.raises(ValueError, match=r"not a date|offsets"):
        times("2024-01-31 17:05 XYZ")


def test_the_order_of_day_and_month_holds_for_the_whole_column():
    assert times("01/02/2024", "13/02/2024")[0] == np.datetime64("2024-02-01")
    assert times("01/02/2024", "01/13/2024")[0] == np.datetime64("2024-01-02")
    assert times("01/02/2024", date_order="mdy")[0] == np.datetime64("2024-01-02")
    assert times("24/01/30", date_order="ymd")[0] == np.datetime64("2024-01-30")
    for cells in (["01/02/2024", "02/02/2024"], ["24/01/29", "24/01/30"]):
        with pytest.raises(ValueError, match=r"ambiguous.*--date-order"):
            times(*cells)
    with pytest.raises(ValueError, match=r"day first, but.*month first"):
        times("13/01/2024", "01/14/2024")


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.bz2", "zip", "CSV.GZ"])
def test_an_archive_is_unpacked_within_the_limit_on_size(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"a.{suffix}"
    pd.DataFrame({"z": 1, "y": [2.5] * 1000}).to_csv(path, index=False)
    packed = path.read_bytes()
    assert io.read_table(path).numbers("y").sum() == 2500
    monkeypatch.setattr(reading, "MAX_BYTES", 1000)
    assert len(packed) < 1000
    with pytest.raises(ValueError, match="over the limit"):
        io.read_table(path)
    for broken in (packed[:20], b"t,y\n1,2\n"):
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="not a readable archive"):
            io.read_table(path)


def test_an_archive_that_packs_too_well_is_refused_early(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv.bz2").write_bytes(bz2.compress(b"y\n" + b"1\n" * 10**5))
    assert len(io.read_table(path)) == 10**5
    monkeypatch.setattr(reading, "RATIO_FROM", 1000)
    with pytest.raises(ValueError, match=r"over the limit.* times its size"):
        io.read_table(path)


def test_an_archive_must_hold_one_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("data.csv", CLEAN)
        archive.writestr("__MACOSX/._data.csv", "")
    np.testing.assert_array_equal(values(tmp_path / "a.zip"), VALUES)
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("notes.csv", CLEAN)
    with pytest.raises(ValueError, match=r"one file.*data.csv.*notes.csv"):
        values(tmp_path / "a.zip")


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="pipes have no paths here")
def test_a_pipe_is_read():
    source, sink = os.pipe()
    os.write(sink, CLEAN.encode())
    os.close(sink)
    np.testing.assert_array_equal(values(f"/dev/fd/{source}"), VALUES)
    os.close(source)


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(path / "data.xlsx")
    return path / "data.xlsx"


def test_typed_numbers_are_not_read_as_the_text_beside_them(tmp_path):
    rows = [["y", "note"], [12.345, "1,5"], ["13,5", "2,5"], [14.125, "3,5"], ["NA", "4,5"]]
    np.testing.assert_array_equal(values(workbook(tmp_path, *rows)), [12.345, 13.5, 14.125, np.nan])
    exact = pd.DataFrame({"y": [Decimal("1.120"), None], "note": "1,5", "shape": b"\xff"})
    exact.set_axis(pd.period_range("2023Q4", periods=2, freq="Q")).to_parquet(tmp_path / "a.pq")
    read = io.read_series(tmp_path / "a.pq", ["y"], decimal=",")
    np.testing.assert_array_equal(read.values[:, 0], [1.12, np.nan])
    assert (read.period, read.times[1]) == ("Q", np.datetime64("2024-01-01"))


def test_dates_that_a_spreadsheet_took_for_another_order_are_refused(tmp_path):
    days = [pd.Timestamp(2024, day, 1) if day < 13 else f"{day}/01/2024" for day in range(1, 20)]
    with pytest.raises(ValueError, match="swapped day and month"):
        values(workbook(tmp_path, ["date", "y"], *([day, 1] for day in days)))


def test_a_formula_without_a_value_is_named_where_it_is_needed(tmp_path):
    rows = [["year", "y", "z"], [2021, 1, "=B2"], [2022, 2, 2], [2023, 3, 3], ["Sum", "=SUM(B:B)"]]
    path = workbook(tmp_path, *rows)
    assert values(path).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"cell C2 .* no stored value"):
        io.read_series(path, ["z"])
    with pytest.raises(ValueError, match="cell A5"):
        values(workbook(tmp_path, *rows[:4], ["=A4+1", 4]))
