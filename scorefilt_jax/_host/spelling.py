"""New labels for times, written as the labels that a series already has."""

import re
from collections.abc import Callable
from datetime import datetime

import numpy as np

_SAMPLE = 200
_PIECES = re.compile(r"\d+|[^\W\d]+|\W+")
_CODES = ("%Y", "%m", "%d", "%H", "%M", "%S", "%y", "%I", "%p", "%b", "%B", "%a", "%A")
_COMPOUNDS = ("%Y%m", "%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%H%M", "%H%M%S", "%G%V")

Field = Callable[[datetime], str]


def _fields(by_week: bool) -> list[Field]:
    def coded(code: str, change: Callable[[str], str]) -> Field:
        return lambda time: change(time.strftime(code))

    changes = str, lambda text: text.lstrip("0") or "0", str.upper, str.lower
    # The first week of a year may start in the year before.
    codes = ("%G", "%V") * by_week + _CODES + _COMPOUNDS
    fields = [coded(code, change) for change in changes for code in codes]
    return [*fields, lambda time: str((time.month + 2) // 3)]


def respelt(labels: np.ndarray, times: np.ndarray, others: np.ndarray) -> list[str] | None:
    """Text for the ``others``, if each piece of the ``labels`` of ``times`` is a known field."""
    rows = np.unique(np.linspace(0, len(times) - 1, _SAMPLE).astype(int))
    rows = np.union1d(rows, np.arange(min(len(times), 32)))
    pieces = [_PIECES.findall(str(labels[row])) for row in rows]
    if len(set(map(len, pieces))) > 1:
        return None
    known, fields = _as_objects(times[rows]), _fields("W" in map(str.upper, pieces[0]))
    layout: list[Field | str] = []
    for texts in zip(*pieces, strict=True):
        pairs = list(zip(known, texts, strict=True))
        field = next((f for f in fields if all(f(time) == text for time, text in pairs)), None)
        if field is None and len(set(texts)) > 1:
            return None
        layout.append(field or texts[0])
    return [
        "".join(piece if isinstance(piece, str) else piece(time) for piece in layout)
        for time in _as_objects(others)
    ]


def _as_objects(times: np.ndarray) -> list[datetime]:
    return times.astype("datetime64[us]").tolist()
