"""Which of a file's first rows names the columns."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scorefilt_jax.io.cells import DATE, EMPTY, WORD, kinds
from scorefilt_jax.io.table import name_key
from scorefilt_jax.io.time_names import is_time_name
from scorefilt_jax.io.wide import time_places

Row = tuple[int, list[str]]


class Header(NamedTuple):
    """A line and the names on it. The other fields tell which of two headers is the likelier.

    Attributes:
        matches: How many of the names were expected.
        fits: Whether the data have as many fields.
        values: How many numbers and dates there are among the data.
        line: The last line above the data, if the file has no header.
        names: Empty if the rows hold nothing but numbers.
    """

    matches: int
    fits: bool
    values: int
    line: int
    names: tuple[str, ...]


def find_header(head: Sequence[Row], keys: frozenset[str]) -> Header:
    """The row that holds most of ``keys``, or else the fullest row of words above the data."""
    head = [(line, [cell.strip() for cell in row]) for line, row in head if "".join(row).strip()]
    if not head:
        return Header(-1, False, 0, 1, ())
    lines, rows = zip(*head, strict=True)
    grid = kinds(rows)
    valued, sizes = grid > WORD, np.array([len(row) for row in rows])
    width = np.bincount(sizes, valued.any(axis=1) + 1e-3).argmax()
    body = sizes == width
    numeric = valued[body].sum(axis=0) > (grid[body][1:] == WORD).sum(axis=0)
    data = ~(grid == WORD)[:, numeric].any(axis=1) & (valued.sum(axis=1) >= min(2, numeric.sum()))
    start = int(np.argmax(data)) if data.any() and numeric.any() else len(rows)

    def header(i: int, names: Sequence[str]) -> Header:
        matches = len(keys & set(map(name_key, names)))
        return Header(matches, len(names) == width, int(valued[body].sum()), lines[i], tuple(names))

    def merit(i: int) -> tuple[int, ...]:
        # Of rows that are equally good the first wins: a row of units comes below the names.
        attached = i < start and (start == len(rows) or lines[start] - lines[i] == start - i)
        words = int((grid[i] == WORD).sum())
        matches = header(i, rows[i]).matches if words or i == 0 else 0
        remark = rows[i][0].startswith(("#", "```", "sep="))
        named = words > 1 and any(map(is_time_name, rows[i]))
        return (
            matches,
            i < start,
            words > 1 or not remark,
            body[i],
            max(words, 2),
            attached,
            words,
            named,
        )

    full = int(np.argmax((grid != EMPTY)[:, (width - 1) // 2 + 1 :].any(axis=1)))
    if time_places(rows[full]):
        return header(full, rows[full])
    best = max(range(len(rows)), key=merit)
    if merit(best)[0] or start:
        return header(best, _completed(rows[best], rows[best + 1 : start]))
    counted = [str(j) for j in range(width)]
    if rows[0] in (counted, ["", *counted[:-1]]):  # as pandas names columns that have no names
        return header(0, rows[0])
    names = [f"column {j + 1}" for j in range(width) if DATE in grid[0]]
    return header(0, names)._replace(line=lines[0] - 1, fits=bool(body[0]))


def _completed(names: list[str], below: Sequence[list[str]]) -> list[str]:
    """The names, with what further rows of a header add; pandas writes such rows for yfinance."""
    for row in below:
        counts = Counter(names)
        if len(below) > 1 and is_time_name(row[0]) and not any(row[1:]):
            names = [row[0], *names[1:]]
        elif len(row) == len(names):
            pairs = zip(names, row, strict=True)
            names = [f"{a} {b}".strip() if a and counts[a] > 1 else a for a, b in pairs]
    return names
