"""The stages of the search, as a table that one compiled loop works through."""

import enum
import math
from typing import Any, NamedTuple

import numpy as np


class Begin(enum.IntEnum):
    """The events that a stage begins with."""

    NONE = 0
    LAST = 1
    BEST = 2
    CHOSEN = 3
    TRIMMED = 4
    WIDENED = 5
    CLEARED = 6
    CROSSED = 7


class Then(enum.IntEnum):
    """What becomes of a stage's result, besides being the next stage's ``LAST``."""

    NOTHING = 0
    REFERENCE = 1
    COMPETE = 2
    EXAMINE = 3
    PATH = 4
    FINISH = 5
    SETTLE = 6
    REPORT = 7


# A stage takes its parameters from one of these, or from the starting values that follow them.
LAST, BEST, CHOSEN, START = range(4)
HELD, ROUGH, CLOSE, EXACT = math.inf, 0.1, 1e-3, 1e-7
SETTLED = 1e-10


class Stage(NamedTuple):
    """One descent.

    Attributes:
        parameters: Where they begin.
        begin: Where the events begin.
        then: What to do with the result.
        tolerance: The deviance within which the parameters count as fitted.
        flags: Whether flags may change.
        breaks: Whether breaks may change.
        surcharge: λ² less the cost of an outlier's value; NaN for the best solution's going rate.
        discount: The share of its price that a break pays.
        flexibility: A factor on the state noise. A stiff smoother exposes runs of outliers.
        share: The share of rows to trim.
        gross: Whether to trim only those of them that are flagged and far beyond the rest.
        suspects: Whether to trim the suspects instead, if they are some but under half the rows.
        unsure: The same, for the rows of a wider component that ordinary noise could explain.
        limit: The most passes of the filter.
    """

    parameters: Any
    begin: Any
    then: Any = Then.NOTHING
    tolerance: Any = HELD
    flags: Any = False
    breaks: Any = False
    surcharge: Any = math.nan
    discount: Any = 1.0
    flexibility: Any = 1.0
    share: Any = 0.3
    gross: Any = False
    suspects: Any = False
    unsure: Any = False
    limit: Any = 200


def _free(parameters: int, begin: Begin, then: Then = Then.COMPETE, **options: Any) -> Stage:
    options = {"tolerance": ROUGH, "flags": True, "breaks": True} | options
    return Stage(parameters, begin, then, **options)


_MERGE = [_free(BEST, Begin.LAST, Then.NOTHING, tolerance=HELD), _free(BEST, Begin.CROSSED)]


def _first_fit() -> list[Stage]:
    """Remove gross outliers, fit to the closest 70% of rows, then let good rows back in.

    If the Gaussian fit to all but the gross outliers leaves suspects, they are the rows to trim.
    """
    return [
        Stage(START, Begin.NONE, Then.REFERENCE),
        Stage(LAST, Begin.NONE, flags=True, surcharge=0.0, limit=8),
        Stage(LAST, Begin.TRIMMED, Then.EXAMINE, 1.0, breaks=True, share=0.2, gross=True, limit=30),
        Stage(LAST, Begin.TRIMMED, tolerance=1.0, suspects=True),
        Stage(LAST, Begin.TRIMMED, tolerance=1.0, suspects=True),
        Stage(LAST, Begin.NONE, Then.REFERENCE),
        _free(LAST, Begin.LAST, surcharge=3.0, breaks=False),
        Stage(BEST, Begin.NONE, Then.REFERENCE),
        _free(BEST, Begin.BEST),
    ]


def _improvements() -> list[Stage]:
    return [
        Stage(BEST, Begin.BEST, flexibility=0.01),
        Stage(BEST, Begin.TRIMMED, flexibility=0.01),
        Stage(BEST, Begin.TRIMMED, flexibility=0.01),
        Stage(BEST, Begin.LAST, tolerance=1.0),
        _free(LAST, Begin.LAST),
        *_MERGE,
        Stage(BEST, Begin.CLEARED, tolerance=ROUGH, breaks=True, discount=0.5),
        _free(LAST, Begin.LAST),
        *_MERGE,
        Stage(BEST, Begin.WIDENED, flags=True),
        *_MERGE,
        Stage(BEST, Begin.NONE, Then.REFERENCE),
    ]


def plan(n_starts: int, n_penalties: int) -> Stage:
    """The whole search: each field is an array with an entry for each stage."""
    stages = [
        *_first_fit(),
        _free(START, Begin.NONE),
        *_MERGE,
        Stage(BEST, Begin.BEST),
        Stage(LAST, Begin.TRIMMED, tolerance=1.0, share=0.45, unsure=True),
        Stage(LAST, Begin.TRIMMED, tolerance=1.0, share=0.45, unsure=True),
        _free(LAST, Begin.LAST),
        *_MERGE,
        Stage(BEST, Begin.NONE, Then.REFERENCE),
        *_improvements(),
        *(_free(START + i, Begin.BEST, limit=30) for i in range(1, n_starts)),
        *[_free(BEST, Begin.BEST, Then.PATH, tolerance=CLOSE, limit=1000)] * n_penalties,
        _free(CHOSEN, Begin.CHOSEN, Then.FINISH, tolerance=EXACT, limit=1000),
        Stage(CHOSEN, Begin.CHOSEN, Then.SETTLE, SETTLED, limit=50),
        Stage(CHOSEN, Begin.CHOSEN, Then.REPORT),
    ]
    return Stage(*map(np.array, zip(*stages, strict=True)))
