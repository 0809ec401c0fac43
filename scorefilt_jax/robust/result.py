"""What every robust estimator returns."""

from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core.arrays import missing_rows
from scorefilt_jax._core.status import Status
from scorefilt_jax._host.batch import member, take
from scorefilt_jax._host.labels import Labels
from scorefilt_jax._host.summary import Summary, entry_names
from scorefilt_jax._host.verbs import with_labels
from scorefilt_jax.kalman.model import StateSpaceModel
from scorefilt_jax.robust.doubts import Doubt

LISTED_ROWS = 12


class Path(eqx.Module):
    """The fit at each value of λ. Every field but ``selected`` has a leading axis of values.

    Attributes:
        penalty: λ.
        criterion: The value that selection minimises.
        log_likelihood: That of the rows that are not flagged.
        n_outliers: The number of flagged rows.
        n_breaks: The number of rows with a break.
        converged: Whether this fit converged.
        parameters: The model's parameters, by name.
        outliers: The flags, a row of n for each λ.
        selected: The position of the fit that was returned.
        iterations: The passes that the published method took.
    """

    penalty: Any
    criterion: Any
    log_likelihood: Any
    n_outliers: Any
    n_breaks: Any
    converged: Any
    parameters: dict[str, Any]
    outliers: Any
    selected: Any
    iterations: Any = None


class RobustFit(eqx.Module):
    """A robust fit to n rows of p series, with m states.

    Attributes:
        model: The model with its fitted parameters.
        outliers: (n,), whether each row is flagged, and so left out of the fit.
        shifts: Shaped like y: y less ``fitted`` where flagged and observed, and otherwise zero.
        breaks: (n,), whether the state breaks between the previous row and this one.
        state_shifts: (n, m), the estimated size of each break.
        fitted: Shaped like y, the smoothed signal.
        fitted_covariance: (n, p, p), its covariance, without observation noise.
        smoothed: (n, m), the smoothed state.
        covariance: (n, m, m), its covariance.
        log_likelihood: That of the rows that are not flagged, given the breaks.
        status: Why the search stopped, as a ``Status``.
        method: The name of the estimator.
        penalty: The λ of this fit, or NaN if the estimator has none.
        path: The fits at all values of λ, if it has any.
        reference: (n,), the default estimator's c: flagging a row costs λ² + c.
        break_covariance: (n, m, m), what its breaks add to the state noise.
        y: The data, as given.
        x: The inputs, as given.
        doubt: Why a converged fit of the default estimator may be wrong, as a ``Doubt``; 0 if
            nothing suggests so.
    """

    model: Any
    outliers: Any
    shifts: Any = eqx.field(metadata={"like_data": True})
    breaks: Any = None
    state_shifts: Any = None
    fitted: Any = eqx.field(default=None, metadata={"like_data": True})
    fitted_covariance: Any = None
    smoothed: Any = None
    covariance: Any = None
    log_likelihood: Any = None
    status: Any = None
    method: str = eqx.field(default="penalised", static=True)
    penalty: Any = np.nan
    path: Path | None = None
    reference: Any = None
    break_covariance: Any = None
    y: Any = None
    x: Any = None
    doubt: Any = Doubt.NONE

    @property
    def converged(self) -> Any:
        """Whether no change of parameters, flags or breaks improves the fit."""
        return self.status == Status.CONVERGED

    @property
    def message(self) -> str:
        """In words, how the fit ended."""
        return _in_words(self.status, self.doubt)

    def __repr__(self) -> str:
        if isinstance(self.status, jax.core.Tracer) or np.ndim(self.status):
            return "<RobustFit>"
        found = f"{np.sum(self.outliers)} outliers, {np.sum(self.breaks)} breaks"
        return f"<RobustFit of {self.model.describe()}; {self.message}; {found}>"

    def summary(self) -> Summary:
        """The estimates and the rows singled out, for a terminal or a notebook."""
        observed = np.sum(~missing_rows(np.asarray(self.y, dtype=float)))
        facts = [
            ("Status", self.message if self.converged else f"NOT CONVERGED: {self.message}"),
            ("Observations", str(observed)),
            ("Outliers", _listing(self.outliers)),
            ("Breaks", _listing(self.breaks)),
            ("Log-likelihood", f"{self.log_likelihood:.3f} (rows that are not flagged)"),
        ]
        if np.isfinite(self.penalty):
            facts.append(("Penalty", f"{self.penalty:.3f}"))
        rows = [
            [label, f"{value:.7g}"]
            for name, values in self.model.parameters().items()
            for label, value in zip(entry_names(name, values.shape), np.ravel(values), strict=True)
        ]
        title = f"{self.model.describe()}, {self.method} estimator"
        return Summary.build(title, facts, ["parameter", "estimate"], rows)


def _in_words(status: Any, doubt: Any) -> str:
    ending = Status(int(status)).message
    return f"{ending}, but {Doubt(int(doubt)).message}" if doubt else ending


def _listing(flags: Any) -> str:
    """How many rows are marked, and the first few: by label if they have labels."""
    places = np.flatnonzero(np.asarray(flags))
    if not len(places):
        return "none"
    labelled = hasattr(flags, "index")
    names = flags.index[places[:LISTED_ROWS]].astype(str) if labelled else places[:LISTED_ROWS]
    listed = ", ".join(map(str, names)) + (", ..." if len(places) > LISTED_ROWS else "")
    return f"{len(places)}, at {listed}" + ("" if labelled else " (rows count from 0)")


def shifts_of(y: Array, fitted: Array, outliers: Array) -> Array:
    flagged = outliers.reshape(-1, *(1,) * (y.ndim - 1))
    return jnp.where(flagged & ~jnp.isnan(y), y - fitted, 0.0)


def assemble(
    model: StateSpaceModel, y: Array, x: Any, outliers: Array, status: Any, **fields: Any
) -> RobustFit:
    """The result of an estimator that finds no breaks: smooth with ``outliers`` left out."""
    result = model.smooth(jnp.where(outliers.reshape(-1, *(1,) * (y.ndim - 1)), jnp.nan, y), x)
    return RobustFit(
        model=model,
        outliers=outliers,
        shifts=shifts_of(y, result.fitted, outliers),
        breaks=jnp.zeros_like(outliers),
        state_shifts=jnp.zeros_like(result.smoothed),
        fitted=result.fitted,
        fitted_covariance=result.fitted_covariance,
        smoothed=result.smoothed,
        covariance=result.covariance,
        log_likelihood=result.log_likelihood,
        status=jnp.asarray(status),
        doubt=jnp.int32(Doubt.NONE),
        **fields,
    )


_PER_ROW = (
    *("outliers", "shifts", "breaks", "state_shifts", "fitted", "fitted_covariance"),
    *("smoothed", "covariance", "reference", "break_covariance"),
)


def _per_row(fit: RobustFit) -> dict[str, Any]:
    return {name: getattr(fit, name) for name in _PER_ROW if getattr(fit, name) is not None}


@dataclass(frozen=True, eq=False, repr=False)
class RobustFits:
    """Many robust fits. Each field of ``RobustFit`` is here with a leading axis of series, and
    NaN or false past the end of a series; ``fits[i]`` is the fit of one.

    Attributes:
        errors: Why each series with status ``BAD_DATA`` was refused, by position.
    """

    stacked: RobustFit
    lengths: np.ndarray
    y: list[Any]
    x: list[Any] | None
    errors: dict[int, str]

    def __post_init__(self) -> None:
        self.stacked.status[list(self.errors)] = Status.BAD_DATA
        beyond = np.arange(self.stacked.outliers.shape[1]) >= self.lengths[:, None]
        for rows in _per_row(self.stacked).values():
            rows[beyond] = False if rows.dtype == bool else np.nan

    def __getattr__(self, name: str) -> Any:
        if name != "converged" and name not in RobustFit.__dataclass_fields__:
            raise AttributeError(f"a batch of fits has no {name!r}; fits[i] is a single fit")
        return getattr(self.stacked, name)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> RobustFit:
        index = range(len(self))[index]
        fit, n = member(self.stacked, index), len(self.y[index])
        fit = replace(
            fit,
            model=take(self.stacked.model, index),
            path=fit.path and replace(fit.path, outliers=fit.path.outliers[:, :n]),
            **{name: rows[:n] for name, rows in _per_row(fit).items()},
        )
        return as_given(fit, self.y[index], None if self.x is None else self.x[index])

    def message(self, index: int) -> str:
        """In words, how the fit of one series ended."""
        return self.errors.get(index) or _in_words(self.status[index], self.doubt[index])

    def __repr__(self) -> str:
        return f"<{len(self)} robust fits; {np.sum(self.converged)} converged>"


def first_of(fits: RobustFit) -> RobustFit:
    """The fit in a stack of one."""
    return replace(member(fits, 0), model=take(fits.model, 0))


def as_given(fit: RobustFit, y: Any, x: Any) -> RobustFit:
    """A finished fit as NumPy arrays, with the caller's data and the labels of a pandas input."""
    fit = replace(jax.device_get(replace(fit, y=None, x=None)), model=fit.model)
    fit = replace(fit, log_likelihood=float(fit.log_likelihood), penalty=float(fit.penalty))
    fit = replace(fit, status=Status(int(fit.status)), doubt=Doubt(int(fit.doubt)))
    return replace(with_labels(fit, Labels.of(y)), y=y, x=x)
