"""The estimators that the default one is measured against."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend import loop
from scorefilt_jax._backend.old_devices import Resident
from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core import linalg
from scorefilt_jax._core.arrays import missing_rows
from scorefilt_jax._core.model import SearchSpace
from scorefilt_jax._core.space import Coordinates, inside
from scorefilt_jax._core.status import Status
from scorefilt_jax._host.batch import Batch, Series, split_series, stack
from scorefilt_jax.fitting import likelihood
from scorefilt_jax.fitting.single import by_full_name
from scorefilt_jax.kalman.model import StateSpaceModel, as_columns, smooth_system
from scorefilt_jax.robust import huber
from scorefilt_jax.robust.minimum import minimise
from scorefilt_jax.robust.online import has_noise
from scorefilt_jax.robust.result import RobustFit, assemble, first_of, shifts_of

MOST_NEWTON_STEPS = 200


@dataclass(frozen=True)
class Estimator(abc.ABC):
    """A method of ``robust.fit`` other than the default. Subclasses add their options as fields.

    ``fixed`` and ``constraints`` use the parameters' full names.
    """

    name: ClassVar[str]
    fixed: frozenset[str]
    constraints: SearchSpace

    @classmethod
    def fit(
        cls,
        model: Any,
        y: np.ndarray,
        x: Any,
        fixed: frozenset[str],
        constraints: SearchSpace | None = None,
        **options: Any,
    ) -> RobustFit:
        """Fit one checked series."""
        estimator = cls(fixed, by_full_name(model, constraints), **options)
        fits = jax.device_get(estimator.fit_stack(*stack([estimator.prepare(model, y, x)], len(y))))
        status = Status(fits.status[0])
        if status in (Status.HALF_FLAGGED, Status.NO_GRID):
            raise ValueError(f"the {cls.name} method has no fit to select: {status.message}")
        return first_of(fits)

    def for_each(self, count: int) -> Sequence["Estimator"]:
        """This estimator with the options of each series of a batch."""
        return [self] * count

    def prepare_batch(self, batch: Batch) -> Batch:
        """``prepare`` each series, keeping the reason for any that will not do."""
        like = next(filter(None, batch.series))
        prepared = Batch([None] * len(batch.series), dict(batch.errors), like)
        for index, estimator in enumerate(self.for_each(len(batch.series))):
            if series := batch.series[index]:
                try:
                    prepared.series[index] = estimator.prepare(*series)
                except ValueError as error:
                    prepared.errors[index] = str(error)
        if not any(prepared.series):
            raise ValueError(f"no series can be used; for the first, {prepared.errors[0]}")
        return prepared

    def prepare(self, model: Any, y: np.ndarray, x: Any) -> Series:
        """One checked series as ``fit_stack`` wants it; a ``ValueError`` if it will not do."""
        return model, y, x

    @abc.abstractmethod
    def fit_stack(self, models: Any, ys: np.ndarray, xs: Any) -> RobustFit:
        """Fit prepared series. Every array, given or returned, has a leading axis of series."""


def assemble_stack(models: Any, ys: Array, xs: Any, outliers: Array, status: Array) -> RobustFit:
    def one(*given: Any) -> RobustFit:
        return assemble(*given, penalty=jnp.full((), jnp.nan, ys.dtype))

    return eqx.filter_vmap(one)(models, ys, xs, outliers, status)


def _without(y: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.where(rows.reshape(rows.shape + (1,) * (y.ndim - rows.ndim)), np.nan, y)


@dataclass(frozen=True)
class Classical(Estimator):
    """Maximum likelihood on all rows, as by ``sf.fit``."""

    name = "classical"

    def fit_stack(self, models: Any, ys: np.ndarray, xs: Any) -> RobustFit:
        return self._leaving_out(np.zeros(ys.shape[:2], bool), models, ys, xs)

    def _leaving_out(self, outliers: np.ndarray, models: Any, ys: np.ndarray, xs: Any) -> RobustFit:
        status = np.full(len(ys), Status.CONVERGED)
        if models.constraints().keys() - self.fixed:
            settings = likelihood.Settings(self.fixed, self.constraints, MOST_NEWTON_STEPS)
            optimum = likelihood.maximise(models, _without(ys, outliers), xs, settings)
            models, status = optimum.model, optimum.status
        fits = Resident((models, ys, xs, outliers, status)).run(assemble_stack)
        return replace(fits, method=self.name)


@dataclass(frozen=True)
class Oracle(Classical):
    """Maximum likelihood without the true ``outliers``, which travel with the inputs."""

    name = "oracle"
    outliers: Any = None

    def for_each(self, count: int) -> Sequence[Estimator]:
        flags = [] if self.outliers is None else split_series(self.outliers)
        if len(flags) != count:
            raise ValueError(f"the oracle needs outliers=, with flags for each of {count} series")
        return [replace(self, outliers=rows) for rows in flags]

    def prepare(self, model: Any, y: np.ndarray, x: Any) -> Series:
        flags = np.asarray(self.outliers)
        if flags.shape != (len(y),) or not np.isin(flags, (0, 1)).all():
            raise ValueError(
                f"the oracle needs outliers=, true or false for each of the {len(y)} rows"
            )
        model.check_fittable(_without(y, flags.astype(bool)), x, self.fixed)
        return model, y, (x, flags.astype(bool))

    def fit_stack(self, models: Any, ys: np.ndarray, xs: Any) -> RobustFit:
        observed = ~missing_rows(ys, 2)
        return self._leaving_out(xs[1] & observed, models, ys, xs[0])


@dataclass(frozen=True)
class Huber(Estimator):
    """The minimum of ``huber_objective``."""

    name = "huber"

    def loss(self, p: int) -> huber.Loss:
        return huber.Loss.huber(p)

    def prepare(self, model: Any, y: np.ndarray, x: Any) -> Series:
        try:
            model.check_fittable(_without(y, np.isnan(as_columns(y)).any(axis=1)), x, self.fixed)
        except ValueError as error:
            raise ValueError(f"{self.name} uses only complete rows, in which {error}") from None
        if not _may_have_noise(model, x, self.fixed):
            raise ValueError(
                f"{self.name} measures errors against the observation noise, so its variance "
                "cannot be zero; give the model an observation_variance"
            )
        return model, y, x

    def fit_stack(self, models: Any, ys: np.ndarray, xs: Any) -> RobustFit:
        options = self.loss(ys[0, 0].size), self.fixed, self.constraints
        return replace(Resident((models, ys, xs)).run(_weighted_stack, *options), method=self.name)


@dataclass(frozen=True)
class Trimmed(Huber):
    """The minimum of ``trimmed_objective``."""

    name = "trimmed"
    share: float = 0.1

    def loss(self, p: int) -> huber.Loss:
        return huber.Loss.trimmed(p, self.share)


@Program
def _may_have_noise(model: StateSpaceModel, x: Any, fixed: frozenset[str]) -> Array:
    coordinates = Coordinates(model, dict(model.constraints()), fixed)
    return has_noise(coordinates.to_model(jnp.full(coordinates.size, 0.5)), x)


def _weighted_stack(models: Any, ys: Array, xs: Any, *options: Any) -> RobustFit:
    return loop.each(lambda *series: _weighted_fit(*series, *options), models, ys, xs)


def _weighted_fit(
    model: StateSpaceModel,
    y: Array,
    x: Any,
    loss: huber.Loss,
    fixed: frozenset[str],
    constraints: SearchSpace,
) -> RobustFit:
    used = huber.complete_rows(as_columns(y))
    coordinates = Coordinates(model, model.search_space(y, x) | constraints, fixed)
    starts = inside(coordinates.start_vectors(model.starts(y, x, fixed)))
    n_rows = jnp.sum(~jnp.isnan(used[:, 0]), dtype=y.dtype)

    def deviance(vector: Array) -> tuple[Array, Array]:
        value = loss.deviance(huber.weigh(coordinates.to_model(vector), y, x))
        return value, value

    # Only forward derivatives keep a small system's loop in one compiled call.
    small = coordinates.size and model.system(x).n_states <= linalg.SMALL
    slope = (jax.jacfwd if small else jax.grad)(deviance, has_aux=True)
    minima = jax.lax.map(
        lambda start: minimise(lambda vector: slope(vector)[::-1], start, n_rows, kinked=True),
        starts,
    )
    # These objectives have many shallow minima. The model's own values carry no units, so they
    # win only by a clear margin.
    best = jnp.argmin(minima.deviance.at[-1].add(4.0))
    model = coordinates.to_model(minima.vector[best])
    rows = huber.weigh(model, y, x)
    outliers, system = loss.flags(rows), model.system(x)
    inflated = system.replace(
        observation_covariance=rows.noise, varying=system.varying | {"observation_covariance"}
    )
    smoothed = smooth_system(inflated, jnp.where(loss.left_out(rows)[:, None], jnp.nan, used))
    fitted = smoothed.fitted.reshape(y.shape)
    status = jnp.where(model.is_degenerate(y, x), Status.DEGENERATE, minima.status[best])
    return replace(
        assemble(model, y, x, outliers, status, penalty=jnp.full((), jnp.nan, y.dtype)),
        shifts=shifts_of(y, fitted, outliers),
        fitted=fitted,
        fitted_covariance=smoothed.fitted_covariance,
        smoothed=smoothed.smoothed,
        covariance=smoothed.covariance,
    )
