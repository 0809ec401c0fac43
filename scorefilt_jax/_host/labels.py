"""Giving results the labels of a pandas input."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


@dataclass(frozen=True, eq=False)
class Labels:
    """The index and column names of a pandas input; both ``None`` for any other input."""

    index: Any = None
    columns: Any = None

    @classmethod
    def of(cls, data: Any) -> "Labels":
        return cls(data.index, getattr(data, "columns", None)) if is_pandas(data) else cls()

    def attach(self, rows: Any, like_data: bool = False) -> Any:
        """``rows`` as a Series or DataFrame on the index, where it has that shape.

        ``like_data`` says that the columns are those of the data, so they take its names.
        """
        shape = np.shape(rows)
        if self.index is None or len(shape) not in (1, 2) or shape[0] != len(self.index):
            return rows
        pandas = sys.modules["pandas"]
        if len(shape) == 1:
            return pandas.Series(np.array(rows), index=self.index)
        columns = self.columns if like_data else None
        return pandas.DataFrame(np.array(rows), index=self.index, columns=columns)
