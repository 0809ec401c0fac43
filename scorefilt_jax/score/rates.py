"""Learning rates that change with time."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._core import linalg
from scorefilt_jax._core.arrays import as_parameter
from scorefilt_jax._core.constraints import Constraint, Positive
from scorefilt_jax._core.module import Converted
from scorefilt_jax.densities import Density
from scorefilt_jax.densities.panel import Panel
from scorefilt_jax.score import covariance
from scorefilt_jax.score.updates import Implicit
from scorefilt_jax.solvers.regression import gram


class Row(NamedTuple):
    """What a rule may look at.

    Attributes:
        model: The ``ScoreFilter`` that asks.
        density: Its density, with this row's static parameters.
        signal: The density's predicted state.
        design: This row's regressors if the state holds moving coefficients, else ``None``.
        y: The observation; a placeholder if it is missing, and then the rate is not used.
        observed: Whether ``y`` is real.
        x: This row of the inputs.
    """

    model: Any
    density: Density
    signal: Array
    design: Array | None
    y: Array
    observed: Array
    x: Any


class RateRule(eqx.Module):
    """Supplies the learning rate for each row. Pass one as ``ScoreFilter(learning_rate=...)``.

    ``tune`` moves every float array of a rule. Those named in ``constraints`` are parameters of
    the model, as ``learning_rate.<name>``: they stay in their domains, and ``fit`` moves them too.
    """

    def start(self, model: Any) -> Any:
        """The rule's memory before the first row: a pytree of float arrays, or ``None``."""
        return None

    @abc.abstractmethod
    def __call__(self, memory: Any, row: Row) -> tuple[Array, Any]:
        """The rate for this row (a number, a diagonal or a matrix), and the next memory."""

    def constraints(self) -> dict[str, Constraint]:
        """The domains of the fields that are parameters."""
        return {}

    def weights(self) -> Self:
        """The rule with ``None`` for all but the other arrays that ``tune`` should move."""
        floats = eqx.filter(self, eqx.is_inexact_array)
        names = list(self.constraints())
        return eqx.tree_at(
            lambda rule: [getattr(rule, n) for n in names], floats, [None] * len(names)
        )

    def starts(self, rate: Array, gain: Array, persistence: Array) -> dict[str, Array]:
        """Parameters that act like this constant diagonal rate, ``gain`` / information."""
        return {}

    def check(self, model: Any) -> None:
        """Raise ``ValueError`` if the rule does not suit the model."""


def shaped_like(diagonal: Array, like: Array) -> Array:
    """A value for each coordinate, as a number, a diagonal or a matrix like ``like``."""
    if like.ndim == 0:
        return jnp.mean(diagonal)
    diagonal = jnp.broadcast_to(diagonal, like.shape[:1])
    return linalg.as_matrix(diagonal, len(like)) if like.ndim == 2 else diagonal


class KalmanRate(RateRule):
    """The rate that makes a score filter of a Gaussian mean the Kalman filter.

    It follows the covariance of a state with the model's persistence Φ and noise Q::

        C[t|t−1] = Φ C[t−1|t−1] Φᵀ + Q        C[t|t] = (C[t|t−1]⁻¹ + J)⁻¹

    where J is the information of the row. An implicit update gets the rate C[t|t−1] and an
    explicit one C[t|t]. For other densities J is taken at the prediction.

    Args:
        state_covariance: Q, as a number, a diagonal or a matrix.
        initial_covariance: The covariance one step before the first row. The default is that of
            the stationary state, so a unit root needs a value.
    """

    state_covariance: Array
    initial_covariance: Array | None

    def __init__(self, state_covariance: Any, initial_covariance: Any = None) -> None:
        self.state_covariance = as_parameter(state_covariance)
        given = initial_covariance is not None
        self.initial_covariance = as_parameter(initial_covariance) if given else None

    def check(self, model: Any) -> None:
        if model.lags != (1,) or model.score_lags or model.leverage is not None:
            raise ValueError("KalmanRate needs a model with one lag, no score lags and no leverage")
        if model.update.scaling:
            raise ValueError("KalmanRate already weighs the information, so scaling must be 0")
        unsized = model.regressors == "moving" and not model.mean.ndim
        for name in ("state_covariance", "initial_covariance"):
            if (value := getattr(self, name)) is not None:
                covariance.check(value, None if unsized else model.mean.size, name)
        covariance.check_start(model.persistence, self.initial_covariance)

    def start(self, model: Any) -> Array:
        return covariance.first_prediction(
            model.persistence, self.state_covariance, self.initial_covariance, model.mean.size
        )

    def __call__(self, memory: Array, row: Row) -> tuple[Array, Array]:
        gained, design = _information(row)
        updated = covariance.condition(memory, jnp.where(row.observed, gained, 0.0), design)[0]
        rate = memory if isinstance(row.model.update, Implicit) else updated
        following = covariance.propagate(updated, row.model.persistence, self.state_covariance)
        return rate.reshape(2 * row.model.mean.shape), following

    def constraints(self) -> dict[str, Constraint]:
        return {"state_covariance": covariance.domain(self.state_covariance)}

    def weights(self) -> Self:
        return eqx.filter(self, False)

    def starts(self, rate: Array, gain: Array, persistence: Array) -> dict[str, Array]:
        # The noise that holds the predicted variance at this rate.
        noise = rate * (1 - persistence**2 / (1 + gain))
        return {"state_covariance": shaped_like(noise, self.state_covariance)}


def _information(row: Row) -> tuple[Array, Array | None]:
    """That of a row and the design that it acts through; a panel's is of the state itself."""
    if not isinstance(row.density, Panel) or row.design is None:
        return covariance.information(row.density, row.y, row.signal), row.design
    design = row.design.reshape(len(row.y), -1, row.design.shape[-1])
    cells = row.density.each_observed(covariance.information, row.y, row.signal)
    return gram(cells.reshape(*design.shape[:2], -1), design), None


class NetworkRate(RateRule):
    """A learning rate steered by any Equinox module, such as a small ``eqx.nn.MLP``.

    ``ScoreFilter(learning_rate=module)`` wraps the module in this rule. It gets three unit-free
    inputs for each moving parameter of the density: the size of the standardised score at the
    prediction, the mean of earlier scores in this one's direction (large after a shift of the
    level), and the mean size of earlier scores. It returns a number, or one for each coordinate
    of the state, and the rate is ``base · exp(output)``, softly held within e^±6 of ``base``.

    Args:
        module: Maps a vector of 3 · (number of moving parameters) inputs to the output.
        base: The rate when the output is zero: a number or a diagonal.
    """

    module: Callable[[Array], Array]
    base: Converted = eqx.field(default=0.1, converter=as_parameter)

    def check(self, model: Any) -> None:
        count = self.start(model).size // 2 * 3
        inputs = jax.ShapeDtypeStruct((count,), model.mean.dtype)
        advice = (
            f"a learning-rate module must map {count} inputs to one number or one per coordinate "
            f"of the state, as eqx.nn.MLP({count}, 'scalar', 8, 1, key=key) does"
        )
        try:
            shape = eqx.filter_eval_shape(self.module, inputs).shape
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{advice}; for other inputs, subclass RateRule ({error})") from error
        if shape not in ((), (1,), model.mean.shape):
            raise ValueError(f"{advice}, but this one returns shape {shape}")
        if self.base.shape not in ((), model.mean.shape):
            raise ValueError(f"base must be a number or have the state's shape, {model.mean.shape}")

    def start(self, model: Any) -> Array:
        return jnp.zeros((2, *model.density.state_shape), model.mean.dtype)

    def __call__(self, memory: Array, row: Row) -> tuple[Array, Array]:
        fisher = row.density.fisher(row.signal)
        if fisher is None:
            unit = jnp.sqrt(self.base if row.design is None else jnp.mean(self.base))
        else:
            unit = jax.lax.rsqrt(linalg.diagonal(fisher) if fisher.ndim else fisher)
        surprise = jnp.arcsinh(unit * row.density.score(row.y, row.signal))
        size = jnp.sqrt(1 + surprise**2) - 1
        inputs = jnp.stack([size, 3 * memory[0] * jnp.tanh(surprise), memory[1]])
        output = self.module(jnp.ravel(inputs))
        output = output.reshape(()) if output.size == 1 else output
        rate = jnp.broadcast_to(self.base * jnp.exp(6 * jnp.tanh(output / 6)), row.model.mean.shape)
        recent = memory + 0.3 * (jnp.stack([surprise, size]) - memory)
        return rate, jnp.where(row.observed, recent, memory)

    def constraints(self) -> dict[str, Constraint]:
        return {"base": Positive()}

    def starts(self, rate: Array, gain: Array, persistence: Array) -> dict[str, Array]:
        return {"base": shaped_like(rate, self.base)}
