"""Which animal each fix belongs to, and whether a column that was not read says otherwise."""

import re
import unicodedata
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from scorefilt_jax.io import Table
from scorefilt_jax.tracks.order import InOrder

# A column can name animals only if its usual value has this many fixes.
FIXES_PER_LABEL = 5
# Tracks overlap in time if the label changes this often from one fix to the next.
FEWEST_CHANGES = 10

_LIKE_AN_ID = re.compile(
    r"^id|id$|ident|name|animal|indiv|bird|collar|tag|ring|band|device|serial|logger|ptt", re.I
)
# Words for the parts of one animal's track.
_NOT_ANIMALS = frozenset({
    "year", "season", "month", "week", "date", "day", "night", "hour", "time", "trip", "burst",
    "bout", "segment", "phase", "state", "status", "behaviour", "behavior", "habitat", "zone",
    "outlier", "sensor", "fix",
})  # fmt: skip
_NOT_A_LABEL = re.compile(r"true|false|yes|no|-?\d*[.,]\d*[1-9]\d*", re.I)
_ADVICE = '(columns={"id": ...} in Python)'


def read_ids(table: Table, column: str | None) -> np.ndarray:
    """Each row's id as text; empty without a column."""
    if column is None:
        return np.full(len(table), "", dtype=object)
    codes, spellings = pd.factorize(table.text(column).astype(object))
    # macOS and Windows store the same accented name in different ways.
    return np.array([unicodedata.normalize("NFC", s) for s in spellings], dtype=object)[codes]


def refuse_row_numbers(column: str, ids: np.ndarray) -> None:
    """Refuse an id that numbers the fixes."""
    if len(set(ids)) == len(ids) > 2 * FIXES_PER_LABEL:
        raise ValueError(
            f"column {column!r} differs in every row, so it names no animals; name the right "
            f'one with --id, or none with --id "" {_ADVICE}'
        )


def check_for_merged_animals(table: Table, roles: dict[str, str], fixes: InOrder) -> None:
    """Ask for the id if a column without a role tells tracks apart; with an id, only warn."""
    for name, labels in _label_columns(table, roles, fixes.rows):
        if "id" in roles and _alternates_between_places(fixes, labels):
            warnings.warn(
                f"column {name!r} shows separate tracks under one value of {roles['id']!r}; if it "
                f"names the animals, use --id {name!r} {_ADVICE}",
                stacklevel=2,
            )
            return
        if "id" not in roles and _separates(name, fixes, labels):
            raise ValueError(
                f"no column of animals was recognised, but {name!r} separates the rows into "
                f"{labels.max() + 1} tracks; name the animals' column, as in --id {name!r}, or "
                f'use --id "" if all rows are of one animal {_ADVICE}'
            )


def _label_columns(
    table: Table, roles: dict[str, str], rows: np.ndarray
) -> Iterator[tuple[str, np.ndarray]]:
    """The columns that could name animals, likely names first, as a number for each of ``rows``."""
    for place in np.argsort([not _LIKE_AN_ID.search(n) for n in table.names], kind="stable"):
        name = table.names[place]
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
        if name in roles.values() or words & _NOT_ANIMALS:
            continue
        if "id" in roles and not _LIKE_AN_ID.search(name):
            return
        labels, values = pd.factorize(
            table.columns[place][rows].astype(object), use_na_sentinel=False
        )
        if (
            len(values) > 1
            and np.median(np.bincount(labels)) >= FIXES_PER_LABEL
            and not any(_NOT_A_LABEL.fullmatch(str(value)) for value in values)
        ):
            yield name, labels


def _separates(name: str, fixes: InOrder, labels: np.ndarray) -> bool:
    starts, ends = fixes.steps()
    change = labels[starts] != labels[ends]
    if change.sum() < max(FEWEST_CHANGES, 2 * labels.max()):
        # One track after the other: only the name, a leap or a pause can tell.
        sizes = fixes.km(starts, ends), fixes.hours(starts, ends)
        apart = any(size[change].min() > 2 * size[~change].max(initial=0) for size in sizes)
        return apart or _LIKE_AN_ID.search(name) is not None
    in_blocks = np.count_nonzero(np.diff(labels[np.argsort(fixes.rows)])) == labels.max()
    at_once = np.mean(fixes.hours(starts[change], ends[change]) == 0) > 1 / 3
    own_times = not pd.DataFrame({"label": labels, "time": fixes.time}).duplicated().any()
    return bool(in_blocks or (at_once and own_times) or _alternates_between_places(fixes, labels))


def _alternates_between_places(fixes: InOrder, labels: np.ndarray) -> bool:
    """Whether fixes lie nearer to the last one of their label than to a later one of another."""
    places = pd.Series(np.arange(len(labels)))
    last_alike = places.groupby([fixes.animal, labels]).shift(fill_value=-1).to_numpy()
    ends = np.flatnonzero((last_alike >= 0) & (last_alike < places.to_numpy() - 1))
    if len(ends) < FEWEST_CHANGES:
        return False
    own, other = fixes.km(last_alike[ends], ends), fixes.km(ends - 1, ends)
    # For one animal the share is a half or less, and up to three quarters if the label marks its
    # poor fixes. The margin is two standard errors.
    mostly = np.mean(own < other) > 0.75 + 1 / np.sqrt(len(ends))
    # Neighbours in a colony are told apart only by their trips, which make up most of the distance.
    return bool(mostly or own.sum() < other.sum() / 5)
