"""One-step predictive distributions of the rows of a series: residuals, scores and risk."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.arrays import missing_rows
from scorefilt_jax._host.labels import Labels
from scorefilt_jax.densities.base import scipy_stats
from scorefilt_jax.forecasting import backtests, checks, one_step
from scorefilt_jax.forecasting.marginals import Marginals
from scorefilt_jax.forecasting.one_step import Rows


@dataclass(frozen=True, eq=False, repr=False)
class Predictive:
    """The distribution F[t] of each row given the rows before it.

    Results are shaped and labelled like the data; with several columns they are those of each
    column alone, except for ``log_score``. A row with no distribution, because its refit failed
    or a Kalman filter's start is still diffuse, is NaN in all of them.
    """

    _model: Any
    _rows: Rows
    _y: np.ndarray
    _labels: Labels

    @functools.cached_property
    def usable(self) -> np.ndarray:
        """Whether each row has a distribution."""
        return self._rows.usable()

    @property
    def y(self) -> Any:
        """The rows that are predicted."""
        return self._labels.attach(self._y, like_data=True)

    @property
    def name(self) -> str:
        """The model in a few words."""
        return self._model.describe()

    @property
    def density(self) -> Any:
        """The family, or ``None`` for a Kalman model."""
        return one_step.density_of(self._model)

    @property
    def has_distribution(self) -> bool:
        """Whether more than ``log_score`` is available."""
        return one_step.is_known(self._model)

    @functools.cached_property
    def _marginals(self) -> Marginals:
        if not self.has_distribution:
            raise ValueError(
                f"{self.name} has no distribution function, so of its predictions "
                "only the log score can be computed"
            )
        if not self.usable.any():
            raise ValueError("no row has a predictive distribution")
        return one_step.marginals_of(self.density, self._rows.take(self.usable))

    @functools.cached_property
    def _observed(self) -> tuple[np.ndarray, np.ndarray]:
        """The usable values with medians in the gaps, and a zero or NaN to add to results."""
        y = self._y[self.usable].astype(float).ravel()
        circular = self.density is not None and self.density.SUPPORT.circular
        gaps = 0 * y
        if circular or np.isnan(y).any():
            median = self._marginals.quantile(0.5)
            y = np.where(np.isnan(y), median, y)
            y = median + np.angle(np.exp(1j * (y - median))) if circular else y
        return y, gaps

    def _by_row(self, values: np.ndarray) -> Any:
        rows = np.full(self._y.shape, np.nan)
        rows[self.usable] = values.reshape(-1, *self._y.shape[1:])
        return self._labels.attach(rows, like_data=True)

    def quantile(self, probability: float) -> Any:
        """The smallest value at which F[t] reaches ``probability``."""
        return self._by_row(
            self._marginals.quantile(checks.probability(probability, "probability"))
        )

    def interval(self, level: float = 0.9) -> tuple[Any, Any]:
        """Limits with equal tails. For counts they are whole, and hold at least ``level``."""
        tail = (1 - checks.probability(level, "level")) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def mean(self) -> Any:
        """The expected value of each row; NaN where there is none."""
        return self._by_row(self._marginals.mean())

    def value_at_risk(self, level: float = 0.01, tail: str = "lower") -> Any:
        """The value beyond which a row falls with probability ``level``.

        It is a quantile on the scale of the data, so for returns it is negative. Use
        ``tail="upper"`` if the data are losses.
        """
        return self.quantile(1 - level if checks.tail_side(level, tail) > 0 else level)

    def expected_shortfall(self, level: float = 0.01, tail: str = "lower") -> Any:
        """The mean of the quantiles beyond the value at risk; infinite if that tail has no mean."""
        side = checks.tail_side(level, tail)
        limit = self._marginals.quantile(1 - level if side > 0 else level)
        return self._by_row(limit + side * self._marginals.tail_area(limit, side) / level)

    def _tails(self, key: Array | int) -> tuple[np.ndarray, np.ndarray]:
        """The PIT and one minus it, each accurate where it is small."""
        distribution, (y, gaps) = self._marginals.distribution, self._observed
        below, above = distribution.cdf(y), distribution.sf(y)
        support = None if self.density is None else self.density.SUPPORT
        if support is not None and (support.discrete or support.atom is not None):
            before = y - 1 if support.discrete else np.nextafter(y, -np.inf)
            # A draw for every row, so that the others keep theirs when one is unusable.
            share = checks.generator(key).random(self._y.shape)[self.usable].ravel()
            below = share * below + (1 - share) * distribution.cdf(before)
            above = share * above + (1 - share) * distribution.sf(before)
        return below + gaps, above + gaps

    def pit(self, key: Array | int = 0) -> Any:
        """F[t](y[t]), which is uniform and independent if the model is right.

        Where F[t] jumps, as for counts, the value is drawn evenly from the jump, using ``key``.
        """
        return self._by_row(self._tails(key)[0])

    def quantile_residuals(self, key: Array | int = 0) -> Any:
        """Φ⁻¹ of the PIT: independent and standard normal if the model is right."""
        below, above = self._tails(key)
        smaller = np.maximum(np.minimum(below, above), np.finfo(float).tiny)
        return self._by_row(np.copysign(scipy_stats().norm.isf(smaller), below - above))

    def log_score(self) -> Any:
        """Minus the log density of each whole row; lower is better."""
        seen = ~missing_rows(self._y)
        return self._labels.attach(np.where(self.usable & seen, -self._rows.log_densities, np.nan))

    def crps(self) -> Any:
        """The ranked probability score ∫ (F[t](z) − 1{y[t] ≤ z})² dz; lower is better."""
        marginals, (y, gaps) = self._marginals, self._observed
        return self._by_row(marginals.tail_area(y, -1, 2) + marginals.tail_area(y, 1, 2) + gaps)

    def backtest(
        self, level: float = 0.01, tail: str = "lower", *, lags: int = 4, key: Array | int = 0
    ) -> backtests.Backtest:
        """``forecasting.backtest`` of these rows against their value at risk.

        A count that equals its value at risk is an exceedance at random, just often enough for
        the expected share to be ``level``.
        """
        limits = np.asarray(self.value_at_risk(level, tail))
        chances = np.asarray(self._by_row(self._tails(key)[tail == "upper"]))
        hits = np.where(np.isnan(chances), np.nan, chances < level)
        return backtests.of_exceedances(hits, limits, level, lags, backtests.SIMULATIONS, key)

    def __repr__(self) -> str:
        return f"<Predictive of {self.name}; {len(self._y)} rows>"


def predictive(source: Any, y: Any = None, x: Any = None) -> Predictive:
    """The one-step predictive distributions along a series, at fixed parameters.

    For a fit's own series the parameters have seen every row; ``rolling`` gives the same out of
    sample. A robust fit's outliers are treated as missing, and its breaks as known.

    Args:
        source: A result of ``fit`` or ``robust.fit``, or a model.
        y: The series, for a model. With a fit, a series to use in place of the fitted one.
        x: The inputs of the rows of ``y``.
    """
    data = one_step.source_of(source, y, x)
    if data.robust is None:
        y, rows = data.y, one_step.compiled_rows(data.model, data.y, data.x)
    else:
        y = np.where(np.asarray(data.robust.outliers), np.nan, data.y.T).T
        rows = _rows_given_breaks(data.model, y, data.x, data.robust.break_covariance)
    return Predictive(data.model, jax.device_get(rows), y, Labels.of(data.given_y))


@Program
def _rows_given_breaks(model: Any, y: Any, x: Any, added: Array | None) -> Rows:
    system = model.system(x)
    if added is not None:
        noise = jnp.broadcast_to(system.state_covariance, added.shape) + added
        varying = system.varying | {"state_covariance"}
        system = system.replace(state_covariance=noise, varying=varying)
    return one_step.predict_rows(one_step.Given(system), y, None)
