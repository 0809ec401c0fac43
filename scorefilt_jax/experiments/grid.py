"""The settings of an experiment."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

Setting = dict[str, bool | int | float | str | None]
Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]

MOST_SETTINGS = 100_000
TABLE_COLUMNS = (
    *("method", "measure", "mean", "std_error", "median", "replications", "failed"),
    *("replication", "value"),
)


def expand(grid: Grid | None) -> list[Setting]:
    """Every combination of the values in a dict; for a list of dicts, those of each in turn."""
    blocks = [grid or {}] if isinstance(grid, Mapping | None) else list(grid)
    if not blocks or not all(isinstance(block, Mapping) for block in blocks):
        raise ValueError("the grid must be a dict of lists of values, or a list of such dicts")
    names, settings = list(blocks[0]), list[Setting]()
    for name in names:
        if not isinstance(name, str) or name in TABLE_COLUMNS:
            raise ValueError(
                f"a setting cannot be named {name!r}: names are text, and the tables use "
                f"{', '.join(TABLE_COLUMNS)}"
            )
    for block in blocks:
        if set(block) != set(names):
            raise ValueError(f"the parts of the grid name different settings: {names}, {[*block]}")
        axes = [_values(name, block[name]) for name in names]
        if len(settings) + math.prod(map(len, axes)) > MOST_SETTINGS:
            raise ValueError(f"the grid has more than {MOST_SETTINGS:,} settings")
        settings += [dict(zip(names, values, strict=True)) for values in itertools.product(*axes)]
    seen = set()
    for setting in settings:
        if tuple(setting.values()) in seen:
            raise ValueError(f"the grid holds {describe(setting)} twice")
        seen.add(tuple(setting.values()))
    return settings


def _values(name: str, given: Any) -> list[Any]:
    if isinstance(given, set | frozenset):
        raise ValueError(f"the values of {name} need an order; give a list in place of a set")
    given = _plain(given)
    several = isinstance(given, Iterable) and not isinstance(given, str | Mapping)
    values = list(map(_plain, itertools.islice(given, MOST_SETTINGS + 1))) if several else [given]
    if not values:
        raise ValueError(f"the grid has no value for {name}")
    for value in values:
        if not isinstance(value, bool | int | float | str | None) or value != value:
            raise ValueError(
                f"{name} has the value {value!r}, but a setting is a number, text or None; "
                "give anything else a name, and look that up inside the function"
            )
    return values


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic | jax.Array) else value


def describe(setting: Mapping[str, Any]) -> str:
    listed = ", ".join(f"{name}={value!r}" for name, value in setting.items())
    return listed or "the only setting"
