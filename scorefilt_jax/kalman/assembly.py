"""Components side by side, as one system."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from scorefilt_jax._core.arrays import as_parameter
from scorefilt_jax._core.linalg import matmul
from scorefilt_jax._core.protocol import Inputs
from scorefilt_jax.kalman.components import (
    Block,
    Component,
    Layout,
    Level,
    Setting,
    Trend,
    diagonal_matrix,
)
from scorefilt_jax.kalman.results import effect_name
from scorefilt_jax.kalman.seasons import Season
from scorefilt_jax.kalman.structure import MOST_STATES, Structure, View
from scorefilt_jax.kalman.system import System

# Up to this many states, full matrices take no longer than their structure.
FEW_STATES = 4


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


def n_regressors_in(x: Inputs) -> int:
    return 0 if x is None else math.prod(np.shape(x)[1:])


def _side_by_side(blocks: Sequence[ArrayLike]) -> ArrayLike:
    """Constants stay on the host, so that they take no part in a derivative."""
    arrays = np if all(isinstance(block, np.ndarray) for block in blocks) else jnp
    edges = np.cumsum([0, *(np.shape(block)[1] for block in blocks)])
    margins = zip(edges[:-1], edges[-1] - edges[1:], strict=True)
    pairs = zip(blocks, margins, strict=True)
    return arrays.concatenate([arrays.pad(block, ((0, 0), sides)) for block, sides in pairs])


def _centred(parts: Parts, diffuse: ArrayLike, x: Array) -> ArrayLike:
    """The same unknown start, with each effect measured from the first row of its regressor.

    A regressor that is far from zero would otherwise look like the level to many digits.
    """
    views = parts.views(x.shape[1])
    level = [
        name if isinstance(part, Level) else "level"
        for name, part in parts.components.items()
        if isinstance(part, Level | Trend)
    ]
    if not level:
        return diffuse
    effects = [views[effect_name(f"x[{j}]")].states[0] for j in range(x.shape[1])]
    columns, row = np.asarray(diffuse), np.arange(np.shape(diffuse)[0]) == views[level[0]].states[0]
    shift = matmul(jax.lax.stop_gradient(as_parameter(x[0])), as_parameter(columns[effects]))
    return as_parameter(columns) - jnp.where(row[:, None], shift, 0.0)


def assembled(parts: Parts, values: dict[str, Array], x: Array | None) -> System:
    """The system of these components, at values as ``in_full`` gives them."""
    layouts, structure = parts.layouts(n_regressors_in(x)), parts.structure(n_regressors_in(x))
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
    diffuse = _side_by_side([layout.diffuse for layout in layouts] * parts.copies)
    system = System(
        _side_by_side([block.transition for block in blocks]),
        _side_by_side([block.noise for block in blocks]),
        observation,
        diagonal_matrix(noise),
        observation_offset=values.get("mean"),
        initial_covariance=_side_by_side(spreads),
        diffuse=diffuse if x is None else _centred(parts, diffuse, x),
        varying=() if x is None else "observation",
    )
    if structure.size <= FEW_STATES:
        structure = structure.forgetting(frozenset({"transition"}))
    return system.changed(structure=structure)
