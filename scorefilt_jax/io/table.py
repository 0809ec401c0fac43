"""A table whose cells stay as they were written until a column is asked for as numbers or times."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scorefilt_jax.io import times as clock
from scorefilt_jax.io.numbers import MISSING, decimal_votes, parse_number

TEXT = np.dtypes.StringDType()
_SAMPLE_ROWS = 500


def name_key(name: str) -> str:
    """A column name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length.

    Attributes:
        names: The column names as written.
        columns: An array for each name: text, or numbers or UTC times where the source is typed.
        lines: Where each row stands in the source, for messages.
        row_word: What ``lines`` counts.
        separator: What stood between the fields of a text file.
        decimal: The decimal mark, or ``None`` to take it from the numbers themselves.
        originals: Each column as a pandas array of its own type, where the source is typed.
    """

    names: tuple[str, ...]
    columns: tuple[np.ndarray, ...]
    lines: np.ndarray
    row_word: str = "line"
    separator: str = ","
    decimal: str | None = None
    originals: tuple[Any, ...] = ()

    @classmethod
    def from_frame(cls, frame: Any, decimal: str | None = None) -> "Table":
        """The columns of a pandas DataFrame, after those of its index that have names."""
        levels = [name for name in frame.index.names if name is not None and name not in frame]
        if frame.index.dtype.kind == "M" and frame.index.name is None and "time" not in frame:
            frame, levels = frame.rename_axis("time"), ["time"]
        if levels:
            frame = frame.reset_index(levels)
        names = tuple(str(name).strip() for name in frame.columns)
        columns = tuple(_from_pandas(column) for _, column in frame.items())
        originals = tuple(column.array for _, column in frame.items())
        lines = np.arange(len(frame))
        return cls(names, columns, lines, "row (from 0)", decimal=decimal, originals=originals)

    def __len__(self) -> int:
        return len(self.lines)

    def take(self, rows: Any) -> "Table":
        """The rows that an index array, mask or slice picks."""
        columns = tuple(column[rows] for column in self.columns)
        originals = tuple(column[rows] for column in self.originals)
        return replace(self, columns=columns, lines=self.lines[rows], originals=originals)

    def select(self, places: Sequence[int]) -> "Table":
        """The columns at some places, counted from 0."""
        names = tuple(self.names[j] for j in places)
        columns = tuple(self.columns[j] for j in places)
        originals = tuple(self.originals[j] for j in places if self.originals)
        return replace(self, names=names, columns=columns, originals=originals)

    def place(self, row: int) -> str:
        """Where a row stands in the source, in words."""
        return f"{self.row_word} {self.lines[row]}"

    def find(self, *candidates: str) -> str | None:
        """The first candidate that is a column, as the table spells it, or ``None``."""
        for candidate in candidates:
            matches = [name for name in self.names if name == candidate] or [
                name for name in self.names if name_key(name) == name_key(candidate)
            ]
            if len(matches) > 1:
                raise ValueError(f"{len(matches)} columns are named {candidate!r}; rename one")
            if matches:
                return matches[0]
        return None

    def require(self, name: str) -> str:
        """Like ``find``, but a missing column is an error that lists the ones there are."""
        found = self.find(name)
        if found is None:
            raise ValueError(f"there is no column {name!r}; the columns are {self.listing()}")
        return found

    def listing(self) -> str:
        """The column names, for a message."""
        shown = ", ".join(repr(name[:40]) for name in self.names[:40])
        return shown + (", ..." if len(self.names) > 40 else "")

    def cells(self, name: str) -> np.ndarray:
        """A column as it was given."""
        return self.columns[self.names.index(self.require(name))]

    def text(self, name: str) -> np.ndarray:
        """A column as text, empty where a typed value is missing."""
        cells = self.cells(name)
        if cells.dtype == TEXT:
            return cells
        text = cells.astype(TEXT)
        if cells.dtype.kind == "f":
            whole = (cells == np.round(cells)) & (np.abs(cells) < 2**53)
            text[whole] = cells[whole].astype(np.int64).astype(TEXT)
        text[cells != cells] = ""
        return text

    def blank(self, name: str) -> np.ndarray:
        """Which cells of a column are empty, or say that they are missing."""
        cells = self.cells(name)
        if cells.dtype != TEXT:
            return cells != cells
        return np.fromiter((cell.lower() in MISSING for cell in cells.tolist()), bool, len(cells))

    def numbers(self, name: str, strict: bool = True) -> np.ndarray:
        """A column as floats, NaN where missing.

        A cell that is not a finite number is an error, or NaN if ``strict`` is false.
        """
        cells = self.cells(name)
        if cells.dtype.kind in "biuf":
            values = cells.astype(float)
        else:
            text = self.text(name).tolist()
            decimal = self.decimal or self._decimal_mark(name, text)
            parsed = (parse_number(cell, decimal) for cell in text)
            values = np.array([np.inf if value is None else value for value in parsed], dtype=float)
        if strict:
            self.refuse(np.isinf(values), name, "is not a finite number")
        return np.where(np.isinf(values), np.nan, values)

    def times(
        self, name: str, date_order: str | None = None, time_unit: str | None = None
    ) -> np.ndarray:
        """A column as ``datetime64[us]`` in UTC, NaT where a cell is missing or is no date.

        Args:
            name: The column. Times without an offset are taken as UTC.
            date_order: ``"dmy"``, ``"mdy"`` or ``"ymd"``, for dates such as 01/02/03.
            time_unit: For a column of numbers: ``"ms"``, ``"s"``, ``"min"``, ``"h"`` or ``"d"``
                since 1970, or ``"excel"`` for a spreadsheet's serial days.
        """
        if self.cells(name).dtype.kind == "M":
            return self.cells(name)
        if time_unit is not None:
            return clock.from_numbers(self.numbers(name, strict=False), time_unit)
        text = self.text(name).tolist()
        times = clock.parse_times(text, date_order, self.place)
        if np.isnat(times).all():
            given = ~self.blank(name)
            fault = "is not a date; write times like 2024-01-31 17:05:00"
            if any(decimal_votes([text[given.argmax()] + ".5"])) or any(decimal_votes(text[:20])):
                fault = (
                    "is a number, not a date; say what it counts with --time-unit "
                    f"{'|'.join(clock.SECONDS_IN)} (time_unit= in Python)"
                )
            self.refuse(given, name, fault)
        return times

    def refuse(self, faulty: np.ndarray, name: str, fault: str) -> None:
        """Raise a ``ValueError`` that quotes the first faulty cell of a column, if there is one."""
        if not faulty.any():
            return
        row, count = int(faulty.argmax()), int(faulty.sum())
        note = f" ({count} such cells in all)" if count > 1 else ""
        if row == 0 and count == 1 and len(self) > 1:
            note = "; if that row holds units, delete it"
        cell = str(self.cells(name)[row])[:40]
        raise ValueError(f"{self.place(row)}, column {name!r}: {cell!r} {fault}{note}")

    def _decimal_mark(self, name: str, text: list[str]) -> str:
        marked = [cell for cell in text if ("." in cell or "," in cell) and cell != "."]
        if not marked:
            return "."
        points, commas = decimal_votes(marked[:_SAMPLE_ROWS])
        if points == commas:
            points, commas = decimal_votes(marked)
        if points == commas:
            others = [column[:_SAMPLE_ROWS] for column in self.columns if column.dtype == TEXT]
            points, commas = decimal_votes(np.concatenate(others).tolist())
        if points != commas:
            return "." if points > commas else ","
        # Every mark has three digits after it. A point is believed unless the file's separator,
        # or whole numbers such as 963 among 1.120 and 1.160, hint at a continental spelling.
        continental = self.separator == ";" or (
            self.separator != "," and any(len(cell) == 3 and cell.isdigit() for cell in text)
        )
        doubtful = [
            ("," in cell or (continental and "." in cell and cell != "."))
            and parse_number(cell, ",") is not None
            for cell in text
        ]
        self.refuse(
            np.array(doubtful),
            name,
            "is ambiguous: its mark may stand before decimals or between thousands; name the "
            "decimal mark with --decimal . or --decimal , (decimal= in Python)",
        )
        return "."


def _from_pandas(column: Any) -> np.ndarray:
    if column.dtype.kind == "M":
        naive = column if column.dt.tz is None else column.dt.tz_convert(None)
        return naive.to_numpy(dtype="datetime64[us]")
    if column.dtype.kind in "iu" and not column.hasnans:
        return column.to_numpy(dtype=np.int64)
    if column.dtype.kind == "f":
        return column.to_numpy(dtype=float, na_value=np.nan)
    text = column.astype(object).where(column.notna(), "")
    return np.strings.strip(np.array([str(cell) for cell in text], dtype=TEXT))
