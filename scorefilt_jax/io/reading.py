"""The one reader of table files: find the separator and the header, and keep cells as written."""

import collections
import contextlib
import csv
import gzip
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from scorefilt_jax.io.gpx import read_gpx
from scorefilt_jax.io.numbers import parse_number
from scorefilt_jax.io.table import TEXT, Table, name_key
from scorefilt_jax.io.writing import PathLike

MAX_BYTES = 2 * 10**9
MAX_CELLS = 200 * 10**6

# The last stands for a file of one column, in which a comma can only be part of a number.
_SEPARATORS = (",", ";", "\t", "|", " ", "\x1f")
_HEAD_ROWS = 200
_CELLS_AT_A_TIME = 500_000
_TOTALS = re.compile(r"(grand |sub)?(totals?|sum|summe|mean|average|gesamt)\b.{0,12}", re.I)

Rows = Iterator[tuple[int, list[str]]]


def read_table(
    path: PathLike,
    expect: Iterable[str] = (),
    *,
    encoding: str = "utf-8-sig",
    decimal: str | None = None,
    sheet: str | None = None,
    keep_gaps: bool = False,
) -> Table:
    """Read a CSV, TSV, Parquet, xlsx or GPX file.

    Args:
        path: The file. Anything not named ``.parquet``, ``.pq``, ``.xlsx``, ``.xlsm`` or ``.gpx``
            is delimited text. Text and GPX may be packed as ``.gz``.
        expect: Column names that may occur. The row that holds most of them is the header, so
            titles and export details above it do no harm.
        encoding: The encoding of a text file.
        decimal: ``"."`` or ``","``, where the numbers themselves do not tell.
        sheet: The worksheet; by default the one that holds the expected columns.
        keep_gaps: Keep rows of empty cells between the data if every column is an expected one.
            With no other column to number the rows, that is how a missing row is written.

    Raises:
        ValueError: If the file is not a table, or has over 2 GB or 200 million cells.
    """
    path = Path(path)
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', but it is {decimal!r}")
    _check_size(path, path.stat().st_size)
    keys = frozenset(map(name_key, expect))
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        table = _read_parquet(path)
    elif suffix in (".xlsx", ".xlsm"):
        table = _read_workbook(path, keys, sheet)
    elif suffix in (".xls", ".ods", ".zip", ".rds", ".rdata", ".gpkg", ".shp", ".kml", ".kmz"):
        raise ValueError(f"{path} is a {suffix} file; save the table as CSV, Parquet or xlsx")
    else:
        with _open_text(path, encoding) as file:
            is_gpx = path.name.lower().endswith((".gpx", ".gpx.gz"))
            table = read_gpx(path, file) if is_gpx else _read_text(path, file, keys)
    table = _without_padding(table, keys if keep_gaps else frozenset())
    if not len(table):
        raise ValueError(f"{path} has no rows of data below its header")
    _refuse_totals(table)
    return replace(_without_footnotes(table), decimal=decimal)


def _check_size(path: Path, n_bytes: int = 0, n_cells: int = 0) -> None:
    if n_bytes > MAX_BYTES or n_cells > MAX_CELLS:
        raise ValueError(
            f"{path} is over the limit of {MAX_BYTES / 1e9:g} GB and {MAX_CELLS / 1e6:g} million "
            "cells; split it, or drop the columns that are not needed"
        )


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_size(path, n_cells=file.metadata.num_rows * file.metadata.num_columns)
            return Table.from_frame(file.read().to_pandas(integer_object_nulls=True))
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from None


def _read_workbook(path: Path, keys: frozenset[str], sheet: str | None) -> Table:
    import openpyxl

    def rows(name: str) -> Rows:
        book[name].reset_dimensions()  # Some programs record a wrong size.
        for line, row in enumerate(book[name].iter_rows(values_only=True), 1):
            yield line, ["" if cell is None else str(cell) for cell in row]

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not read
        try:
            _check_size(path, sum(part.file_size for part in zipfile.ZipFile(file).infolist()))
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            names = [page.title for page in book.worksheets if sheet in (None, page.title)]
            heads = {name: _best_header(_head(rows(name)), keys) for name in names}
            best = max((merit[0] for merit, _ in heads.values()), default=0)
            names = [name for name in names if heads[name][0][0] == best]
            if len(names) != 1:
                raise ValueError(
                    f"name the sheet of {path} with --sheet (sheet= in Python); it has "
                    + ", ".join(map(repr, book.sheetnames))
                )
            table = _tabulate(path, rows(names[0]), heads[names[0]][1], grow=True)
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise ValueError(f"{path} is not a readable xlsx workbook: {error}") from None
    return replace(table, row_word="row")


@contextlib.contextmanager
def _open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    packed = path.suffix.lower() == ".gz"
    try:
        if packed:
            with gzip.open(path) as unpacked:
                _check_size(path, unpacked.seek(MAX_BYTES + 1))
        opener: Callable[..., Any] = gzip.open if packed else open
        with opener(path, "rt", encoding=encoding) as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a readable gzip file: {error}") from None
    except UnicodeError:
        raise ValueError(
            f"{path} is not {encoding.removesuffix('-sig').upper()} text; save it as CSV UTF-8, "
            "or name its encoding, as in --encoding cp1252 or utf-16 (encoding= in Python)"
        ) from None
    except LookupError:
        raise ValueError(f"{encoding!r} is not a known encoding") from None


def _read_text(path: Path, file: IO[str], keys: frozenset[str]) -> Table:
    head = list(itertools.islice(file, _HEAD_ROWS))
    layouts = {mark: _best_header(_loose_rows(head, mark), keys) for mark in _SEPARATORS}
    # Spaces separate words as well as fields, so they need an expected name to vouch, and yield
    # to a mark that shows several: "Device ID, Date & Time" has more known words than names.
    matches = {mark: merit[0] for mark, (merit, _) in layouts.items()}
    if matches.pop(" ") < 1 or max(matches.values()) > 1:
        del layouts[" "]
    separator = max(layouts, key=lambda mark: layouts[mark][0])
    header = layouts[separator][1]
    lines = itertools.chain(head[header - 1 :], file)
    table = _tabulate(path, _strict_rows(lines, separator, header), header)
    return replace(table, separator=separator)


def _loose_rows(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Each line split on its own, so that a stray quote in a title spoils nothing."""
    limit = csv.field_size_limit()
    split = (
        csv.reader([line[:limit]], delimiter=separator, skipinitialspace=True) for line in lines
    )
    return [(line, next(reader, [])) for line, reader in enumerate(split, 1)]


def _strict_rows(lines: Iterable[str], separator: str, first: int) -> Rows:
    lines = (line if line.strip(" \n") else "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = first
    try:
        for row in reader:
            yield line, row
            line = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray quote or an endless field: {error}") from None


def _head(rows: Rows) -> list[tuple[int, list[str]]]:
    return list(itertools.islice(rows, _HEAD_ROWS))


def _best_header(
    head: Sequence[tuple[int, list[str]]], keys: frozenset[str]
) -> tuple[tuple[Any, ...], int]:
    """The merit and line of the row most like a header. Merits compare across separators."""
    filled = [(line, row) for line, row in head if any(cell.strip() for cell in row)]
    widths = collections.Counter(len(row) for _, row in filled)
    best: tuple[tuple[Any, ...], int] = ((-1,), 1)
    for line, row in filled:
        words = {cell.strip() for cell in row if parse_number(cell.strip(), ".") is None}
        matches = len(keys & {name_key(cell.strip()) for cell in row})
        fits = 2 * widths[len(row)] > len(filled)
        # Of rows that are equally good the first wins: a row of units comes below the names.
        merit = (matches, bool(words) and fits, len(words), widths[len(row)])
        if merit > best[0]:
            best = merit, line
    return best


def _tabulate(path: Path, rows: Rows, header_line: int, grow: bool = False) -> Table:
    """The table from the header on. With ``grow``, cells beside it are notes to pass over."""
    rows = itertools.dropwhile(lambda pair: pair[0] < header_line, rows)
    header = next(rows, (0, []))[1]
    names = tuple(cell.strip() for cell in header)
    if not any(names):
        raise ValueError(f"{path} is empty")
    if all(parse_number(name, ".") is not None for name in names) and "0" not in names:
        raise ValueError(f"{path} has no header: add a first line that names the columns")
    width, blocks, lines, blanks = len(names), [], [], []
    while pairs := list(itertools.islice(rows, _CELLS_AT_A_TIME // width + 1)):
        block = []
        for line, row in pairs:
            if row == header:  # as in files joined end to end
                continue
            if len(row) != width:
                if not grow and not "".join(row).strip():
                    blanks.append(line)
                    continue
                row = _fit_width(row, width, line, grow)
            block.append(row)
            lines.append(line)
        _check_size(path, n_cells=len(lines) * width)
        blocks.append(np.strings.strip(np.array(block, dtype=TEXT).reshape(-1, width)))
    if width == 1 and (inside := [line for line in blanks if lines and line < lines[-1]]):
        warnings.warn(
            f"{len(inside)} blank lines, from line {inside[0]} on, were passed over; write NA on "
            "those that stand for missing values",
            stacklevel=2,
        )
    empty = np.empty(0, dtype=TEXT)
    columns = (np.concatenate([empty, *(block[:, j] for block in blocks)]) for j in range(width))
    return Table(names, tuple(columns), np.array(lines, dtype=int))


def _fit_width(row: list[str], width: int, line: int, grow: bool) -> list[str]:
    if not grow and "".join(row[width:]).strip():
        raise ValueError(
            f"line {line} has {len(row)} fields, but the header has {width}; a separator inside "
            "a field, such as a decimal comma, needs quotes round the field"
        )
    return (row + [""] * width)[:width]


def _without_padding(table: Table, gap_keys: frozenset[str]) -> Table:
    """The table without nameless empty columns and without empty rows."""
    used = [c != "" if c.dtype == TEXT else np.ones(len(c), dtype=bool) for c in table.columns]
    table = table.select([j for j, name in enumerate(table.names) if name or used[j].any()])
    rows = np.any(used, axis=0) if used else np.zeros(len(table), dtype=bool)
    if gap_keys.issuperset(map(name_key, table.names)):
        rows = np.logical_or.accumulate(rows[::-1])[::-1]
    return table if rows.all() else table.take(rows)


def _without_footnotes(table: Table) -> Table:
    """Without last rows that hold only a first cell, in a form unlike that of the cells above."""
    if len(table.columns) == 1 or any(column.dtype != TEXT for column in table.columns):
        return table
    first, *others = (column[-_HEAD_ROWS:] for column in table.columns)
    full = np.logical_or.accumulate(np.any([c != "" for c in others], axis=0)[::-1])[::-1]
    forms = np.array([re.sub(r"\d+", "0", re.sub(r"[^\W\d]+", "a", cell)) for cell in first])
    data = np.flatnonzero(full | np.isin(forms, forms[full]))
    return table.take(slice(len(table) - len(first) + data[-1] + 1)) if len(data) else table


def _refuse_totals(table: Table) -> None:
    for name, column in zip(table.names, table.columns, strict=True):
        if column.dtype != TEXT or len(column) < 4:
            continue
        for row in range(len(column) - 3, len(column)):
            if _TOTALS.fullmatch(column[row]) and np.sum(column == column[row]) == 1:
                raise ValueError(
                    f"{table.place(row)} is a row of totals ({column[row]!r} in column {name!r}), "
                    "not an observation; delete it"
                )
