"""The components that recur: a season of known period, and a cycle whose period is estimated."""

import dataclasses
import math
import numbers
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from scorefilt_jax._core.arrays import as_parameter, is_traced
from scorefilt_jax._core.constraints import Constraint, Interval, Positive
from scorefilt_jax._core.model import parameter
from scorefilt_jax._core.module import Converted
from scorefilt_jax.kalman.clues import Clues, autocorrelations
from scorefilt_jax.kalman.components import (
    VARIANCE,
    Block,
    Component,
    Grid,
    Layout,
    Setting,
    Values,
    shaped,
    shares,
)
from scorefilt_jax.kalman.structure import MOST_STATES, Form, View

# A cycle is searched from this many peaks of the spectrum, and from as many periods spread evenly.
PEAKS, SPREAD_PERIODS = 3, 4
# Peaks are looked for among this many periods, at the sharpness of a cycle with this damping.
CANDIDATES, SHARPNESS, LAGS = 160, 0.97, 128


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


class Season(Component):
    """A pattern that repeats and slowly changes. It averages zero, and its start is unknown.

    By dummies, the state is the last ``period - 1`` effects, newest first::

        season[t] = -(season[t-1] + ... + season[t-period+1]) + N(0, variance)

    By harmonics, it is a sum of waves with 1, 2, ... cycles in a period. Each has two states, which
    turn through its angle at every row and take noise of this one variance.

    Args:
        period: The rows in a cycle, at least 2. It need not be whole.
        harmonics: How many, up to ``period / 2``. Few make a smooth pattern, and a fast model. By
            default a whole period has dummies, and any other has all its harmonics.
        variance: Fix it at 0 for a pattern that never changes.
    """

    period: float = eqx.field(static=True)
    harmonics: int | None = eqx.field(static=True)
    variance: Converted = parameter(VARIANCE)

    USUAL_NAME: ClassVar[str] = "season"

    def __init__(
        self,
        period: float,
        harmonics: int | None = None,
        variance: ArrayLike = 0.1,
        *,
        name: str | None = None,
    ) -> None:
        if not _is_number(period) or period < 2:
            raise ValueError(f"a season's period must be a number of rows from 2, not {period!r}")
        most = int(period // 2)
        if harmonics is not None and not (
            _is_number(harmonics) and harmonics in range(1, most + 1)
        ):
            raise ValueError(
                f"harmonics must be a whole number from 1 to {most}, half the period, "
                f"not {harmonics!r}"
            )
        self.period = int(period) if period == int(period) else float(period)
        harmonics = most if harmonics is None and period != int(period) else harmonics
        self.harmonics = None if harmonics is None else int(harmonics)
        self.variance, self.name = variance, name
        if self.size > MOST_STATES:
            raise ValueError(
                f"this season has {self.size:,} states, and the limit is {MOST_STATES:,}; give it "
                "a few harmonics, as Season(period, harmonics=5)"
            )

    @property
    def size(self) -> int:
        """The wave of period 2 needs only one state."""
        if self.harmonics is None:
            return int(self.period) - 1
        return 2 * self.harmonics - (2 * self.harmonics == self.period)

    def frequencies(self) -> np.ndarray:
        """In cycles a row, one for each state of the harmonics; rounded, so that they compare."""
        return np.round((np.arange(self.size) // 2 + 1) / self.period, 12)

    def _own(self, setting: Setting) -> np.ndarray:
        return ~np.isin(self.frequencies(), list(setting.taken))

    def _waves(self, rows: np.ndarray, setting: Setting) -> np.ndarray:
        places = np.flatnonzero(self._own(setting))
        turns = np.outer(rows, places // 2 + 1) / self.period - places % 2 / 4
        return np.cos(2 * np.pi * turns)

    def layout(self, setting: Setting) -> Layout:
        size, own = self.size, self._own(setting)
        if self.harmonics is None:
            diffuse = np.eye(size) if own.all() else self._waves(-np.arange(size), setting)
            return Layout(shaped(Form.TOP_ROW, size, (0,), (0,), ()), diffuse, {"": View((0,))})
        every, blocks = (
            tuple(range(size)),
            ((Form.PAIRS, size - size % 2), (Form.DIAGONAL, size % 2)),
        )
        structure = dataclasses.replace(
            shaped(Form.PAIRS, size, every, every, ()),
            blocks=tuple(block for block in blocks if block[1]),
            factored=True,
        )
        return Layout(structure, np.eye(size)[:, own], {"": View(every, True)})

    def block(self, values: Values, x: Array | None) -> Block:
        size = self.size
        if self.harmonics is None:
            transition, first = np.eye(size, k=-1), np.eye(size)[0]
            transition[0] = -1.0
            return Block(transition, values["variance"] * as_parameter(np.diag(first)), first)
        firsts = np.arange(size) % 2 == 0
        angles = 2 * np.pi * (np.arange(size) // 2 + 1) / self.period
        across = np.diag((np.sin(angles) * firsts)[:-1], 1)
        transition = np.diag(np.cos(angles)) + across - across.T
        return Block(transition, values["variance"] * as_parameter(np.eye(size)), 1.0 * firsts)

    def starts(self, clues: Clues) -> dict[str, Array]:
        # The noise of every harmonic adds up over a period, where that of dummies cancels.
        weight = 1 if self.harmonics is None else self.period * self.harmonics / 2
        return {"variance": shares("season", clues) / weight}

    def spectrum(self, values: Values, grid: Grid) -> Array:
        if self.harmonics is None:
            # Summed over a period, it is white noise.
            whole = Grid(self.period * grid.angles, grid.n / self.period).walk()
            return values["variance"] * whole * as_parameter(4 * np.sin(grid.angles / 2) ** 2)
        centres = 2 * np.pi * np.arange(1, self.harmonics + 1) / self.period
        return values["variance"] * jnp.sum(grid.walk(np.append(centres, -centres)), axis=0) / 2

    def faintest(self, n: Array) -> dict[str, ArrayLike]:
        return {"variance": (self.period / n) ** 2 / 4 if self.harmonics is None else 2 / n**2}

    def pattern(self, rows: np.ndarray, x: np.ndarray | None, setting: Setting) -> np.ndarray:
        return self._waves(rows, setting)

    def describe(self) -> str:
        waves = f" in {self.harmonics} harmonic{'s' * (self.harmonics != 1)}"
        return f"season of {self.period:g}" + ("" if self.harmonics is None else waves)


class Cycle(Component):
    """A damped wave that noise keeps going, such as a business cycle.

    Its two states turn through the angle 2π / period at every row, shrink by ``damping``, and
    take noise of one ``variance``. The first is seen. A fit searches from several periods.

    Args:
        period: In rows, above 2.
        damping: From 0 to 1.
        variance: That of the noise. The cycle's own is variance / (1 - damping²).
        shortest: The least period that a fit may find.
        longest: The greatest; by default, the length of the series.
        diffuse: Whether its start is unknown, as in statsmodels, rather than stationary. Only then
            may the damping be 1. Fix the damping and bound the period of such a cycle, since its
            likelihood grows without limit as the start stops mattering.
    """

    period: Converted = parameter(Positive(2.0), default=20.0)
    damping: Converted = parameter(Interval(closed=True), default=0.9)
    variance: Converted = parameter(VARIANCE, default=0.1)
    shortest: float = eqx.field(default=2.0, static=True, kw_only=True)
    longest: float | None = eqx.field(default=None, static=True, kw_only=True)
    diffuse: bool = eqx.field(default=False, static=True, kw_only=True)

    USUAL_NAME: ClassVar[str] = "cycle"

    def __check_init__(self) -> None:
        longest = math.inf if self.longest is None else self.longest
        if not (_is_number(self.shortest) and 2 <= self.shortest < longest):
            raise ValueError(
                "a cycle needs 2 <= shortest < longest, but they are "
                f"{self.shortest!r} and {self.longest!r}"
            )
        if not (self.diffuse or is_traced(self.damping)) and np.asarray(self.damping) == 1:
            raise ValueError("a cycle with damping 1 has no stationary start; pass diffuse=True")

    def layout(self, setting: Setting) -> Layout:
        structure = shaped(Form.PAIRS, 2, (0,), (0, 1), ())
        structure = dataclasses.replace(structure, moving=(0, 1), factored=self.diffuse)
        return Layout(structure, np.eye(2, 2 * self.diffuse), {"": View((0,))})

    def block(self, values: Values, x: Array | None) -> Block:
        angle, damping = 2 * np.pi / values["period"], values["damping"]
        identity, turn = as_parameter(np.eye(2)), as_parameter([[0, 1], [-1, 0]])
        transition = damping * (jnp.cos(angle) * identity + jnp.sin(angle) * turn)
        noise = values["variance"] * identity
        return Block(
            transition, noise, np.eye(2)[0], None if self.diffuse else noise / (1 - damping**2)
        )

    def spectrum(self, values: Values, grid: Grid) -> Array:
        centres = 2 * np.pi / values["period"] * as_parameter([1, -1])
        return values["variance"] * jnp.mean(grid.walk(centres, values["damping"]), axis=0)

    def _longest(self, clues: Clues) -> ArrayLike:
        return (
            jnp.maximum(clues.n_rows, 2 * self.shortest) if self.longest is None else self.longest
        )

    def search_space(self, clues: Clues) -> dict[str, Constraint]:
        return self.constraints() | {"period": Interval(self.shortest, self._longest(clues))}

    def starts(self, clues: Clues) -> dict[str, Array]:
        """Its own period, the peaks of the spectrum, and periods spread over the range."""
        longest, dtype = self._longest(clues), clues.variance.dtype

        def between(places: np.ndarray) -> Array:
            return self.shortest * jnp.power(longest / self.shortest, as_parameter(places))

        periods = between((np.arange(CANDIDATES) + 0.5) / CANDIDATES)
        lags = jnp.arange(1, LAGS + 1, dtype=dtype)
        waves = SHARPNESS**lags * jnp.cos(2 * np.pi * lags / periods[:, None])
        power = waves @ autocorrelations(clues.whitened, LAGS)[1:]
        is_peak = (power >= jnp.roll(power, 1)) & (power >= jnp.roll(power, -1))
        peaks = periods[jax.lax.top_k(jnp.where(is_peak, power, power - 10), PEAKS)[1]]
        spread = between(np.linspace(0.25, 0.8, SPREAD_PERIODS))
        damping = as_parameter([0.95] * PEAKS + [0.9] + [0.85] * SPREAD_PERIODS)
        periods = jnp.concatenate([peaks, self.period[None], spread])
        return {
            "period": periods,
            "damping": damping,
            "variance": 0 * damping + clues.variance / 20,
        }
