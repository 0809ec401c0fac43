"""The default estimator: penalised shifts in the observations and in the state."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.arrays import as_parameter
from scorefilt_jax._core.model import SearchSpace
from scorefilt_jax._core.space import Coordinates, inside
from scorefilt_jax._core.status import Status
from scorefilt_jax._host import verbs
from scorefilt_jax.kalman import passes
from scorefilt_jax.kalman.model import StateSpaceModel, as_columns, signal
from scorefilt_jax.kalman.starts import collapse_floor
from scorefilt_jax.robust.criterion import outlier_cost
from scorefilt_jax.robust.doubts import Doubt, doubt
from scorefilt_jax.robust.evidence import (
    Problem,
    break_covariance,
    rival_kinds,
    with_breaks,
    without_rows,
)
from scorefilt_jax.robust.result import Path, RobustFit, shifts_of
from scorefilt_jax.robust.rounding import resolution
from scorefilt_jax.robust.search import search

# The default λ² exceed the cost of an outlier by twice the log odds against a row being bad,
# for rates from over 40% down to 1 in 4000.
SURCHARGES = (0.5, 2.5, 4.5, 7.5, 11.5, 16.5)
# A target share may lie anywhere, so its grid is finer and wider, as multiples of that cost.
TARGET_MULTIPLES = np.geomspace(0.3, 30, 25)
# A λ² this high switches flagging off, and with it the test for a majority of outliers.
NO_FLAGGING = 1e4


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
        if not (select in ("default", "bic") if named else 0 <= float(select) < 0.5):
            raise ValueError(
                "select must be 'default', 'bic' or a share of outliers from 0 to below 0.5, "
                f"but it is {select!r}"
            )
        if not isinstance(break_spacing, int | np.integer) or not 1 <= break_spacing <= 1000:
            raise ValueError(f"break_spacing must be from 1 to 1000 rows, not {break_spacing!r}")
        self.squared_penalties = None
        if penalty is not None:
            values = np.atleast_1d(np.asarray(penalty, dtype=float))
            if values.ndim > 1 or not values.size or not np.all((values > 0) & (values < 1e15)):
                raise ValueError(f"penalty must be one or more positive numbers, not {penalty!r}")
            self.squared_penalties = np.sort(values) ** 2
        self.use_bic = np.asarray(select == "bic")
        self.share = None if named else np.asarray(float(select))
        self.majority_test = np.asarray(bool(majority_test))
        self.constraints = constraints or {}
        self.fixed = frozenset(fixed)
        self.breaks = bool(breaks)
        self.break_spacing = int(break_spacing)

    def grid(self, width: int) -> Array:
        """The values of λ² for rows of ``width`` coordinates."""
        if self.squared_penalties is not None:
            return as_parameter(self.squared_penalties)
        if self.share is not None:
            return outlier_cost(width) * as_parameter(TARGET_MULTIPLES)
        return outlier_cost(width) + as_parameter(SURCHARGES)


@Program
def estimate(
    model: StateSpaceModel, y: Array, x: Any = None, settings: Settings | None = None
) -> RobustFit:
    """The default estimator as a pure function, for use under ``jit``, ``vmap`` and ``lax.map``.

    It checks no values and gives no warning: read the result's ``status``. The arguments are
    those of ``fit``, with the options gathered in ``settings``.
    """
    settings = settings or Settings()
    model, y, x = model.prepare(as_parameter(y), x)
    rows = as_columns(y)
    space = model.search_space(y, x) | settings.constraints
    coordinates = Coordinates(model, space, settings.fixed)
    starts = inside(coordinates.start_vectors(model.starts(y, x, settings.fixed)))
    directions = as_parameter(model.break_directions(x))[: None if settings.breaks else 0]
    rivals = rival_kinds(coordinates.to_model(starts[0]).system(x), directions)
    grid = settings.grid(rows.shape[1])
    limits = settings.break_spacing, collapse_floor(rows), resolution(rows)
    exempt = ~settings.majority_test | (grid[0] >= NO_FLAGGING)
    problem = Problem(coordinates, model.centred(y), x, directions, rivals, *limits, exempt=exempt)
    share = as_parameter(jnp.nan if settings.share is None else settings.share)
    found, records = search(problem, rows, starts, grid, settings.use_bic, share)

    point, smoothed = found.chosen.point, found.smoothed
    converged = found.chosen.status == Status.CONVERGED
    model = coordinates.to_model(point.vector)
    fitted, fitted_covariance = signal(model.system(x), smoothed.mean, smoothed.covariance)
    fitted = fitted.reshape(y.shape)
    extra = break_covariance(directions, point.events.sizes)
    path = Path(
        penalty=jnp.sqrt(grid),
        criterion=records.criterion,
        log_likelihood=-records.deviance / 2,
        n_outliers=jnp.sum(records.outliers, axis=1),
        n_breaks=records.n_breaks,
        converged=records.status == Status.CONVERGED,
        parameters=jax.vmap(lambda free: coordinates.to_model(free).parameters())(records.vector),
        outliers=records.outliers,
        selected=found.selected,
    )
    return RobustFit(
        model=model,
        outliers=point.events.outliers,
        shifts=shifts_of(y, fitted, point.events.outliers),
        breaks=jnp.any(point.events.breaks, axis=1),
        state_shifts=jnp.einsum("nij,nj->ni", extra, smoothed.state_score),
        fitted=fitted,
        fitted_covariance=fitted_covariance,
        smoothed=smoothed.mean,
        covariance=smoothed.covariance,
        log_likelihood=(point.barrier - point.deviance) / 2,
        status=found.chosen.status,
        penalty=path.penalty[found.selected],
        path=path,
        reference=found.reference,
        break_covariance=extra,
        doubt=jnp.where(converged, doubt(problem, point, *found.findings), Doubt.NONE),
    )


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
    outliers, reference, extra = jax.tree.map(jnp.asarray, (outliers, reference, break_covariance))
    if outliers.shape != (len(y),) or outliers.dtype != bool:
        raise ValueError(f"outliers must be true or false for each of the {len(y)} rows")
    return _objective(model, y, x, outliers, penalty**2 + reference, extra)


@Program
def _objective(
    model: StateSpaceModel, y: Array, x: Any, outliers: Array, prices: Array, extra: Array | None
) -> Array:
    system = model.system(x) if extra is None else with_breaks(model.system(x), extra)
    kept = without_rows(model.centred(y), outliers)
    deviance = -2 * passes.log_likelihood(system.looking_ahead(), kept)
    return deviance + jnp.sum(jnp.where(outliers, prices, 0.0))
