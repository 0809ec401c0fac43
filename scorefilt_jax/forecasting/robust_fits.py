"""What a robust fit adds to its linear Gaussian model: its outliers, its breaks, its last state."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import sizes
from scorefilt_jax._backend.host import Numbers, numbers
from scorefilt_jax._backend.programs import Program
from scorefilt_jax._core.protocol import Inputs
from scorefilt_jax._host.verbs import Padded
from scorefilt_jax.forecasting.one_step import Rows, Source, predict_rows
from scorefilt_jax.kalman import State, StateSpaceModel, System


def last_state(fit: Any) -> State:
    mean, covariance = (numbers().asarray(rows)[-1] for rows in (fit.smoothed, fit.covariance))
    return State(mean, covariance, covariance[:, :0])


def predictions(data: Source) -> tuple[Numbers, Rows]:
    """The series with its outliers missing, and the predictions of its rows given its breaks."""
    xp = numbers()
    y = xp.where(xp.asarray(data.robust.outliers), xp.nan, data.y.T).T
    rows, added = Padded.of(data.model, y, data.x), data.robust.break_covariance
    if added is not None:
        added = sizes.padded_inputs(xp.asarray(added), len(rows.y))
    return y, _given_breaks(data.model, rows.y, rows.x, added, rows.length)


class _Given(StateSpaceModel):
    """A system that is already worked out, as a model."""

    matrices: System

    def system(self, x: Inputs = None) -> System:
        return self.matrices


@Program
def _given_breaks(
    model: StateSpaceModel, y: Array, x: Inputs, added: Array | None, length: Any
) -> Rows:
    system = model.system(x)
    if added is not None:
        noise = jnp.broadcast_to(system.state_covariance, added.shape) + added
        varying = system.varying | {"state_covariance"}
        system = system.replace(state_covariance=noise, varying=varying)
    return predict_rows(_Given(system), y, None, length=length)
