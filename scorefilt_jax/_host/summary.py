"""A result's summary, as text for a terminal and as a table for a notebook."""

import html
import textwrap
from collections.abc import Sequence
from typing import Self

import numpy as np

from scorefilt_jax._core import entries


class Summary(str):
    """Text that prints as it stands, and that a notebook shows as HTML."""

    _html: str

    @classmethod
    def build(
        cls,
        title: str,
        facts: Sequence[tuple[str, str]],
        header: Sequence[str],
        rows: Sequence[Sequence[str]],
        notes: Sequence[str] = (),
    ) -> Self:
        """Lay out a title, labelled facts, one table and closing notes."""
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        width = max(sum(widths) + 3 * len(widths) - 3, len(title), 60)

        def line(cells: Sequence[str]) -> str:
            numbers = (cell.rjust(size) for cell, size in zip(cells[1:], widths[1:], strict=True))
            return "   ".join([cells[0].ljust(widths[0]), *numbers])

        label_width = max(len(label) for label, _ in facts) + 2
        text = [title, "=" * width]
        for label, value in facts:
            text += textwrap.wrap(
                label.ljust(label_width) + value,
                max(width, 88),
                subsequent_indent=" " * label_width,
            )
        text += ["-" * width, line(header), *map(line, rows), "=" * width]
        text += [textwrap.fill(note, max(width, 88)) for note in notes]
        summary = cls("\n".join(text))
        summary._html = (
            f"<p><strong>{html.escape(title)}</strong></p>{_table((), facts)}{_table(header, rows)}"
            + "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        )
        return summary

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self._html


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in rows)}</table>"


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """A label for each entry of a parameter: ``name``, or ``name[0]``, ``name[1]``, ..."""
    return [entries.label(name, index) for index in np.ndindex(shape)]
