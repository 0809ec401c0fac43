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
from scorefilt_jax._backend.jaxprs import Closure, is_tracing
from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.arrays import as_parameter, is_traced, without_flagged
from scorefilt_jax._core.job import Job, Series, Task
from scorefilt_jax._core.model import SearchSpace
from scorefilt_jax._core.space import Coordinates, inside
from scorefilt_jax._core.status import Status
from scorefilt_jax._core.trees import without_gradient
from scorefilt_jax._host import verbs
from scorefilt_jax.fitting.likelihood import is_usable
from scorefilt_jax.fitting.precision import precision
from scorefilt_jax.fitting.results import Prior
from scorefilt_jax.kalman import passes
from scorefilt_jax.kalman.model import StateSpaceModel, as_columns, signal
from scorefilt_jax.kalman.starts import collapse_floor
from scorefilt_jax.robust import moves
from scorefilt_jax.robust.contest import Search, Selection, Solution
from scorefilt_jax.robust.criterion import outlier_cost
from scorefilt_jax.robust.doubts import Doubt, doubt
from scorefilt_jax.robust.evidence import (
    Point,
    Problem,
    break_covariance,
    evaluate,
    rival_kinds,
    shocks,
)
from scorefilt_jax.robust.result import Path, RobustFit, shifts_of
from scorefilt_jax.robust.rounding import resolution
from scorefilt_jax.robust.scales import Ladder
from scorefilt_jax.robust.search import Stages
from scorefilt_jax.robust.story import Story, with_scales
from scorefilt_jax.solvers.optimum import attractor, if_converged, is_stationary, newton_step

# The default λ² exceed the cost of an outlier by twice the log odds against a row being bad,
# for rates from over 40% down to 1 in 4000.
SURCHARGES = (0.5, 2.5, 4.5, 7.5, 11.5, 16.5)
# A target share may lie anywhere, so its grid is finer and wider, as multiples of that cost.
TARGET_MULTIPLES = np.geomspace(0.3, 30, 25)
# A λ² this high switches flagging off, and with it the test for a majority of outliers.
NO_FLAGGING = 1e4
NOISES = ("state", "observation")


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
    may_move: Any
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
        moving_scale: bool | str = True,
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
        if moving_scale not in (True, False, *NOISES):
            raise ValueError(
                "moving_scale must be True, False, 'state' or 'observation', but it is "
                f"{moving_scale!r}"
            )
        self.may_move = np.array([moving_scale in (True, noise) for noise in NOISES])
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
    """The default estimator. Any ``marks`` of a series are rows that it must not flag."""

    settings: Settings
    prior: Prior | None = None

    def task(self, series: Series) -> "_Search":
        return _Search(self, series)

    def __call__(self, series: Series) -> RobustFit:
        """The whole fit, differentiable while the flags and the places of the breaks hold still."""

        def search() -> tuple[RobustFit, Solution]:
            task = self.task(series)
            state = task.last()
            return task.result(state), state.chosen

        found, chosen = batching.apart(search, 1)
        return if_converged(found.status, Penalised._differentiable, self, series, found, chosen)

    def _differentiable(self, series: Series, found: RobustFit, chosen: Solution) -> RobustFit:
        task, (anchor, events, scales), hessian = (
            self.task(series),
            chosen.point[:3],
            chosen.hessian,
        )
        problem = task.stages.problem
        # Each size is measured in its own units, like the free parameters.
        units = jnp.where(events.breaks, events.sizes[..., 0, 0], 1.0)[..., None, None]

        def settling(vector: Array, sizes: Array, logs: Array) -> tuple[tuple[Array, ...], Array]:
            # Resizing would magnify any asymmetry, and reverse mode follows those directions too.
            sizes = jnp.where(events.breaks[..., None, None], (sizes + sizes.mT) / 2 * units, 0)
            given = events._replace(sizes=sizes), scales._replace(logs=logs)
            point, smoothed = evaluate(problem, vector, *given)
            vector = newton_step(vector, point.gradient / 2, hessian, anchor)
            logs = (
                Ladder.of(shocks(problem, point, smoothed), scales.form).smooth(scales.rates).logs
            )
            is_fixed = is_stationary(point.deviance / 2, point.gradient / 2, hessian)
            return (vector, moves.best_sizes(point) / units, logs), is_fixed

        start = anchor, events.sizes / units, scales.logs
        vector, sizes, logs = attractor(
            lambda at, step: step(*at), Closure(settling, *start), start
        )
        settled = vector, events._replace(sizes=sizes * units), scales._replace(logs=logs)
        point, smoothed = evaluate(problem._replace(y=as_columns(series.y)), *settled)
        smooth = task.estimates(point, smoothed, found.breaks)
        smooth["log_likelihood"] = task.log_likelihood(evaluate(problem, *settled)[0])
        # The path's other fits are rough, and the Hessian is measured, not derived.
        rough = no_derivative(found, (point.deviance, vector))
        penalties = jnp.sqrt(task.stages.selection.penalties)
        path = dataclasses.replace(cast(Path, rough.path), penalty=penalties)
        return dataclasses.replace(rough, penalty=penalties[path.selected], path=path, **smooth)


class _Search(Task[Search, RobustFit]):
    def __init__(self, job: Penalised, series: Series) -> None:
        (model, y, x, length), settings, prior = series[:4], job.settings, job.prior
        rows = as_columns(y)
        space = model.search_space(y, x) | settings.constraints
        coordinates = Coordinates(model, space, settings.fixed)
        values = inside(coordinates.start_vectors(model.starts(y, x, settings.fixed)))
        directions = as_parameter(model.break_directions(x))[: None if settings.breaks else 0]
        problem = Problem(
            coordinates,
            model.centred(y),
            x,
            directions,
            rival_kinds(coordinates.to_model(values[0]).system(x), directions),
            settings.break_spacing,
            without_gradient(collapse_floor(rows)),
            *resolution(rows),
            jnp.zeros(len(y), bool) if series.marks is None else series.marks,
            prior=None if prior is None else lambda free: -2 * prior(coordinates.to_model(free)),
            length=length,
        )
        share = as_parameter(jnp.nan if settings.share is None else settings.share)
        selection = Selection(settings.grid(rows.shape[1]), settings.use_bic, share)
        self.job, self.series = job, series
        # The model's own values come last. They would make the result depend on the data's units.
        values = values[: max(len(values) - 1, 1)]
        self.stages = Stages(problem, rows, values, selection, jnp.asarray(settings.may_move))

    def first(self) -> Search:
        return self.stages.first()

    def advance(self, state: Search) -> Search:
        return self.stages.advance(state)

    def is_done(self, state: Search) -> Array:
        return self.stages.is_done(state)

    def log_likelihood(self, point: Point) -> Array:
        return (point.barrier - point.deviance) / 2

    def estimates(self, point: Point, smoothed: passes.Smoothed, breaks: Array) -> dict[str, Any]:
        """The fields that follow smoothly from the parameters, events and scales."""
        problem, y = self.stages.problem, self.series.y
        model, factors = problem.coordinates.to_model(point.vector), jnp.exp(point.scales.logs)
        system = with_scales(model.system(problem.x), factors)
        fitted = signal(system, smoothed.mean, smoothed.covariance)[0].reshape(y.shape)
        extra = break_covariance(problem.directions, point.events.sizes)
        # At the edge of a lively period, the whole step is the break.
        at_edge = breaks & ~jnp.any(point.events.breaks, axis=1)
        shifting = jnp.where(at_edge[:, None, None], system.state_covariance, extra)
        return {
            "model": model,
            "log_prior": self.job.prior and self.job.prior(model),
            "shifts": shifts_of(y, fitted, point.events.outliers),
            "state_shifts": jnp.einsum("nij,nj->ni", shifting, smoothed.state_score),
            "fitted": fitted,
            "smoothed": smoothed.mean,
            "break_covariance": extra,
            "state_scale": jnp.sqrt(factors[:, 0]),
            "observation_scale": jnp.sqrt(factors[:, 1]),
        }

    def _path(self, state: Search) -> Path:
        records, to_model = state.records, self.stages.problem.coordinates.to_model
        return Path(
            penalty=jnp.sqrt(self.stages.selection.penalties),
            criterion=records.criterion,
            log_likelihood=-records.deviance / 2,
            n_outliers=jnp.sum(records.outliers, axis=1),
            n_breaks=records.n_breaks,
            converged=records.status == Status.CONVERGED,
            parameters=jax.vmap(lambda vector: to_model(vector).parameters())(records.vector),
            outliers=records.outliers,
            selected=state.selected,
        )

    def _verdict(self, state: Search) -> tuple[Array, Array]:
        """The status and the doubt."""
        problem, settings = self.stages.problem, self.job.settings
        exempt = ~settings.majority_test | (self.stages.selection.penalties[0] >= NO_FLAGGING)
        behind = jnp.where(exempt, jnp.inf, state.minority - state.best.value)
        status = jnp.where(behind < 0, Status.TOO_MANY_OUTLIERS, state.chosen.status)
        usable = is_usable(self.series, problem.coordinates.size) & settings.is_valid()
        status = jnp.where(usable, status, Status.BAD_DATA).astype(jnp.int32)
        doubted = (status == Status.CONVERGED) & ~exempt
        return status, jnp.where(doubted, doubt(problem, state.chosen.point, behind), Doubt.NONE)

    def result(self, state: Search) -> RobustFit:
        problem, chosen, report = self.stages.problem, state.chosen, state.report
        point, path, (status, doubted) = chosen.point, self._path(state), self._verdict(state)
        covariance, identified = precision(problem.coordinates, point.vector, chosen.hessian)
        edges = moves.edges(problem, point, shocks(problem, point, report), chosen.rates[1])
        breaks = jnp.any(point.events.breaks, axis=1) | edges
        fields = self.estimates(point, report, breaks)
        # An uncertain scale is larger on average than its typical value, and weighs rows amiss.
        widened = jnp.exp(jnp.minimum(point.scales.spread, 1.0))[:, None, None] * report.covariance
        spread = signal(fields["model"].system(problem.x), report.mean, widened)[1]
        log_odds = (point.distances + point.spreads - chosen.reference - chosen.rates[0]) / 2
        # A row that alone settles part of the start cannot be judged.
        suspicion = jax.nn.sigmoid(
            jnp.where(jnp.isfinite(log_odds) & ~problem.kept, log_odds, -jnp.inf)
        )
        return RobustFit(
            **fields,
            fitted_covariance=spread,
            covariance=widened,
            log_likelihood=self.log_likelihood(point),
            status=status,
            steps=state.passes,
            n_parameters=jnp.asarray(problem.coordinates.size),
            n_observations=problem.n_observed.astype(int),
            parameter_covariance=covariance,
            identified=identified & (status == Status.CONVERGED),
            fixed=self.job.settings.fixed,
            outliers=point.events.outliers,
            distances=jnp.where(problem.widths > 0, jnp.sqrt(point.distances), jnp.nan),
            suspicion=jnp.where(problem.widths > 0, suspicion, jnp.nan),
            breaks=breaks,
            penalty=path.penalty[state.selected],
            path=path,
            reference=chosen.reference,
            doubt=doubted,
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
    state_scale: Any = None,
    observation_scale: Any = None,
) -> Array:
    """The penalised objective, differentiable in the model's parameters.

        J = -2 log-likelihood of the unflagged rows + Σ over flagged rows of (λ² + c)

    The price of the breaks and scales does not depend on the parameters, and is left out. The
    keyword arguments are named after the fields of a ``RobustFit`` that supply them.

    Args:
        model: A linear Gaussian model.
        y: One row per time step. NaN means missing.
        x: Known inputs with one row per time step, if the model takes any.
        outliers: (n,), the flags.
        penalty: λ.
        reference: c, one number or (n,).
        break_covariance: (n, m, m), added to the state noise.
        state_scale: (n,), a factor on the standard deviation of the state noise.
        observation_scale: (n,), the same for the observation noise.
    """
    model, y, x = verbs.prepare(model, y, x)
    arrays: Any = jnp if is_tracing() else np
    given = outliers, break_covariance, state_scale, observation_scale
    story = Story(*(None if rows is None else arrays.asarray(rows) for rows in given))
    if story.outliers.shape != (len(y),) or story.outliers.dtype != bool:
        raise ValueError(f"outliers must be true or false for each of the {len(y)} rows")
    rows = verbs.Padded.of(model, y, x)
    prices = arrays.sum(arrays.where(story.outliers, penalty**2 + arrays.asarray(reference), 0.0))
    return _objective(model, rows.y, rows.x, sizes.padded_inputs(story, len(rows.y)), prices)


@Program
def _objective(model: StateSpaceModel, y: Array, x: Any, story: Story, prices: Array) -> Array:
    kept = without_flagged(model.centred(y), story.outliers)
    return prices - 2 * passes.log_likelihood(story.system(model.system(x)).looking_ahead(), kept)
