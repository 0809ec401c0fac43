"""Numbers as people write them, with a decimal point or comma and marks between thousands."""

import re
import unicodedata

import numpy as np

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "."})


def _spelling(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(?:[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+|\d+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?")


_SPELLINGS = {".": _spelling(".", ","), ",": _spelling(",", ".")}
_TO_PLAIN = {
    ".": str.maketrans("", "", ", '’"),
    ",": str.maketrans(",", ".", ". '’"),
}


def parse_number(text: str, decimal: str) -> float | None:
    """The value of a cell, NaN if it says that it is missing, or ``None`` if it is no number."""
    if not text.isascii():
        # Full-width digits, no-break spaces and the typographic minus.
        text = unicodedata.normalize("NFKC", text).replace("−", "-")
    if _SPELLINGS[decimal].fullmatch(text):
        return float(text.translate(_TO_PLAIN[decimal]))
    return np.nan if text.lower() in MISSING else None


def decimal_votes(cells: list[str]) -> tuple[int, int]:
    """How many cells can only be read with a decimal point, and how many only with a comma."""
    pairs = [(parse_number(c, ".") is not None, parse_number(c, ",") is not None) for c in cells]
    return pairs.count((True, False)), pairs.count((False, True))
