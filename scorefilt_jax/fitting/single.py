"""Fitting one series."""

import warnings
from copy import deepcopy
from typing import Any, Literal

from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.model import Fixed, Model, SearchSpace
from scorefilt_jax._core.status import ConvergenceWarning
from scorefilt_jax._host.batch import stack
from scorefilt_jax.bounds import region
from scorefilt_jax.fitting import likelihood
from scorefilt_jax.fitting.preparation import Preparer
from scorefilt_jax.fitting.results import Fit


def fit(
    model: Model,
    y: Any,
    x: Any = None,
    *,
    fixed: Fixed = (),
    constraints: SearchSpace | None = None,
    certified: bool = False,
    starts: Literal["all", "model"] = "all",
    max_steps: int = 200,
) -> Fit:
    """Fit any model by maximum likelihood.

    A trust-region Newton method follows the exact gradient from starting values found in the
    data. The model's own numbers are one more start.

    Args:
        model: Any model.
        y: One row per time step, as NumPy, JAX or pandas. NaN means missing.
        x: Known inputs with one row per time step, if the model takes any.
        fixed: Names of parameters to hold at the model's values, or a dict of names and values.
        constraints: Domains to search in place of the usual ones, by parameter name, such as
            ``{"persistence": sf.constraints.Interval(0, 0.99)}``.
        certified: Search only the score filters that ``bounds.stability`` proves stable.
        starts: ``"model"`` searches from the model's own numbers only. It is several times faster
            when they are near the optimum, as after a fit to nearly the same data.
        max_steps: The most Newton steps from each start.

    Returns:
        The fit. If it did not reach a maximum, ``converged`` is false and a
        ``ConvergenceWarning`` says why.

    Raises:
        ValueError: If the data cannot be fitted; the message names the cause.
    """
    if is_traced((model, y, x)):
        raise TypeError("fit compiles itself and cannot be traced; for a batch, use fit_many")
    prepare = Preparer(fixed)
    prepared = prepare(model, y, x)
    settings = settings_for(prepared, prepare.held, constraints, max_steps, certified, starts)
    optimum = likelihood.maximise(*stack([prepared], len(prepared[1])), settings)
    result = Fit.of(optimum, settings, y=[deepcopy(y)], x=[deepcopy(x)])[0]
    if not result.converged:
        warnings.warn(
            f"the fit did not converge: {result.message}", ConvergenceWarning, stacklevel=2
        )
    return result


def settings_for(
    prepared: Any,
    held: frozenset[str],
    constraints: SearchSpace | None,
    max_steps: int,
    certified: bool,
    starts: str = "all",
) -> likelihood.Settings:
    """The checked settings of a search, given what a ``Preparer`` found."""
    constraints = by_full_name(prepared[0], constraints)
    if certified:
        region.check(prepared, held, constraints)
    return likelihood.Settings(held, constraints, max_steps, certified, starts)


def by_full_name(model: Model, constraints: SearchSpace | None) -> SearchSpace:
    return {model.resolve(name): rule for name, rule in (constraints or {}).items()}
