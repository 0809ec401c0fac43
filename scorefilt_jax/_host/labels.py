"""Giving results the labels of a pandas input."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def arranged(data: Any, like: Any) -> Any:
    """``data`` with its columns in the order of ``like``, if both are tables of the same names."""
    if isinstance(data, dict) and isinstance(like, dict):
        return {name: arranged(part, like.get(name)) for name, part in data.items()}
    ours, theirs = Labels.of(data).columns, Labels.of(like).columns
    is_shuffled = ours is not None and theirs is not None and not ours.equals(theirs)
    return data[theirs] if is_shuffled and ours.is_unique and set(ours) == set(theirs) else data


@dataclass(frozen=True, eq=False)
class Labels:
    """The index and column names of a pandas input; both ``None`` for any other input."""

    index: Any = None
    columns: Any = None
    name: Hashable = None

    def __hash__(self) -> int:
        return 0 if self.index is None else len(self.index)

    def __eq__(self, other: object) -> bool:
        def same(ours: Any, theirs: Any) -> bool:
            return ours is theirs or (ours is not None and ours.identical(theirs))

        if not isinstance(other, Labels) or self.name != other.name:
            return False
        return same(self.index, other.index) and same(self.columns, other.columns)

    @classmethod
    def of(cls, data: Any) -> "Labels":
        if not is_pandas(data):
            return cls()
        return cls(data.index, data.columns) if data.ndim == 2 else cls(data.index, name=data.name)

    def attach(self, rows: Any, like_data: bool = False) -> Any:
        """``rows`` as a Series or DataFrame on the index, where it has that shape.

        ``like_data`` says that the columns are those of the data, so they take its names.
        """
        shape = np.shape(rows)
        if self.index is None or len(shape) not in (1, 2) or shape[0] != len(self.index):
            return rows
        pandas = sys.modules["pandas"]
        if len(shape) == 1:
            return pandas.Series(
                np.array(rows), index=self.index, name=self.name if like_data else None
            )
        columns = self.columns if like_data and shape[1:] == np.shape(self.columns) else None
        return pandas.DataFrame(np.array(rows), index=self.index, columns=columns)


def regressor_names(x: Any) -> list[str]:
    """Their pandas names, if those tell them apart."""
    if x is None or isinstance(x, dict):
        return []
    labels, count = Labels.of(x), np.size(x) // len(x)
    given: list[Hashable] = [labels.name] if labels.columns is None else list(labels.columns)
    names = [str(name) for name in given if name is not None]
    return names if len(set(names) - {"intercept"}) == count else [f"x[{j}]" for j in range(count)]
