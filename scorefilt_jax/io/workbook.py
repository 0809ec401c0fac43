"""A sheet of an xlsx workbook as a table, whose cells keep their types."""

import io
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
from openpyxl.cell.read_only import ReadOnlyCell

from scorefilt_jax.io.header import Header, find_header
from scorefilt_jax.io.table import SAMPLE_ROWS, Table


def read_workbook(
    path: Path, data: bytes, keys: frozenset[str], sheet: str | None, check: Callable[..., None]
) -> Table:
    """The named sheet, or the one that holds most of ``keys``. ``check`` limits the size."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which we do not read
        try:
            check(sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()))
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheet, header = _choose(path, book, keys, sheet)
            rows = []
            for row in _rows(book, sheet, header):
                rows.append(row)
                check(n_cells=len(rows) * len(row))
            faults = _formulas_without_values(data, sheet, header, rows)
        except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
            raise ValueError(f"{path} is not a readable xlsx workbook: {error}") from None
    if not header.names:
        return Table((), (), np.arange(header.matches + 1))
    values = pd.DataFrame([[cell.value for cell in row] for row in rows], dtype=object)
    frame = values.reindex(columns=range(len(header.names))).infer_objects()
    lines = header.line + 1 + np.arange(len(rows))
    table = Table.from_frame(frame.set_axis(header.names, axis=1))
    return replace(table, lines=lines, row_word="row", faults=faults)


def _choose(
    path: Path, book: openpyxl.Workbook, keys: frozenset[str], sheet: str | None
) -> tuple[str, Header]:
    headers = {}
    for page in (page for page in book.worksheets if sheet in (None, page.title)):
        page.reset_dimensions()  # Some programs record a wrong size.
        rows = list(page.iter_rows(max_row=SAMPLE_ROWS, values_only=True))
        width = max(map(len, rows), default=0)
        padded = ([*row, *[None] * (width - len(row))] for row in rows)
        text = [["" if cell is None else str(cell) for cell in row] for row in padded]
        headers[page.title] = find_header(list(enumerate(text, 1)), keys)
    # A sheet of notes has a few dates and numbers at most.
    most = max((header.values for header in headers.values()), default=0)
    merits = {name: (h.matches, h.values > min(most / 2, 9)) for name, h in headers.items()}
    names = [name for name in merits if merits[name] == max(merits.values())]
    if len(names) != 1:
        raise ValueError(
            f"name the sheet of {path} with --sheet (sheet= in Python); it has "
            + ", ".join(map(repr, book.sheetnames))
        )
    return names[0], headers[names[0]]


def _rows(
    book: openpyxl.Workbook, sheet: str, header: Header
) -> Iterator[tuple[ReadOnlyCell, ...]]:
    book[sheet].reset_dimensions()
    return book[sheet].iter_rows(min_row=header.line + 1, max_col=len(header.names))


def _formulas_without_values(
    data: bytes, sheet: str, header: Header, rows: list[tuple[ReadOnlyCell, ...]]
) -> tuple[tuple[int, str, str], ...]:
    # openpyxl shows either values or formulas. A formula whose value is "" has the type "str".
    empty = {
        cell.coordinate
        for row in rows
        for cell in row
        if isinstance(cell, ReadOnlyCell) and cell.value is None and cell.data_type != "str"
    }
    if not (empty and header.names):
        return ()
    fault = "is a formula with no stored value; open the workbook in a spreadsheet and save it"
    return tuple(
        (cell.row, header.names[j], f"cell {cell.coordinate} of sheet {sheet!r} {fault}")
        for row in _rows(openpyxl.load_workbook(io.BytesIO(data), read_only=True), sheet, header)
        for j, cell in enumerate(row)
        if cell.data_type == "f" and cell.coordinate in empty
    )
