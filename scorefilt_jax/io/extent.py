"""Which rows below a header are the table's, and which are units, sums, notes or another table."""

import re
import warnings
from typing import NamedTuple

import numpy as np

from scorefilt_jax.io.cells import EMPTY, NUMBER, WORD, kinds, rows_of
from scorefilt_jax.io.table import SAMPLE_ROWS, Table, is_typed
from scorefilt_jax.io.time_column import TimeColumn

_SUM = r"(grand |sub)?(totals?|totaal|totale|sum|summe|somme|gesamt\w*|insgesamt)"
_TOTALS = re.compile(rf"({_SUM}|mean|average|mittelwert|moyenne)\b.{{0,12}}", re.I)
# How a time begins that is mistyped, or that a spreadsheet could not work out. A span of
# years heads a sum or a mean.
_SPOILT = re.compile(r"(?!\d{4} ?[-–] ?(?:19|20)\d\d$)\d|#[A-Z#]")
# More rows of numbers than this below the last time are data that lack their times.
_MOST_SUMS = 4


class _Untimed(NamedTuple):
    """The rows that have no time, and what each of them is like.

    Attributes:
        rows: Their places in the table.
        valued: It has numbers where the data have.
        note: It has words and no such numbers, and is neither a comment nor the header.
        names: It has words where the data have numbers.
        total: It says that it is a sum or a mean.
        labelled: It has words wherever the data always have, as in a column of ids.
        blank: Its time is missing.
        unreadable: Its time is a word.
        spoilt: That word begins as a time does.
    """

    rows: np.ndarray
    valued: np.ndarray
    note: np.ndarray
    names: np.ndarray
    total: np.ndarray
    labelled: np.ndarray
    blank: np.ndarray
    unreadable: np.ndarray
    spoilt: np.ndarray

    @classmethod
    def of(cls, table: Table, times: list[int], timed: np.ndarray, rows: np.ndarray) -> "_Untimed":
        usual = kinds(rows_of(table, np.flatnonzero(timed)[:SAMPLE_ROWS]))
        usual[:, times] = EMPTY
        numeric, worded = (usual == NUMBER).any(axis=0), (usual == WORD).mean(axis=0) > 0.9
        text = rows_of(table, rows)
        grid = kinds(text).reshape(len(rows), len(table.names))
        valued = (grid[:, numeric] == NUMBER).any(axis=1)
        said = np.array([row != table.names and row[0][:1] != "#" for row in text], dtype=bool)
        unreadable = (grid[:, times] == WORD).any(axis=1)
        return cls(
            rows,
            valued,
            note=~valued & said & (grid != EMPTY).any(axis=1),
            names=(grid[:, numeric] == WORD).any(axis=1),
            total=np.array([any(map(_TOTALS.fullmatch, row)) for row in text], dtype=bool),
            labelled=(grid[:, worded] == WORD).all(axis=1) & worded.any(),
            blank=(grid[:, times] == EMPTY).all(axis=1),
            unreadable=unreadable,
            spoilt=unreadable & np.array([_SPOILT.match(row[times[0]]) for row in text], bool),
        )


def data_rows(table: Table, clock: TimeColumn | None, keep_gaps: bool) -> np.ndarray:
    """The rows that belong to the table. Some of them may lack a time.

    ``keep_gaps`` keeps empty rows between the others, if there are no times.
    """
    filled = np.any([c == c if is_typed(c) else c != "" for c in table.columns], axis=0)
    filled |= np.isin(table.lines, [fault[0] for fault in table.faults])
    headers, after_blank = _repeated_headers(table), np.zeros(len(table), dtype=bool)
    after_blank[np.flatnonzero(filled)[1:]] = np.diff(table.lines[filled]) > 1
    if clock is None:
        filled[_next_table(table, np.flatnonzero(after_blank & ~headers)) :] = False
        filled = np.logical_or.accumulate(filled[::-1])[::-1] if keep_gaps else filled
        rows = _without_notes(table, np.flatnonzero(filled & ~headers))
    else:
        rows = _with_times(table, clock, filled, headers, after_blank)
    if not len(rows):
        raise ValueError("the table has no rows of data below its header")
    return rows


def _repeated_headers(table: Table) -> np.ndarray:
    """As in files joined end to end. A header of numbers cannot be told from data."""
    same = np.ones(len(table), dtype=bool)
    for name, column in zip(table.names, table.columns, strict=True):
        same &= False if is_typed(column) else column == name
        if not same.any():
            return same
    return same & (WORD in kinds([table.names]))


def _with_times(
    table: Table,
    clock: TimeColumn,
    filled: np.ndarray,
    headers: np.ndarray,
    after_blank: np.ndarray,
) -> np.ndarray:
    timed = clock.timed()
    # A date that stands apart at the end, with nothing beside it, is that of the export.
    if timed.any() and after_blank[foot := np.flatnonzero(timed)[-1]]:
        row = rows_of(table, slice(foot, foot + 1))[0]
        timed[foot] = any(cell for j, cell in enumerate(row) if j not in clock.places)
    if timed.all() or not timed.any():
        return np.flatnonzero(filled & ~headers)
    untimed = _Untimed.of(table, list(clock.places), timed, np.flatnonzero(filled & ~timed))
    rows, first = untimed.rows, int(timed.argmax())

    # Another table begins with names above its numbers, with a title that stands apart, or with
    # a header that stands apart and times that were there before.
    apart = after_blank[rows] | np.append(after_blank, True)[rows + 1]
    begins = untimed.note & (apart | untimed.names)
    for i in np.flatnonzero(headers[rows] & after_blank[rows] & (rows + 1 < len(table))):
        same = (table.strings(j).iloc[: rows[i] + 2] for j in clock.places)
        begins[i] = np.all([cells.iloc[:-1] == cells.iloc[-1] for cells in same], axis=0).any()
    end = np.append(rows[begins & (rows > first)], len(table))[0]
    kept = timed & (np.arange(len(table)) < end)
    kept[rows[_belong(untimed, first, np.flatnonzero(kept)[-1], end, after_blank)]] = True
    numbered = timed.copy()
    numbered[rows] = untimed.valued
    what = f"the times in column {table.names[clock.places[0]] or clock.places[0] + 1!r}"
    _warn_of(table, np.flatnonzero(numbered & ~kept), what)
    return np.flatnonzero(kept)


def _belong(
    untimed: _Untimed, first: int, last: int, end: int, after_blank: np.ndarray
) -> np.ndarray:
    """Which rows lie between the first time and the last, or at either end and look like data."""
    rows, paragraph = untimed.rows, np.cumsum(after_blank)
    inside = (untimed.valued | untimed.note) & (first < rows) & (rows < last)
    alike = untimed.valued & ~untimed.total & (untimed.blank | untimed.unreadable)
    above = alike & (rows < first) & (untimed.blank | untimed.spoilt)
    below = alike & (last < rows) & (rows < end) & (paragraph[rows] == paragraph[last])
    many = np.sum(below & untimed.blank) > _MOST_SUMS
    return inside | above | (below & (untimed.labelled | untimed.spoilt | many))


def _next_table(table: Table, starts: np.ndarray) -> int:
    """The first of these rows that holds words and no number, where numbers are usual."""
    if len(starts) and NUMBER in kinds(rows_of(table, slice(min(starts[0], SAMPLE_ROWS)))):
        grid = kinds(rows_of(table, starts))
        titles = starts[
            (grid.max(axis=1) == WORD) & ((grid[:, 0] == WORD) | grid[:, 1:].all(axis=1))
        ]
        if len(titles):
            below = np.arange(titles[0], len(table))
            if NUMBER in kinds(rows_of(table, below[:SAMPLE_ROWS])):
                _warn_of(table, below, "the first table")
            return int(titles[0])
    return len(table)


def _without_notes(table: Table, rows: np.ndarray) -> np.ndarray:
    """Without last rows that hold only a word in their first cell, or a total."""
    text = rows_of(table, rows[-SAMPLE_ROWS:])
    grid, end = kinds(text), len(text)
    if len(table.names) == 1 or not (grid == NUMBER).any():
        return rows[:-1] if text and text[-1][0] == "```" else rows
    worded = (grid == WORD).mean(axis=0) > 0.5
    while grid[end - 1, 0] == WORD and not grid[end - 1, 1:].any() and not worded[0]:
        end -= 1
    for i in range(max(end - _MOST_SUMS, 1), end):
        for j, cell in enumerate(text[i]):
            if not _TOTALS.fullmatch(cell) or cell in (row[j] for row in text[:i]):
                continue
            row = len(rows) - len(text) + i
            if NUMBER in grid[:i, j]:
                _warn_of(table, rows[row : row + end - i], f"the numbers in {table.names[j]!r}")
                return rows[:row]
            if re.match(_SUM, cell, re.I) or _is_mean(table.take(rows[: row + 1])):
                raise ValueError(
                    f"{table.place(rows[row])} looks like a row of totals ({cell!r} in column "
                    f"{table.names[j]!r}); delete it, or add a column of times"
                )
    return rows[: len(rows) - len(text) + end]


def _is_mean(table: Table) -> bool:
    """Whether a number in the last row is the mean of those above it."""
    columns = (table.select([j]).numbers(name, strict=False) for j, name in enumerate(table.names))
    known = (values[~np.isnan(values)] for values in columns if not np.isnan(values[-1]))
    return any(np.ptp(v) > 0 and abs(v[-1] - v[:-1].mean()) < 0.01 * v.std() for v in known)


def _warn_of(table: Table, rows: np.ndarray, what: str) -> None:
    if len(rows):
        more = f" and {len(rows) - 1} more were" if len(rows) > 1 else " was"
        message = f"{table.place(rows[0])}{more} left out, as lying outside {what}"
        warnings.warn(message, stacklevel=4)
