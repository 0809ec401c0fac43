"""What a fit returns."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from scorefilt_jax._core.model import SearchSpace
from scorefilt_jax._core.status import Status
from scorefilt_jax._host import verbs
from scorefilt_jax._host.batch import Batch, take
from scorefilt_jax._host.summary import Summary, entry_names
from scorefilt_jax.bounds import region, stability
from scorefilt_jax.fitting import likelihood
from scorefilt_jax.score import ScoreFilter


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A maximum-likelihood fit. From ``fit_many``, each number has a leading axis of series,
    and ``fits[i]`` is the fit of one.

    Attributes:
        model: The model with its fitted parameters.
        log_likelihood: The maximum, with all constants.
        status: Why the search stopped, as a ``Status``.
        steps: The number of steps taken, from all starts together.
        n_parameters: The number of estimated values.
        n_observations: The number of rows that are not wholly missing.
        covariance: The inverse observed information in natural units. Its rows are ``labels``.
        identified: For each label, whether the data pin the value down. It is false for a value
            at its bound or without effect, whose standard error is NaN.
        fixed: The names of the parameters that were held.
        y: A copy of the data, as given.
        x: A copy of the inputs.
        errors: In a batch, why each series with status ``BAD_DATA`` was refused, by position.
        constraints: Those that were given, by full name. ``None`` in a loaded fit if they were
            the user's own code, which is not saved.
        certified: Whether only certified filters were searched.
    """

    model: Any
    log_likelihood: Any
    status: Any
    steps: Any
    n_parameters: Any
    n_observations: Any
    covariance: np.ndarray
    identified: np.ndarray
    fixed: frozenset[str]
    y: Any
    x: Any = None
    errors: dict[int, str] = field(default_factory=dict)
    constraints: SearchSpace | None = field(default_factory=dict)
    certified: bool = False

    @classmethod
    def of(cls, optimum: likelihood.Optimum, settings: likelihood.Settings, **fields: Any) -> "Fit":
        """The batch of fits that a search found."""
        return cls(
            **vars(optimum),
            fixed=settings.fixed,
            constraints=settings.constraints,
            certified=bool(settings.certified),
            **fields,
        )

    @property
    def is_batch(self) -> bool:
        return np.ndim(self.status) > 0

    @property
    def converged(self) -> Any:
        """Whether the search ended at a maximum: no step could gain likelihood."""
        return self.status == Status.CONVERGED

    @property
    def aic(self) -> Any:
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> Any:
        return (
            self.n_parameters * np.log(np.maximum(self.n_observations, 1)) - 2 * self.log_likelihood
        )

    @functools.cached_property
    def _one_model(self) -> Any:
        """The model; in a batch, one with the shapes of a single series."""
        return take(self.model, 0) if self.is_batch else self.model

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each estimated parameter, in the order of ``covariance``."""
        values = self._one_model.parameters()
        return {name: values[name].shape for name in sorted(values) if name not in self.fixed}

    @property
    def labels(self) -> list[str]:
        """A name for each estimated value."""
        return [label for item in self._shapes.items() for label in entry_names(*item)]

    @property
    def parameters(self) -> dict[str, np.ndarray]:
        """Every parameter by name, the fixed ones too."""
        names = self._one_model.constraints()
        return {name: np.asarray(self.model._locate(name))[()] for name in names}

    @property
    def std_errors(self) -> dict[str, np.ndarray]:
        """Standard errors from the Hessian, by name; NaN if the fit failed or at a bound."""
        return self._errors_by_name(self.covariance)

    @functools.cached_property
    def sandwich_std_errors(self) -> dict[str, np.ndarray]:
        """Standard errors that hold even if the density is wrong."""
        fits = list(self) if self.is_batch else [self]
        matrices = np.stack([fit._sandwich() for fit in fits])
        return self._errors_by_name(matrices if self.is_batch else matrices[0])

    def _sandwich(self) -> np.ndarray:
        if not self.converged:
            return self.covariance
        prepared = verbs.prepare(self.model, self.y, self.x)
        return np.asarray(
            likelihood.sandwich(*prepared, jax.device_put(self.covariance), tuple(self._shapes))
        )

    def _errors_by_name(self, covariance: np.ndarray) -> dict[str, np.ndarray]:
        variances = np.diagonal(covariance, axis1=-2, axis2=-1)
        flat = np.sqrt(np.where(self.identified, variances, np.nan))
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        pieces = dict(zip(self._shapes, np.split(flat, ends[:-1], axis=-1), strict=True))
        return {
            name: pieces[name].reshape((*flat.shape[:-1], *self._shapes[name]))[()]
            for name in self._one_model.constraints()
            if name in pieces
        }

    def __len__(self) -> int:
        if not self.is_batch:
            raise TypeError("this is a single fit, not a batch from fit_many")
        return len(self.status)

    def __iter__(self) -> Iterator["Fit"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: int) -> "Fit":
        index = range(len(self))[index]
        return Fit(
            model=take(self.model, index),
            log_likelihood=float(self.log_likelihood[index]),
            status=Status(self.status[index]),
            steps=int(self.steps[index]),
            n_parameters=int(self.n_parameters[index]),
            n_observations=int(self.n_observations[index]),
            covariance=self.covariance[index],
            identified=self.identified[index],
            fixed=self.fixed,
            y=self.y[index],
            x=None if self.x is None else self.x[index],
            errors={0: self.errors[index]} if index in self.errors else {},
            constraints=self.constraints,
            certified=self.certified,
        )

    @property
    def message(self) -> str:
        """In words, how the fit ended; for a batch, how many converged."""
        if self.is_batch:
            return f"{np.sum(self.converged)} of {len(self)} converged"
        return self.errors.get(0, self.status.message)

    def __repr__(self) -> str:
        found = "" if self.is_batch else f", log-likelihood {self.log_likelihood:.3f}"
        return f"<Fit of {self._one_model.describe()}; {self.message}{found}>"

    def summary(self, sandwich: bool = False) -> Summary:
        """A table of the estimates, for a terminal or a notebook.

        Args:
            sandwich: Show the standard errors that hold even if the density is wrong.
        """
        return _batch_summary(self) if self.is_batch else _single_summary(self, sandwich)


def _single_summary(fit: Fit, sandwich: bool) -> Summary:
    errors = fit.sandwich_std_errors if sandwich else fit.std_errors
    rows = []
    for name, values in fit.parameters.items():
        for label, index in zip(
            entry_names(name, values.shape), np.ndindex(values.shape), strict=True
        ):
            error = (
                "fixed" if name in fit.fixed else f"{errors[name][index]:.4g}".replace("nan", "-")
            )
            rows.append([label, f"{values[index]:.7g}", error])
    facts = [
        ("Status", fit.message if fit.converged else f"NOT CONVERGED: {fit.message}"),
        ("Observations", str(fit.n_observations)),
        ("Log-likelihood", f"{fit.log_likelihood:.3f}"),
        ("AIC, BIC", f"{fit.aic:.3f}, {fit.bic:.3f}"),
    ]
    if isinstance(fit.model, ScoreFilter) and np.isfinite(fit.log_likelihood):
        facts.append(("Stability", stability(fit.model, fit.y, fit.x).reason))
    notes = []
    if fit.converged and not fit.identified.all():
        loose = ", ".join(np.array(fit.labels)[~fit.identified])
        notes.append(f"No standard error for {loose}: at a bound, or without effect on the fit.")
    header = ["parameter", "estimate", "sandwich error" if sandwich else "std. error"]
    return Summary.build(fit.model.describe(), facts, header, rows, notes)


def _batch_summary(fits: Fit) -> Summary:
    rows = []
    for name, values in fits.parameters.items() if fits.converged.any() else ():
        quantiles = np.quantile(values[fits.converged], [0.05, 0.5, 0.95], axis=0).reshape(3, -1)
        for label, column in zip(entry_names(name, values.shape[1:]), quantiles.T, strict=True):
            rows.append([label, *(f"{value:.6g}" for value in column)])
    notes = []
    for status in map(Status, np.unique(fits.status[~fits.converged])):
        which = np.flatnonzero(fits.status == status).tolist()
        notes.append(f"{len(which)} failed, first series {which[0]}: {fits[which[0]].message}.")
    header = ["parameter", "5%", "median", "95%"]
    facts = [("Series", fits.message)]
    if isinstance(fits.model, ScoreFilter) and fits.converged.any():
        batch = Batch.of(verbs.prepare, [fit.model for fit in fits], fits.y, fits.x)
        count = np.sum(batch.map(region.certified_each) & fits.converged)
        facts.append(("Stability", f"{count} of those certified"))
    return Summary.build(fits._one_model.describe(), facts, header, rows, notes)
