"""The checks before a fit, for one series or a batch, and what its result keeps of the call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from scorefilt_jax._backend.jaxprs import Portable, is_tracing
from scorefilt_jax._core import entries
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.constraints import Constraint
from scorefilt_jax._core.job import Series
from scorefilt_jax._core.model import Fixed, Model, SearchSpace, is_built_in
from scorefilt_jax._core.precision import in_own_precision
from scorefilt_jax._host import verbs
from scorefilt_jax._host.batch import Batch, names_of
from scorefilt_jax._host.inputs import copied
from scorefilt_jax.fitting import naming
from scorefilt_jax.fitting.results import Prior


class Holding(NamedTuple):
    """A model with its fixed values in place, their full names, and how many values are free.

    Attributes:
        known: The model to check data against, unless all that there is to go by is traced.
    """

    model: Any
    names: frozenset[str]
    unknowns: int
    known: Any


class Preparer:
    """Checks series one by one, and works out only once what many of them share.

    Values that are traced cannot be checked; the fit then reports them by its status.
    """

    def __init__(
        self, fixed: Fixed, constraints: SearchSpace | None = None, prior: Prior | None = None
    ) -> None:
        self._fixed: Fixed = fixed if isinstance(fixed, str | Mapping) else tuple(fixed)
        self._constraints, self._prior = constraints or {}, prior
        self._last: tuple[Model | None, Any] = None, None
        self._prepare: Callable[..., tuple[Any, Any, Any]] = verbs.prepare
        self._names: set[frozenset[str]] = set()

    @property
    def held(self) -> frozenset[str]:
        """The full names of the parameters that are held for every series so far."""
        return frozenset.intersection(*self._names)

    def __call__(self, model: Model, y: Any, x: Any) -> Series:
        """The checked model, y and x."""
        given = y, x
        model, y, x = self._prepare(model, y, x)
        if x is not None or model is not self._last[0]:
            self._fixed = naming.by_position(self._fixed, model, *given)
            self._last = (model if x is None else None), self._hold(model, x)
        holding = self._last[1]
        self.check_size(y, holding.unknowns)
        if holding.known is not None and not is_traced(y):
            holding.known.check_fittable(y, x, holding.names)
        self._names.add(holding.names)
        return Series(holding.model, y, x)

    def _hold(self, model: Model, x: Any) -> Holding:
        held, names = model.holding(self._fixed)
        names |= held.inert(names, x)
        known = None if is_traced((model, x)) else model if is_traced(held) else held
        return Holding(held, names, entries.count_free(held.parameters(), names), known)

    def check_size(self, y: np.ndarray, unknowns: int) -> None:
        observed = y.size if is_traced(y) else y.size - np.count_nonzero(np.isnan(y))
        if observed == 0:
            raise ValueError("y has no observed value: every row is missing")
        if unknowns == 0 and not self._fixed:
            raise ValueError("this model declares no parameter to fit; see sf.parameter")
        if unknowns == 0:
            raise ValueError("every parameter is fixed, so there is nothing to fit; use filter")
        if observed <= unknowns:
            raise ValueError(f"y has {observed} observed values, too few for {unknowns} parameters")

    def search(self, model: Model) -> dict[str, Any]:
        """The fixed names, constraints and prior of a job, whose numbers compile nothing anew."""
        rules = by_full_name(model, self._constraints)
        prior = None if self._prior is None else _portable(model, self._prior)
        constraints = {name: _with_arrays(rule) for name, rule in rules.items()}
        return {"fixed": self.held, "constraints": constraints, "prior": prior}

    def record(self, model: Model, y: Any, x: Any) -> dict[str, Any]:
        """The fields in which a fit keeps what it was given."""
        fields = {"y": copied(y), "x": copied(x), "fixed": self.held}
        if is_tracing() and (self._constraints or self._prior):
            # Either may hold values that end with the trace.
            return fields | {"constraints": None if self._constraints else {}}
        return fields | {
            "constraints": by_full_name(model, self._constraints),
            "prior": self._prior,
        }

    def one(
        self, model: Model, y: Any, x: Any, marks: Sequence[Any] = ()
    ) -> tuple[Series, dict[str, Any]]:
        """The checked series on its time axis, and its ``record``."""
        data = verbs.Timed.of(model, y, x)
        more = [data.axis.following(rows, False) for rows in marks]
        with data.axis.explained():
            series = self(model, data.y, data.x, *more)
        return series, self.record(series.model, data.y, data.x)

    def batch(
        self, models: Any, ys: Any, x: Any, marks: Sequence[Any] | None = None
    ) -> tuple[Batch, dict[str, Any]]:
        """The checked batch, and its ``record``."""
        self._prepare, rows = verbs.for_batch(models, ys, x)
        try:
            batch = Batch.of(self, models, rows, x, marks)
        finally:
            self._prepare = verbs.prepare
        whole = copied(ys) if type(ys) is np.ndarray else None
        return batch, self.record(batch.first.model, None, None) | {
            "y": [copied(data.y) for data in batch.timed] if whole is None else list(whole),
            "x": None if x is None else [copied(data.x) for data in batch.timed],
            "errors": batch.errors,
            "names": names_of(ys),
        }


def by_full_name(model: Model, constraints: SearchSpace | None) -> SearchSpace:
    for name, rule in (constraints or {}).items():
        if not (isinstance(rule, Constraint) or callable(rule)):
            raise TypeError(
                f"the constraint on {name} must be one of sf.constraints, such as Interval(0, 1), "
                f"but it is {rule!r}"
            )
    return {model.resolve(name): rule for name, rule in (constraints or {}).items()}


def _with_arrays(rule: Any) -> Any:
    # In a user's own constraint a whole number may be a size.
    kinds = (int, float) if isinstance(rule, Constraint) and is_built_in(rule) else (float,)
    return jax.tree.map(lambda a: np.asarray(a, float) if type(a) in kinds else a, rule)


@in_own_precision
def _portable(model: Model, prior: Prior) -> Portable:
    if not callable(prior):
        raise TypeError(f"prior must be a function of the model, but it is {prior!r}")

    def checked(model: Model) -> jax.Array:
        value = jax.numpy.asarray(prior(model), float)
        if value.size != 1:
            raise ValueError(f"prior must give one log density, but its shape is {value.shape}")
        return value.reshape(())

    return Portable(checked, model)
