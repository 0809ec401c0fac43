"""Models whose signal is a sum of components."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import Array
from jax.typing import ArrayLike

from scorefilt_jax._core.arrays import as_parameter
from scorefilt_jax._core.constraints import FoldedVariance, Real
from scorefilt_jax._core.model import SearchSpace, is_built_in
from scorefilt_jax._core.protocol import Inputs
from scorefilt_jax.kalman.arma import ARMA
from scorefilt_jax.kalman.clues import Clues, location_and_spread
from scorefilt_jax.kalman.components import (
    Block,
    Component,
    Grid,
    Layout,
    Level,
    Regressors,
    Setting,
    Trend,
    diagonal_matrix,
    effect_name,
    shares,
)
from scorefilt_jax.kalman.model import StateSpaceModel, as_columns
from scorefilt_jax.kalman.seasons import Cycle, Season
from scorefilt_jax.kalman.structure import MOST_STATES, Structure, View
from scorefilt_jax.kalman.system import System

# Up to this many states, full matrices take no longer than their structure.
FEW_STATES = 4
# The rows times the states: the passes keep a few numbers for each.
MOST_ENTRIES = 10**8
# A variance goes by its square root up to this many times the least that the data reveal, but no
# further than this share of the data's. Anything within a factor of five serves as well.
ABOVE_FAINTEST, FOLD_SHARE = 30.0, 0.05
MOST_FREQUENCIES = 1024
FEW_SEARCHES, MANY_SEARCHES = 2, 10


class Parts(NamedTuple):
    """The components of one series by name, and how many ``copies`` of their states there are.

    Several series have a copy each, or all observe one.
    """

    components: dict[str, Component]
    copies: int = 1
    n_series: int = 1

    def of_kind(self, *kinds: type[Component]) -> list[Component]:
        return [part for part in self.components.values() if isinstance(part, kinds)]

    def settings(self, n_regressors: int) -> list[Setting]:
        seasons = [part for part in self.components.values() if isinstance(part, Season)]

        def taken(part: Component) -> frozenset[float]:
            shorter = [s for s in seasons if isinstance(part, Season) and s.period < part.period]
            return frozenset(f for season in shorter for f in season.frequencies().tolist())

        return [Setting(n_regressors, taken(part)) for part in self.components.values()]

    def layouts(self, n_regressors: int) -> list[Layout]:
        pairs = zip(self.components.values(), self.settings(n_regressors), strict=True)
        return [part.layout(setting) for part, setting in pairs]

    def structure(self, n_regressors: int) -> Structure:
        parts = [layout.structure for layout in self.layouts(n_regressors)]
        if (size := self.copies * sum(part.size for part in parts)) > MOST_STATES:
            raise ValueError(
                f"this model has {size:,} states, and the limit is {MOST_STATES:,}; give long "
                "seasons a few harmonics, and fit separate series with fit_many"
            )
        return Structure.joined(parts * self.copies)

    def views(self, n_regressors: int) -> dict[str, View]:
        layouts, first, views = self.layouts(n_regressors), 0, {}
        firsts = np.arange(self.copies) * sum(layout.structure.size for layout in layouts)
        for name, layout in zip(self.components, layouts, strict=True):
            for key, view in layout.views.items():
                states = np.add.outer(firsts + first, view.states).ravel().tolist()
                views[key or name] = view._replace(states=tuple(states))
            first += layout.structure.size
        return views


class SumOfComponents(StateSpaceModel):
    """y[t] = mean + the sum of the components + N(0, observation_variance)."""

    @abc.abstractmethod
    def parts(self) -> Parts:
        """Only their kinds and options count; their numbers come from ``in_full``."""

    def in_full(self, x: Inputs) -> dict[str, Array]:
        """The parameters, named as in ``Structural``, with a leading axis of copies or series."""
        return {name: value[None] for name, value in self.parameters().items()}

    def from_full(self, starts: dict[str, Array]) -> dict[str, Array]:
        """The inverse of ``in_full``, for values that have a leading axis of starts."""
        return {name: starts[name][:, 0] for name in self.constraints() if name in starts}

    def _regressors(self, x: Inputs) -> Any:
        wanted = bool(self.parts().of_kind(Regressors))
        if not wanted and x is not None:
            raise ValueError(f"{self.describe()} takes no inputs x; see kalman.Regressors")
        if wanted and (x is None or isinstance(x, dict) or x.ndim > 2):
            raise ValueError(
                f"{self.describe()} needs x: an array with a column for each regressor"
            )
        return None if x is None else as_columns(x)

    def prepare(self, y: Any, x: Any = None) -> tuple[Self, Any, Any]:
        self._regressors(x)
        prepared = super().prepare(y, x)
        if len(y) > MOST_ENTRIES / MOST_STATES and len(y) * self.state_size(x) > MOST_ENTRIES:
            raise ValueError(
                f"{len(y):,} rows of {self.state_size(x):,} states are past the limit of "
                f"{MOST_ENTRIES:,} for their product; use fewer rows, or fewer harmonics"
            )
        return prepared

    def system(self, x: Any = None) -> System:
        return assembled(self.parts(), self.in_full(x), self._regressors(x))

    def ignores_origin(self) -> bool:
        parts = self.parts()
        return bool(parts.of_kind(Level, Trend)) and parts.copies == parts.n_series

    def break_directions(self, x: Any = None) -> Array:
        """Each component says which of its states may shift."""
        structure = self.parts().structure(_width(x))
        return as_parameter(np.eye(structure.size)[structure.breakable, :, None])

    def views(self, x: Inputs) -> dict[str, View]:
        return self.parts().views(_width(x))

    def effects(self, names: Sequence[str]) -> dict[str, int]:
        views = self.parts().views(len(names))
        named = {name: views.get(effect_name(f"x[{j}]")) for j, name in enumerate(names)}
        return {name: view.states[0] for name, view in named.items() if view}

    @property
    def effects_drift(self) -> bool:
        parts = self.parts().components.values()
        return any(
            isinstance(p, Regressors) and (p.breaks or p.variance is not None) for p in parts
        )

    def periods(self) -> tuple[float, ...]:
        recurring = self.parts().of_kind(Season, Cycle)
        return tuple(part.period if isinstance(part, Season) else math.nan for part in recurring)

    def _clues(self, y: Array, x: Inputs) -> Clues:
        y, x = jax.lax.stop_gradient((y, self._regressors(x)))
        periods = [period for period in self.periods() if not math.isnan(period)]
        wanders = bool(self.parts().of_kind(Level, Trend))
        return Clues(y, x, periods, wanders, "observation_variance" in self.constraints())

    def search_space(self, y: Array, x: Any) -> SearchSpace:
        clues, space = self._clues(as_columns(y)[:, 0], x), super().search_space(y, x)
        for name, part in self.parts().components.items():
            rules = {f"{name}.{key}": rule for key, rule in part.search_space(clues).items()}
            space |= {key: rule for key, rule in rules.items() if key in space}
        return space | ({"mean": Real(*location_and_spread(clues.rest))} if "mean" in space else {})

    def likelihood_space(self, y: Array, x: Inputs) -> SearchSpace:
        """Variances fold at zero, where their maximum often lies."""

        def of_series(clues: Clues) -> dict[str, Array]:
            n = clues.n_rows
            shares: dict[str, ArrayLike] = {"observation_variance": FOLD_SHARE}
            for name, part in self.parts().components.items():
                shares |= {
                    f"{name}.{key}": ABOVE_FAINTEST * s for key, s in part.faintest(n).items()
                }
            return {
                name: (jnp.minimum(share, FOLD_SHARE) * clues.variance)[None]
                for name, share in shares.items()
            }

        scales = self.from_full(self._for_each(of_series, y, x))
        folded = {name: FoldedVariance(scale[0]) for name, scale in scales.items()}
        return self.search_space(y, x) | folded

    def information_terms(self, y: Array, x: Inputs) -> Array | None:
        """Whittle's: half the products of the slopes of the log spectrum, over all frequencies."""
        parts, values = self.parts(), self.in_full(x)
        if parts.n_series > 1 or self.effects_drift or not is_built_in(self):
            return None
        count, n = min(len(y), MOST_FREQUENCIES) // 2 + 1, jnp.sum(~jnp.isnan(y), dtype=y.dtype)
        grid = Grid(np.pi * (np.arange(count) + 0.5) / count, n)
        spectrum = values.get("observation_variance", jnp.zeros(1, y.dtype))
        for name, part in parts.components.items():
            spectrum += part.spectrum(
                {k: values[f"{name}.{k}"][0] for k in part.constraints()}, grid
            )
        terms = jnp.log(spectrum) * jnp.sqrt(n / count / 2)
        if "mean" not in values:
            return terms
        return jnp.append(terms, values["mean"] * jax.lax.stop_gradient(jnp.sqrt(n / spectrum[0])))

    @property
    def n_searches(self) -> int | None:
        """A level and seasons seldom have several maxima. Slopes, periods and roots often do."""
        parts = self.parts()
        is_simple = parts.n_series == 1 and not (
            parts.of_kind(Trend, Cycle, ARMA) or self.effects_drift
        )
        return FEW_SEARCHES if is_simple else MANY_SEARCHES

    def _for_each(
        self, find: Callable[[Clues], dict[str, Array]], y: Array, x: Inputs
    ) -> dict[str, Array]:
        """With a second axis of series; states that several share take the least value."""
        found = jax.vmap(lambda y: find(self._clues(y, x)), 1, 1)(as_columns(y))
        if (parts := self.parts()).copies < parts.n_series:
            found |= {n: v.min(axis=1, keepdims=True) for n, v in found.items() if "." in n}
        return found

    def starts(self, y: Array, x: Any, fixed: frozenset[str]) -> dict[str, Array]:
        parts = self.parts()

        def of_series(clues: Clues) -> dict[str, Array]:
            found = {"observation_variance": shares("noise", clues)} if clues.has_noise else {}
            for name, part in parts.components.items():
                own = part.starts(clues)
                found |= {f"{name}.{key}": own[key] for key in part.constraints()}
                if len(parts.components) == 1 and clues.has_noise:
                    found |= {key: own[key] for key in own.keys() & {"observation_variance"}}
            count = max(map(len, found.values()))
            found["mean"] = location_and_spread(clues.rest)[0][None]
            return {name: values[_cycled(len(values), count)] for name, values in found.items()}

        return self.from_full(self._for_each(of_series, y, x))

    def check_fittable(self, y: np.ndarray, x: Any, fixed: frozenset[str]) -> None:
        super().check_fittable(y, x, fixed)
        parts, seen = self.parts(), ~np.isnan(as_columns(y))
        periods = [period for period in self.periods() if not math.isnan(period)]
        if x is None and (not periods or (seen.all() and len(y) > sum(periods) + 1 > len(periods))):
            return
        for observed in seen.T if parts.copies > 1 else [seen.any(axis=1)]:
            _check_identified(parts, np.flatnonzero(observed), self._regressors(x))


def _width(x: Inputs) -> int:
    return 0 if x is None else math.prod(np.shape(x)[1:])


def _cycled(size: int, count: int) -> np.ndarray:
    """Which of a component's starts goes with each of the model's. Its last one stays last."""
    return np.append(np.arange(count - 1) % max(size - 1, 1), size - 1)


def _side_by_side(blocks: Sequence[ArrayLike]) -> ArrayLike:
    """Constants stay on the host, so that they take no part in a derivative."""
    if all(isinstance(block, np.ndarray) for block in blocks):
        return scipy.linalg.block_diag(*blocks)
    return jax.scipy.linalg.block_diag(*map(as_parameter, blocks))


def assembled(parts: Parts, values: dict[str, Array], x: Array | None) -> System:
    """The system of these components, at values as ``in_full`` gives them."""
    layouts, structure = parts.layouts(_width(x)), parts.structure(_width(x))
    blocks: list[Block] = [
        part.block({key: values[f"{name}.{key}"][copy] for key in part.constraints()}, x)
        for copy in range(parts.copies)
        for name, part in parts.components.items()
    ]
    loadings = [block.loading for block in blocks[: len(layouts)]]
    if x is None:
        copies = np.eye(parts.copies) if parts.copies > 1 else np.ones((parts.n_series, 1))
        observation: ArrayLike = np.kron(copies, np.concatenate(loadings))  # type: ignore[arg-type]
    else:
        rows = [jnp.broadcast_to(as_parameter(a), (len(x), np.shape(a)[-1])) for a in loadings]
        observation = jnp.concatenate(rows, axis=1)[:, None]
    noise = values.get("observation_variance", as_parameter(np.zeros(parts.n_series)))
    spreads = [
        np.zeros(np.shape(b.noise)) if b.initial_covariance is None else b.initial_covariance
        for b in blocks
    ]
    system = System(
        _side_by_side([block.transition for block in blocks]),
        _side_by_side([block.noise for block in blocks]),
        observation,
        diagonal_matrix(noise),
        observation_offset=values.get("mean"),
        initial_covariance=_side_by_side(spreads),
        diffuse=_side_by_side([layout.diffuse for layout in layouts] * parts.copies),
        varying=() if x is None else "observation",
    )
    if structure.size <= FEW_STATES:
        structure = structure.forgetting(frozenset({"transition"}))
    return system.changed(structure=structure)


def _check_identified(parts: Parts, rows: np.ndarray, x: np.ndarray | None) -> None:
    """Raise ``ValueError`` if two sets of initial states give these rows the same signal."""
    pairs = zip(parts.components.values(), parts.settings(_width(x)), strict=True)
    # A regressor comes last, so that it takes the blame.
    paths = [(part, part.pattern(rows, x, setting)) for part, setting in pairs]
    paths.sort(key=lambda pair: (isinstance(pair[0], Regressors), isinstance(pair[0], Season)))
    design = np.concatenate([columns for _, columns in paths], axis=1)
    norms = np.linalg.norm(design, axis=0)
    lengths = np.abs(np.diagonal(np.linalg.qr(design, mode="r")))
    # The passes square this matrix, which halves its digits.
    redundant = lengths <= 10 * np.finfo(design.dtype).eps ** 0.5 * norms[: len(lengths)]
    if not redundant.any():
        return
    owners = [(part, j) for part, columns in paths for j in range(columns.shape[1])]
    part, column = owners[redundant.argmax()]
    if isinstance(part, Regressors):
        has_level = bool(parts.of_kind(Level, Trend))
        hint = "; if x holds a constant, drop it, or give Regression intercept=False" * has_level
        raise ValueError(
            f"on the observed rows, column {column} (counting from 0) of x is zero, or collinear "
            f"with earlier columns and the other components{hint}"
        )
    assert isinstance(part, Season)
    counts = np.bincount(rows % round(part.period), minlength=round(part.period))
    if part.harmonics is None and not counts.all():
        raise ValueError(
            f"season {counts.argmin()} (counting from 0) of {part.period} is never observed, so "
            "the level cannot be told from the seasonal pattern; if the series skips those times, "
            "as trading days skip weekends, count only its own rows in the period"
        )
    raise ValueError(
        f"the observed rows cannot tell the {part.describe()} from the other components; it needs "
        "more rows, or fewer harmonics"
    )


@functools.cache
def skeleton(kind: type[Component], *arguments: float, **options: bool) -> Component:
    """One that stands only for its kind. Building it costs as much as checking a series."""
    return kind(*arguments, **options)  # type: ignore[arg-type]
