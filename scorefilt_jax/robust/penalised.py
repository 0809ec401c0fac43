"""The default estimator: penalised shifts in the observations and in the state."""

import dataclasses
from typing import Any, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend import batching, sizes
from scorefilt_jax._backend.derivative import no_derivative
from scorefilt_jax._backend.jaxprs import Closure, Portable, is_tracing
from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.arrays import as_parameter, is_traced
from scorefilt_jax._core.job import Job, Series, Task
from scorefilt_jax._core.model import SearchSpace
from scorefilt_jax._core.space import Coordinates, inside
from scorefilt_jax._core.status import Status
from scorefilt_jax._core.trees import without_gradient
from scorefilt_jax._host import verbs
from scorefilt_jax.fitting.likelihood import is_usable
from scorefilt_jax.fitting.precision import precision
from scorefilt_jax.kalman import passes
from scorefilt_jax.kalman.model import StateSpaceModel, as_columns, signal
from scorefilt_jax.kalman.starts import collapse_floor
from scorefilt_jax.robust.criterion import outlier_cost
from scorefilt_jax.robust.descent import settling_step
from scorefilt_jax.robust.doubts import Doubt, doubt
from scorefilt_jax.robust.evidence import (
    Events,
    Point,
    Problem,
    break_covariance,
    evaluate,
    rival_kinds,
    with_breaks,
    without_rows,
)
from scorefilt_jax.robust.result import Path, RobustFit, shifts_of
from scorefilt_jax.robust.rounding import resolution
from scorefilt_jax.robust.search import Search, Stages
from scorefilt_jax.solvers.minimiser import Hessian
from scorefilt_jax.solvers.optimum import attractor, if_converged, is_stationary

# The default λ² exceed the cost of an outlier by twice the log odds against a row being bad,
# for rates from over 40% down to 1 in 4000.
SURCHARGES = (0.5, 2.5, 4.5, 7.5, 11.5, 16.5)
# A target share may lie anywhere, so its grid is finer and wider, as multiples of that cost.
TARGET_MULTIPLES = np.geomspace(0.3, 30, 25)
# A λ² this high switches flagging off, and with it the test for a majority of outliers.
NO_FLAGGING = 1e4


def sorted_penalties(penalty: Any) -> Any:
    """One or more values of λ, checked. A traced one that would be refused becomes NaN."""
    arrays: Any = jnp if is_traced(penalty) else np
    values = arrays.atleast_1d(arrays.asarray(penalty, dtype=float))
    valid = (values > 0) & (values < 1e15)
    if values.ndim > 1 or not values.size or not (is_traced(valid) or valid.all()):
        raise ValueError(f"penalty must be one or more positive numbers, not {penalty!r}")
    return arrays.sort(arrays.where(valid, values, np.nan))


class Settings(eqx.Module):
    """The options of the default estimator, checked; see ``fit`` for their meaning.

    ``fixed`` and ``constraints`` use the parameters' full names.
    """

    squared_penalties: Any
    use_bic: Any
    share: Any
    majority_test: Any
    constraints: SearchSpace
    fixed: frozenset[str] = eqx.field(static=True)
    breaks: bool = eqx.field(static=True)
    break_spacing: int = eqx.field(static=True)

    def __init__(
        self,
        *,
        select: str | float = "default",
        penalty: Any = None,
        breaks: bool = True,
        break_spacing: int = 10,
        majority_test: bool = True,
        fixed: frozenset[str] = frozenset(),
        constraints: SearchSpace | None = None,
    ) -> None:
        named = isinstance(select, str)
        if not (
            select in ("default", "bic") if named else is_traced(select) or 0 <= float(select) < 0.5
        ):
            raise ValueError(
                "select must be 'default', 'bic' or a share of outliers from 0 to below 0.5, "
                f"but it is {select!r}"
            )
        if not isinstance(break_spacing, int | np.integer) or not 1 <= break_spacing <= 1000:
            raise ValueError(f"break_spacing must be from 1 to 1000 rows, not {break_spacing!r}")
        self.squared_penalties = None
        if penalty is not None:
            self.squared_penalties = sorted_penalties(penalty) ** 2
        self.use_bic = np.asarray(named and select == "bic")
        self.share = None if named else as_parameter(select)
        self.majority_test = np.asarray(bool(majority_test))
        self.constraints = constraints or {}
        self.fixed = frozenset(fixed)
        self.breaks = bool(breaks)
        self.break_spacing = int(break_spacing)

    def is_valid(self) -> Array:
        """For traced options, what the constructor checks of any other."""
        valid = jnp.asarray(True) if self.share is None else (self.share >= 0) & (self.share < 0.5)
        if self.squared_penalties is not None:
            valid &= jnp.all(self.squared_penalties > 0)
        return valid

    def grid(self, width: int) -> Array:
        """The values of λ² for rows of ``width`` coordinates."""
        if self.squared_penalties is not None:
            return as_parameter(self.squared_penalties)
        if self.share is not None:
            return outlier_cost(width) * as_parameter(TARGET_MULTIPLES)
        return outlier_cost(width) + as_parameter(SURCHARGES)


class Penalised(Job[RobustFit]):
    """The default estimator."""

    settings: Settings
    prior: Portable | None = None

    def task(self, series: Series) -> "_Search":
        return _Search(self, series)

    def __call__(self, series: Series) -> RobustFit:
        """The whole fit, differentiable while the flags and the places of the breaks hold still."""

        def search() -> tuple[RobustFit, Array, Events, Hessian]:
            task = self.task(series)
            state = task.last()
            return task.result(state), *state.chosen.point[:2], state.chosen.hessian

        found, *end = batching.apart(search, 1)
        return if_converged(found.status, Penalised._differentiable, self, series, found, *end)

    def _differentiable(
        self, series: Series, found: RobustFit, anchor: Array, events: Events, hessian: Hessian
    ) -> RobustFit:
        task = self.task(series)
        problem, one = task.stages.problem, jnp.ones((), anchor.dtype)
        # Each size is measured in its own units, like the free parameters.
        units = jnp.where(events.breaks, events.sizes[..., 0, 0], 1.0)[..., None, None]

        def settling(vector: Array, sizes: Array) -> tuple[tuple[Array, Array], Array]:
            # Resizing would magnify any asymmetry, and reverse mode follows those directions too.
            sizes = jnp.where(events.breaks[..., None, None], (sizes + sizes.mT) / 2 * units, 0)
            point = evaluate(problem, vector, events._replace(sizes=sizes), one)[0]
            vector, sizes = settling_step(point, hessian, anchor)
            is_fixed = is_stationary(point.deviance / 2, point.gradient / 2, hessian)
            return (vector, sizes / units), is_fixed

        start = anchor, events.sizes / units
        vector, sizes = attractor(lambda at, step: step(*at), Closure(settling, *start), start)
        events = events._replace(sizes=sizes * units)
        rows = as_columns(series.y)
        point, smoothed = evaluate(problem._replace(y=rows), vector, events, one)
        smooth = task.estimates(point, smoothed)
        smooth["log_likelihood"] = task.log_likelihood(evaluate(problem, vector, events, one)[0])
        # The path's other fits are rough, and the Hessian is measured, not derived.
        rough = no_derivative(found, (point.deviance, vector))
        penalties = jnp.sqrt(task.stages.penalties)
        path = dataclasses.replace(cast(Path, rough.path), penalty=penalties)
        return dataclasses.replace(rough, penalty=penalties[path.selected], path=path, **smooth)


class _Search(Task[Search, RobustFit]):
    def __init__(self, job: Penalised, series: Series) -> None:
        (model, y, x, length), settings, prior = series[:4], job.settings, job.prior
        rows = as_columns(y)
        space = model.search_space(y, x) | settings.constraints
        coordinates = Coordinates(model, space, settings.fixed)
        starts = inside(coordinates.start_vectors(model.starts(y, x, settings.fixed)))
        directions = as_parameter(model.break_directions(x))[: None if settings.breaks else 0]
        rivals = rival_kinds(coordinates.to_model(starts[0]).system(x), directions)
        grid = settings.grid(rows.shape[1])
        limits = settings.break_spacing, collapse_floor(rows), resolution(rows)
        problem = Problem(
            coordinates,
            model.centred(y),
            x,
            directions,
            rivals,
            *without_gradient(limits[:2]),
            limits[2],
            prior=None if prior is None else lambda free: -2 * prior(coordinates.to_model(free)),
            exempt=~settings.majority_test | (grid[0] >= NO_FLAGGING),
            length=length,
        )
        share = as_parameter(jnp.nan if settings.share is None else settings.share)
        self.job, self.series = job, series
        self.stages = Stages(problem, rows, starts, grid, settings.use_bic, share)

    def first(self) -> Search:
        return self.stages.first()

    def advance(self, state: Search) -> Search:
        return self.stages.advance(state)

    def is_done(self, state: Search) -> Array:
        return self.stages.is_done(state)

    def log_likelihood(self, point: Point) -> Array:
        return (point.barrier - point.deviance) / 2

    def estimates(self, point: Point, smoothed: passes.Smoothed) -> dict[str, Any]:
        """The fields that follow from the parameters and events."""
        problem, y = self.stages.problem, self.series.y
        model = problem.coordinates.to_model(point.vector)
        fitted, spread = signal(model.system(problem.x), smoothed.mean, smoothed.covariance)
        extra = break_covariance(problem.directions, point.events.sizes)
        return {
            "model": model,
            "log_prior": self.job.prior and self.job.prior(model),
            "shifts": shifts_of(y, fitted.reshape(y.shape), point.events.outliers),
            "state_shifts": jnp.einsum("nij,nj->ni", extra, smoothed.state_score),
            "fitted": fitted.reshape(y.shape),
            "fitted_covariance": spread,
            "smoothed": smoothed.mean,
            "covariance": smoothed.covariance,
            "break_covariance": extra,
        }

    def result(self, state: Search) -> RobustFit:
        problem, point, records = self.stages.problem, state.chosen.point, state.records
        coordinates = problem.coordinates
        usable = is_usable(self.series, coordinates.size) & self.job.settings.is_valid()
        status = jnp.where(usable, self.stages.status(state), Status.BAD_DATA).astype(jnp.int32)
        converged = status == Status.CONVERGED
        covariance, identified = precision(coordinates, point.vector, state.chosen.hessian)
        path = Path(
            penalty=jnp.sqrt(self.stages.penalties),
            criterion=records.criterion,
            log_likelihood=-records.deviance / 2,
            n_outliers=jnp.sum(records.outliers, axis=1),
            n_breaks=records.n_breaks,
            converged=records.status == Status.CONVERGED,
            parameters=jax.vmap(lambda v: coordinates.to_model(v).parameters())(records.vector),
            outliers=records.outliers,
            selected=state.selected,
        )
        return RobustFit(
            **self.estimates(point, state.smoothed),
            log_likelihood=self.log_likelihood(point),
            status=status,
            steps=state.passes,
            n_parameters=jnp.asarray(coordinates.size),
            n_observations=problem.n_observed.astype(int),
            parameter_covariance=covariance,
            identified=identified & converged,
            fixed=self.job.settings.fixed,
            outliers=point.events.outliers,
            breaks=jnp.any(point.events.breaks, axis=1),
            penalty=path.penalty[state.selected],
            path=path,
            reference=state.reference,
            doubt=jnp.where(converged, doubt(problem, point, *state.findings), Doubt.NONE),
        )


@Program
def estimate(
    model: StateSpaceModel, y: Array, x: Any = None, settings: Settings | None = None
) -> RobustFit:
    """The default estimator with no checks, labels or warnings, and no copy of the data.

    The arguments are those of ``fit``, with the options gathered in ``settings``.
    """
    return Penalised(settings or Settings())(Series(*model.prepare(as_parameter(y), x)))


def objective(
    model: StateSpaceModel,
    y: Any,
    x: Any = None,
    *,
    outliers: Any,
    penalty: Any,
    reference: Any = 0.0,
    break_covariance: Any = None,
) -> Array:
    """The penalised objective, differentiable in the model's parameters.

        J = -2 log-likelihood of the unflagged rows + Σ over flagged rows of (λ² + c)

    The price of the breaks does not depend on the parameters, and is left out. The keyword
    arguments are named after the fields of a ``RobustFit`` that supply them.

    Args:
        model: A linear Gaussian model.
        y: One row per time step. NaN means missing.
        x: Known inputs with one row per time step, if the model takes any.
        outliers: (n,), the flags.
        penalty: λ.
        reference: c, one number or (n,).
        break_covariance: (n, m, m), added to the state noise.
    """
    model, y, x = verbs.prepare(model, y, x)
    arrays: Any = jnp if is_tracing() else np
    given = outliers, reference, break_covariance
    outliers, reference, extra = (None if a is None else arrays.asarray(a) for a in given)
    if outliers.shape != (len(y),) or outliers.dtype != bool:
        raise ValueError(f"outliers must be true or false for each of the {len(y)} rows")
    rows = verbs.Padded.of(model, y, x)
    prices = arrays.sum(arrays.where(outliers, penalty**2 + reference, 0.0))
    outliers, extra = sizes.padded_inputs((outliers, extra), len(rows.y))
    return _objective(model, rows.y, rows.x, outliers, extra, prices)


@Program
def _objective(
    model: StateSpaceModel, y: Array, x: Any, outliers: Array, extra: Array | None, prices: Array
) -> Array:
    system = model.system(x) if extra is None else with_breaks(model.system(x), extra)
    kept = without_rows(model.centred(y), outliers)
    deviance = -2 * passes.log_likelihood(system.looking_ahead(), kept)
    return deviance + prices
