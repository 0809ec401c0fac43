"""A table whose cells stay as they were written until a column is asked for as numbers or times."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from scorefilt_jax._host.dates import Dates, matches
from scorefilt_jax.io import numbers as figures
from scorefilt_jax.io.times import SECONDS_IN, from_numbers

if TYPE_CHECKING:
    import pandas as pd

TEXT = np.dtypes.StringDType()
SAMPLE_ROWS = 200
NOT_A_DATE = "is not a date; write times like 2024-01-31 17:05:00, with zones as offsets"


def name_key(name: str) -> str:
    """A column name without letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns of equal length.

    Attributes:
        names: The column names as written.
        columns: An array for each name: text, or numbers or UTC times where the source is typed,
            or objects where it mixes numbers and text.
        lines: Where each row stands in the source, for messages.
        row_word: What ``lines`` counts.
        separator: What stood between the fields of a text file.
        decimal: The decimal mark, or ``None`` to take it from the numbers themselves.
        originals: Each column as a pandas array of its own type, where the source is typed.
        faults: The line, column name (``None`` for all) and message of cells that were spoilt.
    """

    names: tuple[str, ...]
    columns: tuple[Any, ...]
    lines: np.ndarray
    row_word: str = "line"
    separator: str = ","
    decimal: str | None = None
    originals: tuple[Any, ...] = ()
    faults: tuple[tuple[int, str | None, str], ...] = ()

    @classmethod
    def from_frame(cls, frame: Any, decimal: str | None = None) -> Table:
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

    def take(self, rows: Any) -> Table:
        """The rows that an index array, mask or slice picks."""
        columns = tuple(column[rows] for column in self.columns)
        originals = tuple(column[rows] for column in self.originals)
        return replace(self, columns=columns, lines=self.lines[rows], originals=originals)

    def select(self, places: Sequence[int]) -> Table:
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
        column = self.columns[self._index(name)]
        return column if isinstance(column, np.ndarray) else column.to_numpy().astype(TEXT)

    def text(self, name: str) -> np.ndarray:
        """A column as text, empty where a typed value is missing."""
        return self.strings(self._index(name)).to_numpy().astype(TEXT)

    def strings(self, place: int) -> pd.Series:
        """The column at a place, counted from 0, as a pandas Series of text."""
        import pandas as pd

        column = self.columns[place]
        text = pd.Series(column, copy=False).astype("str").fillna("")
        return text.str.removesuffix(".0") if column.dtype.kind == "f" else text

    def blank(self, name: str) -> np.ndarray:
        """Which cells of a column are empty, or say that they are missing."""
        cells = self.columns[place := self._index(name)]
        return cells != cells if is_typed(cells) else figures.is_missing(self.strings(place))

    def numbers(self, name: str, strict: bool = True) -> np.ndarray:
        """A column as floats, NaN where missing.

        A cell that is not a finite number is an error, or NaN if ``strict`` is false.
        """
        cells = self.columns[place := self._index(name)]
        if cells.dtype.kind in "biuf":
            values = cells.astype(float)
        else:
            text, typed = self.strings(place), _numbers_among(cells)
            written = figures.bare(text.mask(typed, "") if typed.any() else text)
            values = figures.parse_numbers(written, self.decimal or self._mark(name, written))
            values[typed] = cells[typed]
            if strict and written is not text:
                unlike = figures.in_other_units(text) & np.isfinite(values)
                self.refuse(unlike, name, "lacks the percent or currency sign of other cells")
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
        if self.columns[place := self._index(name)].dtype.kind == "M":
            return self.columns[place]
        if time_unit is not None:
            return from_numbers(self.numbers(name, strict=False), time_unit)
        text = self.strings(place)
        numeric = matches(text, r"[+-]?\d+(?:[.,]\d*)?(?:[eE][+-]?\d+)?")
        dates = Dates.of(text.mask(numeric, ""))
        orders = [date_order] if date_order else dates.orders(self.place)
        if len(orders) > 1:
            raise ValueError(dates.ambiguity(orders, self.place))
        times = dates.times(orders[0])
        if (dates.units == "D").any():  # Among days, a month is a date cut short.
            times[dates.units != "D"] = np.datetime64("NaT", "us")
        if np.isnat(times).all():
            advice = f"say what it counts with --time-unit {'|'.join(SECONDS_IN)}"
            self.refuse(numeric, name, f"is a number, not a date; {advice} (time_unit= in Python)")
            self.refuse(~self.blank(name), name, NOT_A_DATE)
        return times

    def raise_faults(self, names: Collection[str]) -> None:
        """Raise a ``ValueError`` for the first of ``faults`` in these columns and in any row."""
        faults = [fault for fault in self.faults if fault[1] is None or fault[1] in names]
        present = np.isin([fault[0] for fault in faults], self.lines) if faults else np.empty(0)
        if present.any():
            raise ValueError(faults[present.argmax()][2])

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

    def _index(self, name: str) -> int:
        return self.names.index(self.require(name))

    def _mark(self, name: str, cells: pd.Series) -> str:
        import pandas as pd

        mark = figures.decimal_mark(cells[:SAMPLE_ROWS]) or figures.decimal_mark(cells)
        if mark or not cells.str.contains(r"[.,]\d").any():
            return mark or "."
        head = self.take(slice(SAMPLE_ROWS))
        others = pd.concat(
            head.strings(j)[~_numbers_among(column)]
            for j, column in enumerate(head.columns)
            if not is_typed(column)
        )
        if mark := figures.decimal_mark(figures.bare(others)):
            return mark
        if matches(others, r"[-(]?[$£¥] *\d.*").any():
            return "."
        # Every mark has three digits after it. A point is believed unless the file's separator,
        # its dates, or whole numbers such as 963 among 1.120 and 1.160, hint at the continent.
        hints = matches(cells, r"\d{3}").any() or others.str.match(r"\d+\.\d+\.").any()
        continental = self.separator == ";" or (self.separator != "," and hints)
        doubtful = matches(cells, rf"[+-]?[1-9]\d{{0,2}}[{'.' * bool(continental)},]\d{{3}}")
        # Whoever gave three decimals to 1.120, or to so many numbers, would give them to 963.
        fixed = doubtful.sum() >= 30 or (
            doubtful.sum() >= 5 and matches(cells[doubtful], ".*0").any()
        )
        if fixed and matches(cells, r"[+-]?[1-9]\d{0,2}").any():
            return "." if "," in cells[doubtful].iloc[0] else ","
        self.refuse(
            doubtful,
            name,
            "is ambiguous: its mark may stand before decimals or between thousands; name the "
            "decimal mark with --decimal . or --decimal , (decimal= in Python)",
        )
        return "."


def is_typed(column: np.ndarray) -> bool:
    """Whether a column holds numbers or times, and no text."""
    return column.dtype.kind in "biufM"


def _numbers_among(column: np.ndarray) -> np.ndarray:
    """Which cells of a column that has text are typed numbers."""
    if column.dtype != object:
        return np.zeros(len(column), dtype=bool)
    return np.array([not isinstance(cell, str) for cell in column], dtype=bool)


def _from_pandas(column: pd.Series) -> np.ndarray | pd.api.extensions.ExtensionArray:
    import pandas as pd

    if column.dtype == "category":
        column = column.astype(object)
    if column.dtype.kind == "M" and column.dtype != "date32[pyarrow]":
        naive = column if column.dt.tz is None else column.dt.tz_convert(None)
        return naive.to_numpy(dtype="datetime64[us]")
    if column.dtype.kind in "biu" and not column.hasnans:
        return column.to_numpy(dtype=bool if column.dtype.kind == "b" else np.int64)
    if column.dtype.kind == "f":
        return column.to_numpy(dtype=float, na_value=np.nan)
    # pandas would decode bytes, such as the geometry in GeoParquet.
    written = column.map(str, na_action="ignore") if column.dtype == object else column
    text = written.astype("str").fillna("").str.strip()
    if column.dtype == object:
        typed = column.map(pd.api.types.is_number) & ~column.map(pd.api.types.is_bool)
        if typed[column.notna()].any():
            return np.where(typed & column.notna(), column, text.astype(object))
    return text.array
