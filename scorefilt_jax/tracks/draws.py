"""Tracks drawn from the posterior, by the simulation smoother of Durbin and Koopman (2002)."""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax import Array

from scorefilt_jax._core.arrays import without_flagged
from scorefilt_jax._core.job import Job, Series
from scorefilt_jax._core.protocol import Inputs
from scorefilt_jax._host import driver
from scorefilt_jax.kalman import StateSpaceModel
from scorefilt_jax.kalman.model import Given
from scorefilt_jax.robust import RobustFit
from scorefilt_jax.robust.story import Story

# The rows that are held at once, over all draws.
ROWS_AT_ONCE = 2**21
# A parameter that the data barely show is drawn within this much of its log.
WIDEST = 1.0


class _Draw(Job[Array]):
    """The positions given the data. The ``marks`` are the fit's story, and ``extra`` a key."""

    def __call__(self, series: Series) -> Array:
        (y, x), story, key = series[1:3], series.marks, jax.random.wrap_key_data(series.extra)
        model = Given(story.system(series.model.system(x)))
        made = model.simulate(len(y), key, **series.options)
        rest = model.smooth(without_flagged(y - made.y, story.outliers), **series.options)
        return made.states[:, :2] + rest.fitted


def _models(fit: RobustFit, generator: np.random.Generator, count: int) -> list[StateSpaceModel]:
    """With parameters from the normal approximation to their logs."""
    values = {name: np.asarray(fit.parameters[name]) for name in sorted(fit.std_errors)}
    flat = np.concatenate([np.ravel(value) for value in values.values()])
    spread = np.sqrt(np.diagonal(fit.parameter_covariance))
    scale = np.where(fit.identified, 1 / np.maximum(flat, spread / WIDEST), 0.0)
    covariance = scale[:, None] * fit.parameter_covariance * scale
    logs = generator.multivariate_normal(0 * flat, covariance, count, check_valid="ignore")
    ends = np.cumsum([value.size for value in values.values()])[:-1]

    def model(drawn: np.ndarray) -> StateSpaceModel:
        parts = zip(values.items(), np.split(drawn, ends), strict=True)
        changes = {name: part.reshape(value.shape) for (name, value), part in parts}
        if "persistence" in changes:
            changes["persistence"] = np.minimum(changes["persistence"], 0.999)
        return fit.model.with_parameters(changes)

    return list(map(model, flat * np.exp(logs)))


def positions(
    fit: RobustFit, y: np.ndarray, xs: Sequence[Inputs], generator: np.random.Generator
) -> Iterator[np.ndarray]:
    """A draw (n, 2) at the rows of ``y`` for each of the inputs, under parameters of its own."""
    models = _models(fit, generator, len(xs))
    keys = generator.integers(2**32, size=(len(xs), 2), dtype=np.uint32)
    _, y, first = fit.model.prepare(y, xs[0])
    story = fit.story(len(y)) if first is None else Story(np.zeros(len(y), bool))
    batch = [
        Series(model, y, x and first | x, extra=key, marks=story)
        for model, x, key in zip(models, xs, keys, strict=True)
    ]
    size = max(ROWS_AT_ONCE // len(y), 1)
    for start in range(0, len(batch), size):
        yield from driver.run_many(_Draw(), batch[start : start + size])[:, : len(y)]
