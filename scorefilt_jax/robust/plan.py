"""The search as a list of descents: start, descend, follow the path, select.

One compiled loop works through the list, so that the filter is compiled only once.
"""

import enum
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from scorefilt_jax.robust.scales import BOTH, EITHER, JUMPY, OWN, ROWS, STATE, UNCHANGED, Form


class Begin(enum.IntEnum):
    """The events that a descent begins with."""

    NONE = 0
    LAST = 1
    BEST = 2
    CHOSEN = 3
    TRIMMED = 4
    DESPIKED = 5
    WIDENED = 6
    CLEARED = 7
    CROSSED = 8
    ONE_SIDE = 9


class Then(enum.IntEnum):
    """What becomes of a descent's result, besides being the next one's ``LAST``."""

    NOTHING = 0
    COMPETE = 1
    SCREEN = 2
    EXAMINE = 3
    SELECT = 4
    FINISH = 5
    SETTLE = 6
    REPORT = 7
    PERTURB = 8


# A descent takes its parameters from one of these, or from the starting values that follow them.
LAST, BEST, CHOSEN, START = range(4)
HELD, LOOSE, ROUGH, CLOSE, EXACT = math.inf, 1.0, 0.1, 1e-3, 1e-7
# While wild rows may not be flagged yet, the scales take the residuals to have these heavy tails.
WARY_DEGREES = 3.0


class Stage(NamedTuple):
    """One descent.

    Attributes:
        parameters: Where they and the scales begin.
        begin: Where the events begin.
        then: What to do with the result.
        tolerance: The deviance within which the parameters count as fitted.
        flags: Whether flags may change.
        breaks: Whether breaks may change.
        rescale: How to estimate the scales first, from the last descent.
        surcharge: λ² less the cost of an outlier's value; NaN for the going rate.
        discount: The share of its price that a break pays.
        stiffness: A divisor of the state noise.
        share: The share of rows to trim.
        least: The squared distance within which no row is trimmed, as a multiple of λ².
        reach: How far from the first starting values the free parameters may begin.
        limit: The most passes of the filter.
        skips: The stages to pass over after this one, if it has nothing new to try.
    """

    parameters: Any
    begin: Any
    then: Any = Then.NOTHING
    tolerance: Any = HELD
    flags: Any = False
    breaks: Any = False
    rescale: Form = UNCHANGED
    surcharge: Any = math.nan
    discount: Any = 1.0
    stiffness: Any = 1.0
    share: Any = 0.3
    least: Any = 0.0
    reach: Any = math.inf
    limit: Any = 200
    skips: Any = 0

    @property
    def rescales(self) -> Any:
        return self.rescale.degrees != UNCHANGED.degrees


def _free(parameters: int, begin: Begin, then: Then = Then.COMPETE, **options: Any) -> Stage:
    options = {"tolerance": ROUGH, "flags": True, "breaks": True} | options
    return Stage(parameters, begin, then, **options)


def _trimmed(share: float, **options: Any) -> Stage:
    return Stage(LAST, Begin.TRIMMED, tolerance=LOOSE, share=share, **options)


def _if_new(first: Stage, *rest: Stage) -> list[Stage]:
    return [first._replace(skips=len(rest)), *rest]


# Where the loser of a contest is the better in some stretch, the winner takes that stretch over.
_MERGE = _if_new(_free(BEST, Begin.LAST, Then.NOTHING, tolerance=HELD), _free(BEST, Begin.CROSSED))
# Parameters fitted to the rests alone may leave no movement to scale up, so none may be extreme.
_LONE_FLAGS = Stage(BEST, Begin.CLEARED, reach=3.0), Stage(LAST, Begin.DESPIKED)


def _lively(form: Form, opening: tuple[Stage, ...], degrees: ArrayLike) -> list[Stage]:
    early = form._replace(degrees=degrees)
    return [
        *opening,
        *_if_new(
            Stage(LAST, Begin.LAST, tolerance=LOOSE, rescale=early),
            *[_free(LAST, Begin.LAST, Then.NOTHING, rescale=early)] * 2,
            _free(LAST, Begin.LAST, rescale=form),
        ),
    ]


def starts(n_values: int) -> dict[str, list[Stage]]:
    """The starts in their order. Each descends, and competes with the best so far."""
    return {
        # Remove gross outliers, fit to the closest 70% of rows, then let good rows back in.
        "trimmed": [
            Stage(START, Begin.NONE, flags=True, surcharge=0.0, limit=8),
            *[_trimmed(0.3)] * 3,
            _free(LAST, Begin.LAST, surcharge=3.0, breaks=False),
            _free(BEST, Begin.BEST),
        ],
        # If the closest fifth of the rows win few others back, most may be bad.
        "minority": [
            Stage(BEST, Begin.BEST),
            _trimmed(0.6),
            _trimmed(0.8),
            *_if_new(
                _trimmed(0.9, least=1.0, surcharge=2.0, then=Then.SCREEN),
                _free(LAST, Begin.LAST, Then.EXAMINE, surcharge=2.0, breaks=False),
                _free(BEST, Begin.BEST),
            ),
        ],
        # A stiff smoother exposes runs of outliers.
        "stiff": [
            Stage(BEST, Begin.BEST, stiffness=100.0),
            Stage(BEST, Begin.TRIMMED, stiffness=100.0),
            Stage(BEST, Begin.TRIMMED, tolerance=LOOSE),
            _free(LAST, Begin.LAST),
            *_MERGE,
        ],
        # Where many rows share one shift, a trimmed fit follows whichever are more, place by place.
        "one side": [
            Stage(START, Begin.NONE, tolerance=LOOSE),
            Stage(BEST, Begin.ONE_SIDE, tolerance=LOOSE),
            _trimmed(0.3),
            _free(LAST, Begin.LAST),
            *_MERGE,
        ],
        "breaks first": [
            Stage(BEST, Begin.CLEARED, tolerance=ROUGH, breaks=True, discount=0.5),
            _free(LAST, Begin.LAST),
            *_MERGE,
        ],
        "widened": _if_new(Stage(BEST, Begin.WIDENED, flags=True), *_MERGE),
        # A flagged stretch may be a lively one, so only lone flags are kept from the scales.
        "lively": [
            *_LONE_FLAGS,
            *_if_new(
                Stage(LAST, Begin.LAST, rescale=EITHER._replace(degrees=WARY_DEGREES)),
                *_lively(BOTH, _LONE_FLAGS, WARY_DEGREES),
                *_lively(STATE, _LONE_FLAGS, WARY_DEGREES),
                *_lively(ROWS, _LONE_FLAGS, WARY_DEGREES),
            ),
        ],
        # The last starting values put most of the noise in the state.
        "jumpy": _lively(JUMPY, (Stage(START + n_values - 1, Begin.NONE),), JUMPY.degrees),
        "values": [_free(START + i, Begin.BEST, limit=30) for i in range(1, n_values)],
        "rescaled": [
            Stage(BEST, Begin.BEST),
            *_if_new(
                _free(LAST, Begin.LAST, Then.NOTHING, rescale=OWN),
                _free(LAST, Begin.LAST, rescale=OWN),
            ),
        ],
    }


def path(n_penalties: int) -> list[Stage]:
    return [_free(BEST, Begin.BEST, Then.SELECT, tolerance=CLOSE, limit=1000)] * n_penalties


# The selected fit is made exact, and its smoother run at the estimates and a standard error away.
ENDING = [
    _free(CHOSEN, Begin.CHOSEN, Then.FINISH, tolerance=EXACT, limit=1000),
    *(Stage(CHOSEN, Begin.CHOSEN, then) for then in (Then.SETTLE, Then.REPORT, Then.PERTURB)),
]


def table(stages: list[Stage]) -> Stage:
    """Each field as an array with an entry for each stage."""
    return jax.tree.map(lambda *column: np.array(column), *stages)


def plan(n_values: int, n_penalties: int) -> Stage:
    opening = [stage for start in starts(n_values).values() for stage in start]
    return table([*opening, *path(n_penalties), *ENDING])
