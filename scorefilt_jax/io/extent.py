"""Which rows below a header are the table's, and which are units, sums, notes or another table."""

import re
import warnings

import numpy as np

from scorefilt_jax.io.cells import EMPTY, NUMBER, WORD, kinds, rows_of
from scorefilt_jax.io.table import SAMPLE_ROWS, Table, is_typed
from scorefilt_jax.io.time_column import TimeColumn

_SUM = r"(grand |sub)?(totals?|totaal|totale|sum|summe|somme|gesamt\w*|insgesamt)"
_TOTALS = re.compile(rf"({_SUM}|mean|average|mittelwert|moyenne)\b.{{0,12}}", re.I)
# How a time begins that is mistyped, or that a spreadsheet could not work out.
_SPOILT = re.compile(r"\d|#[A-Z#]")
# More rows of numbers than this below the last time are data that lack their times.
_MOST_SUMS = 4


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
    first, loose = int(timed.argmax()), np.flatnonzero(filled & ~timed)
    others = table.select([j for j in range(len(table.names)) if j not in clock.places])
    usual = kinds(rows_of(others, np.flatnonzero(timed)[:SAMPLE_ROWS]))
    text = rows_of(table, loose)
    whole = kinds(text).reshape(len(loose), len(table.names))
    grid = np.delete(whole, clock.places, axis=1)
    numeric = np.isin(np.arange(grid.shape[1]), np.nonzero(usual == NUMBER)[1])
    valued = (grid[:, numeric] == NUMBER).any(axis=1)
    remark = np.array([row[0].startswith("#") for row in text], dtype=bool)
    note = ~valued & ~headers[loose] & ~remark & (whole != EMPTY).any(axis=1)

    # Another table begins with names above its numbers, with a title that stands apart, or with
    # a header that stands apart and times that were there before.
    apart = after_blank[loose] | np.append(after_blank, True)[loose + 1]
    begins = note & (apart | (grid[:, numeric] == WORD).any(axis=1))
    for i in np.flatnonzero(headers[loose] & after_blank[loose] & (loose + 1 < len(table))):
        times = table.strings(clock.places[0])
        begins[i] = len(clock.places) == 1 and (times[: loose[i]] == times[loose[i] + 1]).any()
    end = np.append(loose[begins & (loose > first)], len(table))[0]
    last = np.flatnonzero(timed[:end])[-1]

    # A row at either end may be data that lacks its time: it has the others' words, not a sum's.
    worded = (usual == WORD).mean(axis=0) > 0.9 if len(usual) else numeric
    alike = valued & np.array([not any(map(_TOTALS.fullmatch, row)) for row in text], dtype=bool)
    blank = (whole[:, list(clock.places)] == EMPTY).all(axis=1)
    below = alike & (loose > last) & (loose < end)
    below &= np.cumsum(after_blank)[loose] == np.cumsum(after_blank)[last]
    labelled = (grid[:, worded] == WORD).all(axis=1) & worded.any()
    unreadable = (whole[:, list(clock.places)] == WORD).any(axis=1)
    digits = np.array([_SPOILT.match(row[clock.places[0]]) for row in text], dtype=bool)
    doubtful = blank | (unreadable & digits)
    keep = (valued | note) & (loose > first) & (loose < last)
    keep |= alike & doubtful & (loose < first)
    many = np.sum(below & blank) > _MOST_SUMS
    keep |= below & (blank | unreadable) & (labelled | digits | many)
    kept = timed & (np.arange(len(table)) < end)
    kept[loose[keep]] = True
    left = timed & ~kept
    left[loose[valued & ~keep]] = True
    _warn_of(table, np.flatnonzero(left), f"the times in column {table.names[clock.places[0]]!r}")
    return np.flatnonzero(kept)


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
