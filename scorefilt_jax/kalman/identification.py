"""Whether the observed rows settle the unknown start of every component."""

import numpy as np

from scorefilt_jax.kalman.assembly import Parts, n_regressors_in
from scorefilt_jax.kalman.components import (
    Level,
    Regressors,
    Trend,
)
from scorefilt_jax.kalman.seasons import Season


def check_identified(parts: Parts, rows: np.ndarray, x: np.ndarray | None) -> None:
    """Raise ``ValueError`` if two sets of initial states give these rows the same signal."""
    has_level = bool(parts.of_kind(Level, Trend))
    x = x - x[0] if has_level and x is not None else x
    pairs = zip(parts.components.values(), parts.settings(n_regressors_in(x)), strict=True)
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
        hint = "; the level is the constant, so x needs none (or a Regression, intercept=False)"
        hint *= has_level and not norms[redundant.argmax()]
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
