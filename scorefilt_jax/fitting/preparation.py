"""The checks before a fit, for one series or a batch."""

from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from scorefilt_jax._core.model import Fixed, Model
from scorefilt_jax._host import verbs
from scorefilt_jax._host.batch import Batch, Series, split_inputs, split_series


class Holding(NamedTuple):
    """A model with its fixed values in place, their full names, and how many values are free."""

    model: Any
    names: frozenset[str]
    unknowns: int


class Preparer:
    """Checks series one by one, and works out only once what many of them share."""

    def __init__(self, fixed: Fixed) -> None:
        self._fixed = fixed
        self._last: tuple[Model | None, Any] = None, None
        self._names: set[frozenset[str]] = set()

    @property
    def held(self) -> frozenset[str]:
        """The full names of the parameters that are held for every series so far."""
        return frozenset.intersection(*self._names)

    def __call__(self, model: Model, y: Any, x: Any) -> Series:
        """The checked model, y and x."""
        model, y, x = verbs.prepare(model, y, x)
        if x is not None or model is not self._last[0]:
            self._last = (model if x is None else None), self._hold(model, x)
        holding = self._last[1]
        self.check_size(y, holding.unknowns)
        holding.model.check_fittable(y, x, holding.names)
        self._names.add(holding.names)
        return holding.model, y, x

    def _hold(self, model: Model, x: Any) -> Holding:
        model, names = model.holding(self._fixed)
        names |= model.inert(names, x)
        free = (value.size for name, value in model.parameters().items() if name not in names)
        return Holding(model, names, sum(free))

    def check_size(self, y: np.ndarray, unknowns: int) -> None:
        observed = y.size - np.count_nonzero(np.isnan(y))
        if observed == 0:
            raise ValueError("y has no observed value: every row is missing")
        if unknowns == 0:
            raise ValueError("every parameter is fixed, so there is nothing to fit; use filter")
        if observed <= unknowns:
            raise ValueError(f"y has {observed} observed values, too few for {unknowns} parameters")

    def batch(self, models: Any, ys: Any, x: Any) -> tuple[Batch, list[Any], list[Any] | None]:
        """The checked batch, and copies of the series and their inputs for a result to keep."""
        ys, x = deepcopy((split_series(ys), split_inputs(x)))
        return Batch.of(self, models, ys, x), ys, x
