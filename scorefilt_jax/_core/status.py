"""How a fit ended. Compiled code returns a code per series; callers turn it into words."""

import enum


class ConvergenceWarning(UserWarning):
    """A fit stopped short of an optimum."""


class Status(enum.IntEnum):
    """Why a fit stopped."""

    CONVERGED = 0
    STEP_LIMIT = 1
    STALLED = 2
    NO_FINITE_START = 3
    BAD_DATA = 4
    DEGENERATE = 5
    UNCERTIFIED = 6
    TOO_MANY_OUTLIERS = 20
    FLAGS_UNSETTLED = 21
    HALF_FLAGGED = 22
    NO_GRID = 23

    @property
    def message(self) -> str:
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "converged",
    Status.STEP_LIMIT: "the likelihood was still rising at the step limit",
    Status.STALLED: "no step improved the likelihood, yet its gradient is not zero",
    Status.NO_FINITE_START: "the likelihood is not finite at any starting value",
    Status.TOO_MANY_OUTLIERS: "about half the rows or more look like outliers, so the good "
    "rows cannot be told from the bad",
    Status.FLAGS_UNSETTLED: "the flags were still changing after the published method's 50 passes",
    Status.HALF_FLAGGED: "every penalty flags half the rows. The published score includes the log "
    "of the forecast variance, so it does this to data in small units, such as metres; rescale "
    "them to errors near 1, or use the default method",
    Status.NO_GRID: "no row lies more than 2 standard deviations from its forecast, so the "
    "published grid of penalties, which starts at 2, is empty; use the classical fit",
    Status.BAD_DATA: "the data cannot be fitted",
    Status.DEGENERATE: "the likelihood has no maximum: it grows without limit as the spread "
    "of some rows shrinks to zero, as it does on a run of identical values",
    Status.UNCERTIFIED: "the search did not end at a filter that can be certified",
}
