"""Where the matrices of a system are zero or constant, which makes a step cost m², not m³."""

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core.linalg import diagonal, matmul, product, semidefinite_factor

States = tuple[int, ...]
MOST_STATES = 1500


class Form(enum.Enum):
    """That of a block on the diagonal of the transition."""

    DIAGONAL = enum.auto()
    PAIRS = enum.auto()  # 2 by 2 blocks
    TOP_ROW = enum.auto()  # one row, with ones below the diagonal
    FIRST_COLUMN = enum.auto()  # its transpose
    FULL = enum.auto()


def _runs(states: States) -> Iterator[slice]:
    for _, run in itertools.groupby(enumerate(states), lambda pair: pair[1] - pair[0]):
        places = [state for _, state in run]
        yield slice(places[0], places[-1] + 1)


def rows_of(matrix: Array, states: States) -> Array:
    """``matrix[states]`` with no gather, which a fast loop cannot hold."""
    return jnp.concatenate([matrix[run] for run in _runs(states)] or [matrix[:0]])


def corner(matrix: Array, states: States) -> Array:
    return rows_of(rows_of(matrix, states).T, states).T


def spread_rows(rows: Array, states: States, size: int) -> Array:
    """The inverse of ``rows_of``, with zeros for the other states."""
    whole = jax.ShapeDtypeStruct((size, *rows.shape[1:]), rows.dtype)
    return jax.linear_transpose(lambda matrix: rows_of(matrix, states), whole)(rows)[0]


class View(NamedTuple):
    """Some states; or, if ``observed``, their part of the signal."""

    states: States
    observed: bool = False

    def of(self, columns: Array, observation: Array) -> Array:
        rows = rows_of(columns, self.states)
        return product(rows_of(observation.T, self.states).T, rows) if self.observed else rows


@dataclasses.dataclass(frozen=True)
class Structure:
    """What holds of a system whatever its parameters and inputs.

    Attributes:
        blocks: The form and size of each block of the transition.
        moving: The columns of the transition that depend on parameters or inputs.
        seen: The columns of the observation matrix that are not zero.
        loaded: Those of them that depend on parameters or inputs.
        noisy: The states with a noise of their own.
        coupled: Groups of states whose noises are correlated.
        breakable: The states that a break may shift.
        factored: Whether the first rows may settle the start so poorly that a filter needs a
            ``FactoredState``.
    """

    blocks: tuple[tuple[Form, int], ...]
    moving: States
    seen: States
    loaded: States
    noisy: States
    coupled: tuple[States, ...]
    breakable: States
    factored: bool = False

    @classmethod
    def dense(cls, size: int) -> Self:
        every = tuple(range(size))
        return cls(((Form.FULL, size),), every, every, every, (), (every,), every)

    @classmethod
    def joined(cls, parts: Sequence["Structure"]) -> Self:
        """That of the systems side by side."""
        firsts = np.cumsum([0, *(part.size for part in parts[:-1])]).tolist()
        placed = list(zip(parts, firsts, strict=True))
        blocks: list[tuple[Form, int]] = []
        for form, size in (block for part in parts for block in part.blocks):
            merges = blocks and blocks[-1][0] == form and form in (Form.DIAGONAL, Form.PAIRS)
            blocks.append((form, size + blocks.pop()[1] if merges else size))

        def states(name: str) -> States:
            return tuple(first + i for part, first in placed for i in getattr(part, name))

        groups = (tuple(first + i for i in g) for part, first in placed for g in part.coupled)
        return cls(
            tuple(blocks),
            coupled=tuple(groups),
            **{name: states(name) for name in ("moving", "seen", "loaded", "noisy", "breakable")},
            factored=any(part.factored for part in parts),
        )

    @property
    def size(self) -> int:
        return sum(size for _, size in self.blocks)

    @property
    def is_dense(self) -> bool:
        return self.blocks == ((Form.FULL, self.size),)

    @property
    def signal(self) -> View:
        return View(self.seen, True)

    def forgetting(self, names: frozenset[str]) -> Self:
        """For a system in which these matrices were replaced by any others."""
        dense, fields = self.dense(self.size), [f for n in names for f in _DESCRIBED.get(n, ())]
        return dataclasses.replace(self, **{field: getattr(dense, field) for field in fields})

    def move(self, transition: Array, columns: Array, back: bool = False) -> Array:
        """``transition @ columns``; or, ``back``, the same with its transpose."""
        moved, first = [], 0
        for form, size in self.blocks:
            span, first = slice(first, first + size), first + size
            block = transition[span, span].T if back else transition[span, span]
            form = _TRANSPOSED.get(form, form) if back else form
            moved.append(_times(form, block, columns[span]))
        return jnp.concatenate(moved)

    def observe(self, observation: Array, columns: Array) -> Array:
        """``observation @ columns``."""
        return self.signal.of(columns, observation)

    @property
    def shaken(self) -> States:
        """The states that take noise."""
        return tuple(sorted(itertools.chain(self.noisy, *self.coupled)))

    def shocks(self, noise: Array, normals: Array) -> Array:
        """A draw (m,) with this covariance, from a standard normal for each state ``shaken``."""
        normals, variances = spread_rows(normals, self.shaken, self.size), diagonal(noise)
        is_alone = np.isin(np.arange(self.size), self.noisy) & (variances != 0)
        drawn = jnp.where(is_alone, jnp.sqrt(jnp.where(is_alone, variances, 1.0)) * normals, 0.0)
        for group in self.coupled:
            part = matmul(semidefinite_factor(corner(noise, group)), rows_of(normals, group))
            drawn += spread_rows(part, group, self.size)
        return drawn

    def noise_entries(self, matrix: Array) -> Array:
        """Those entries of an (m, m) matrix at which the state noise is not zero."""
        groups = (jnp.ravel(corner(matrix, group)) for group in self.coupled)
        return jnp.concatenate([rows_of(diagonal(matrix), self.noisy), *groups])

    def noise_products(self, columns: Array) -> Array:
        """``noise_entries(columns @ columns.T)``, without the others."""
        parts = [rows_of(columns, group) for group in self.coupled]
        squares = product(rows_of(columns, self.noisy) ** 2, jnp.ones_like(columns[:1]).T)
        return jnp.concatenate([squares[:, 0], *(jnp.ravel(product(p, p.T)) for p in parts)])

    def noise_matrix(self, entries: Array) -> Array:
        """The inverse of ``noise_entries``."""
        whole = jax.ShapeDtypeStruct((self.size, self.size), entries.dtype)
        return jax.linear_transpose(self.noise_entries, whole)(entries)[0]


_DESCRIBED = {
    "transition": ("blocks", "moving"),
    "observation": ("seen", "loaded"),
    "state_covariance": ("noisy", "coupled"),
}
_TRANSPOSED = {Form.TOP_ROW: Form.FIRST_COLUMN, Form.FIRST_COLUMN: Form.TOP_ROW}


def _times(form: Form, block: Array, columns: Array) -> Array:
    match form:
        case Form.DIAGONAL:
            return diagonal(block)[:, None] * columns
        case Form.PAIRS:
            count = len(block) // 2
            pairs = columns.reshape(count, 2, columns.shape[1])
            across = diagonal(block.reshape(len(block), count, 2)[..., ::-1].reshape(block.shape))
            swapped = pairs[:, ::-1].reshape(columns.shape)
            return diagonal(block)[:, None] * columns + across[:, None] * swapped
        case Form.TOP_ROW:
            return jnp.concatenate([product(block[:1], columns), columns[:-1]])
        case Form.FIRST_COLUMN:
            return block[:, :1] * columns[:1] + jnp.pad(columns[1:], ((0, 1), (0, 0)))
    return product(block, columns)
