"""The entry points: check the data, run an estimator, and report failure in words."""

import warnings
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import jax
import numpy as np
from jax import Array

from scorefilt_jax._backend import loop
from scorefilt_jax._backend.old_devices import Resident
from scorefilt_jax._core.arrays import is_traced
from scorefilt_jax._core.model import Fixed, SearchSpace
from scorefilt_jax._core.status import ConvergenceWarning
from scorefilt_jax._host.batch import Series, stack
from scorefilt_jax.fitting.preparation import Preparer
from scorefilt_jax.fitting.single import by_full_name
from scorefilt_jax.kalman.model import StateSpaceModel
from scorefilt_jax.robust.comparators import Classical, Huber, Oracle, Trimmed
from scorefilt_jax.robust.doubts import DoubtWarning
from scorefilt_jax.robust.penalised import Settings, estimate
from scorefilt_jax.robust.published import Published
from scorefilt_jax.robust.result import RobustFit, RobustFits, as_given, first_of


def _penalised(
    model: StateSpaceModel,
    y: Array,
    x: Any,
    fixed: frozenset[str],
    constraints: SearchSpace | None = None,
    **options: Any,
) -> RobustFit:
    settings = Settings(fixed=fixed, constraints=by_full_name(model, constraints), **options)
    fits = jax.device_get(Resident(stack([(model, y, x)], len(y))).run(estimate_stack, settings))
    return first_of(fits)


_RIVALS = {kind.name: kind for kind in (Published, Classical, Oracle, Huber, Trimmed)}
# Each takes the checked model, y and x, the fixed names, the constraints, and its own options.
METHODS: dict[str, Callable[..., RobustFit]] = {
    "penalised": _penalised,
    **{name: kind.fit for name, kind in _RIVALS.items()},
}


def _check_method(method: str) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, but it is {method!r}")


class _Preparer(Preparer):
    def __call__(self, model: Any, y: Any, x: Any) -> Series:
        if not isinstance(model, StateSpaceModel):
            raise TypeError(
                "a robust fit needs a linear Gaussian model, such as kalman.LocalLevel() or "
                f"kalman.DCRW(), but got {getattr(model, '__name__', type(model).__name__)}"
            )
        return super().__call__(model, y, x)

    def check_size(self, y: np.ndarray, unknowns: int) -> None:
        """The model's own checks suffice: with every parameter fixed, the flags remain to find."""


def fit(
    model: StateSpaceModel,
    y: Any,
    x: Any = None,
    *,
    method: str = "penalised",
    fixed: Fixed = (),
    constraints: SearchSpace | None = None,
    **options: Any,
) -> RobustFit:
    """Estimate a linear Gaussian model's parameters, and find its outliers and breaks.

    The default method lets each row be shifted, y[t] = Z state[t] + shift[t] + noise, and lets
    the state jump, and pays a penalty for each. It minimises ``objective`` at several values of
    λ and selects one. Its answer does not depend on the units or origin of the data.

    Args:
        model: Any linear Gaussian model.
        y: One row per time step, as NumPy, JAX or pandas. NaN means missing.
        x: Known inputs with one row per time step, if the model takes any.
        method: ``"penalised"``; or, for comparison, ``"published"``, ``"classical"``,
            ``"oracle"``, ``"huber"`` or ``"trimmed"``, whose options are in the manual.
        fixed: Names of parameters to hold at the model's values, or a dict of names and values.
            If all are held, only the outliers and breaks are estimated.
        constraints: Domains to search in place of the usual ones, by parameter name.
        **options: Those of the method. The default one takes the following.

            ``select``: ``"default"``, ``"bic"``, or the share of outliers to aim for.

            ``penalty``: λ, or several values to select from. A lone row is flagged if it lies
            about λ standard deviations from what the other rows predict.

            ``breaks``: Whether the state may break; true by default.

            ``break_spacing``: The fewest rows from one break to the next of its kind; 10 by
            default, so that a shorter excursion counts as a run of outliers.

            ``majority_test``: Whether to refuse or doubt a fit whose noise looks like a
            close-fitting minority among outliers; true by default.

    Returns:
        The fit. If it failed, ``converged`` is false and a ``ConvergenceWarning`` says why.
        If it converged but may have taken outliers for noise, it has a ``doubt``, and a
        ``DoubtWarning`` says why.

    Raises:
        ValueError: If the data cannot be fitted; the message names the cause.
    """
    _check_method(method)
    if is_traced((model, y, x)):
        raise TypeError("robust.fit checks values, so it cannot be traced; use robust.estimate")
    prepare = _Preparer(fixed)
    found = METHODS[method](*prepare(model, y, x), prepare.held, constraints, **options)
    result = as_given(found, *deepcopy((y, x)))
    if not result.converged:
        message = f"the robust fit did not converge: {result.message}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    elif result.doubt:
        warnings.warn(f"the robust fit {result.message}", DoubtWarning, stacklevel=2)
    return result


def fit_many(
    model: Any,
    ys: Any,
    x: Any = None,
    *,
    method: str = "penalised",
    fixed: Fixed = (),
    constraints: SearchSpace | None = None,
    chunk_size: int | None = None,
    progress: bool = False,
    **options: Any,
) -> RobustFits:
    """Fit many series. One that fails does not affect the others.

    Args:
        model: One model for all series, or a list of models of one structure.
        ys: An array with a series per row, or a list of series of any lengths.
        x: The inputs of each series, in a list or along a leading axis.
        method: As in ``fit``.
        fixed: As in ``fit``.
        constraints: As in ``fit``.
        chunk_size: The most series to hold on a device at once; by default, what fits memory.
        progress: Whether to show a progress bar.
        **options: As in ``fit``. The oracle's ``outliers`` has an entry for each series.

    Returns:
        The fits, each with its own ``status``. One ``ConvergenceWarning`` reports any failures,
        and one ``DoubtWarning`` any doubts.
    """
    _check_method(method)
    prepare = _Preparer(fixed)
    batch, ys, x = prepare.batch(model, ys, x)
    constraints = by_full_name(next(filter(None, batch.series))[0], constraints)
    options |= {"fixed": prepare.held, "constraints": constraints}
    if method in _RIVALS:
        estimator = _RIVALS[method](**options)
        batch = estimator.prepare_batch(batch)
        stacked = batch.apply(estimator.fit_stack, chunk_size, progress)
    else:
        settings = Settings(**options)
        stacked = batch.map(estimate_stack, settings, chunk_size=chunk_size, progress=progress)
    fits = RobustFits(stacked, batch.lengths, ys, x, batch.errors)
    if not fits.converged.all():
        first = int(fits.converged.argmin())
        message = f"only {fits.converged.sum()} of {len(fits)} robust fits converged"
        warnings.warn(f"{message}; series {first}: {fits.message(first)}", ConvergenceWarning, 2)
    if len(doubted := np.flatnonzero(fits.doubt)):
        message = f"{len(doubted)} of {len(fits)} robust fits are in doubt; series {doubted[0]}"
        warnings.warn(f"{message} {fits.message(doubted[0])}", DoubtWarning, stacklevel=2)
    return fits


def estimate_stack(models: StateSpaceModel, ys: Array, xs: Any, settings: Settings) -> RobustFit:
    """``estimate`` along a leading axis."""
    return loop.each(lambda model, y, x: estimate(model, y, x, settings), models, ys, xs)
