"""Regression whose coefficients follow random walks."""

from collections.abc import Sequence
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.constraints import Positive
from scorefilt_jax._core.model import parameter
from scorefilt_jax._core.module import Converted
from scorefilt_jax.kalman.model import StateSpaceModel, as_columns
from scorefilt_jax.kalman.ready import per_series
from scorefilt_jax.kalman.starts import step_variance
from scorefilt_jax.kalman.system import System


class Regression(StateSpaceModel):
    """One series regressed on the inputs ``x``, (n,) or (n, k), with moving coefficients.

        β[t] = β[t-1] + N(0, diag(coefficient_variance))
        y[t] = β[t] · (1, x[t]) + N(0, observation_variance)

    The state is β, the intercept first, and starts diffuse.

    Args:
        coefficient_variance: One number, or one for each coefficient. At 0 a coefficient is
            constant, and if all are, the filter is recursive least squares.
        observation_variance: One number.
        intercept: Whether to put a column of ones before ``x``.
    """

    coefficient_variance: Converted = parameter(Positive(closed=True), default=0.01)
    observation_variance: Converted = parameter(Positive(closed=True), default=1.0)
    intercept: bool = eqx.field(default=True, static=True)

    def _design(self, x: Any) -> Any:
        if x is None or isinstance(x, dict) or x.ndim > 2:
            raise ValueError("Regression needs x: an array with a column for each regressor")
        arrays = np if isinstance(x, np.ndarray) else jnp
        return arrays.pad(as_columns(x), ((0, 0), (int(self.intercept), 0)), constant_values=1)

    def _variances(self, x: Any) -> Array:
        size = self._design(x).shape[1]
        return per_series(self.coefficient_variance, size, "coefficient_variance")

    def prepare(self, y: Any, x: Any = None) -> tuple[Self, Any, Any]:
        model = self.with_parameters({"coefficient_variance": self._variances(x)})
        return StateSpaceModel.prepare(model, y, x)

    def system(self, x: Any = None) -> System:
        variances = self._variances(x)
        return System(
            np.eye(len(variances)),
            jnp.diag(variances),
            self._design(x)[:, None],
            self.observation_variance,
            varying="observation",
        )

    def ignores_origin(self) -> bool:
        return self.intercept

    def effects(self, names: Sequence[str]) -> dict[str, int]:
        return {name: i for i, name in enumerate([*["intercept"] * self.intercept, *names])}

    def check_fittable(self, y: np.ndarray, x: Any, fixed: frozenset[str]) -> None:
        super().check_fittable(y, x, fixed)
        design = self._design(x)[~np.isnan(np.ravel(y))]
        norms = np.linalg.norm(design, axis=0)
        tolerance = np.finfo(design.dtype).eps ** 0.5
        if not norms.all() or np.linalg.matrix_rank(design / norms, tolerance) < len(norms):
            hint = "; if x holds a constant, pass intercept=False" if self.intercept else ""
            raise ValueError(f"the regressors are collinear on the observed rows{hint}")

    def starts(self, y: Array, x: Any, fixed: frozenset[str]) -> dict[str, Array]:
        """Share out the variance of the steps that a least-absolute-deviations fit leaves."""
        y = jnp.ravel(y) - (jnp.nanmedian(y) if self.intercept else 0.0)
        seen = ~jnp.isnan(y)
        design = jnp.where(seen[:, None], self._design(x), 0.0)
        squares = jnp.sum(design**2, axis=0) / jnp.sum(seen)
        design, target = design / jnp.sqrt(squares), jnp.nan_to_num(y)
        steps = step_variance(y[:, None])[0]

        def reweight(_: int, residuals: Array) -> Array:
            weighted = design.T / jnp.sqrt(residuals**2 + 1e-6 * steps)
            return target - design @ linalg.solve_definite(weighted @ design, weighted @ target)

        residuals = jax.lax.fori_loop(0, 10, reweight, target)
        left = step_variance(jnp.where(seen, residuals, jnp.nan)[:, None])[0]
        left = jnp.where(left > 0, left, steps)
        moving, noise = jnp.array([0.02, 0.0005, 0.3]), jnp.array([0.4, 0.5, 0.1])
        return {
            "coefficient_variance": moving[:, None] * left / squares / len(squares),
            "observation_variance": (noise * left).reshape(3, *self.observation_variance.shape),
        }
