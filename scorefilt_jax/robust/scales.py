"""Noise whose size moves with time: a factor on the state's variance, and one on the rows'.

The log of each factor is a hidden Markov chain on a ladder of levels, which mostly stays put,
sometimes moves a rung and rarely leaps. A smoother's residuals are its data. Their marginal
likelihood chooses how restless the chain is, and prices the path.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from scorefilt_jax._backend import loop

# Each rung doubles the variance.
RUNG = float(np.log(2))
LEVELS, MOST_RAISED = RUNG * np.arange(-16, 16), RUNG * 12
# The chances of moving a rung in one row.
RATES = (0.004, 0.02, 0.08, 0.3)
ERRATIC = 0.05
# The deviance by which a moving scale must beat a steady one.
MARGIN = 3.0


class Form(NamedTuple):
    """How the scales may move.

    Attributes:
        chains: Whether there may be one for the state's noise, for the rows', and for both.
        leaps: The chance of a leap to any level, as a multiple of that of moving a rung.
        degrees: The residuals count as Student's t with these degrees of freedom.
    """

    chains: ArrayLike
    leaps: ArrayLike = 0.005
    degrees: ArrayLike = 40.0


STATE, ROWS, BOTH = map(Form, np.eye(3, dtype=bool))
EITHER = Form(np.ones(3, bool))
# A state that rests and jumps by turns, as a bank balance does.
JUMPY = STATE._replace(leaps=1.0)
# Two that stand for the scales at hand: estimated again in their own form, or left as they are.
OWN = Form(np.zeros(3, bool))
UNCHANGED = OWN._replace(degrees=0.0)


class Scales(NamedTuple):
    """The factors, each of whose logs averages zero: the model's variances are the typical ones.

    Attributes:
        logs: (n, 2), those of the factors on the two variances.
        quiet: (n,), the first of them as judged from only the quieter side of each row.
        spread: (n,), the posterior variance of the less certain one.
        rates: (3,), those of the chains; zero for one that is not used.
        leaps: As in their ``Form``.
        cost: What the path adds to the criterion.
    """

    logs: Array
    quiet: Array
    spread: Array
    rates: Array
    leaps: Array
    cost: Array

    @classmethod
    def steady(cls, like: Array) -> "Scales":
        """For a series with the rows and type of ``like``."""
        logs, zero = jnp.zeros((len(like), 2), like.dtype), jnp.zeros((), like.dtype)
        return cls(logs, logs[:, 0], logs[:, 0], jnp.zeros(3, like.dtype), zero + OWN.leaps, zero)

    @property
    def move(self) -> Array:
        return jnp.any(self.rates > 0)

    @property
    def is_erratic(self) -> Array:
        """Whether the state leaps so often that no one jump is a break."""
        return jnp.max(self.rates) * self.leaps > ERRATIC

    @property
    def form(self) -> Form:
        """With a chain for each noise, unless they share one."""
        return Form(
            (self.rates[2] > 0) == BOTH.chains, self.leaps, jnp.full_like(self.leaps, OWN.degrees)
        )


class Shocks(NamedTuple):
    """What a smoother shows of the two noises at each row, both (n, 2).

    ``revealed`` counts the dimensions of a noise that the data show, of ``width`` in all, and
    ``sizes`` is their mean square over the model's variance. The log-likelihood has the slope
    revealed (size / factor - 1) / 2 in the log of a factor.
    """

    sizes: Array
    revealed: Array
    width: int
    length: Array | None

    def log_likelihoods(self, logs: Array, form: Form) -> Array:
        """At each of the ``logs`` along a last axis."""
        degrees = form.degrees / self.width
        tails = (degrees + 1) * jnp.log(1 + self.sizes[..., None] * (jnp.exp(-logs) / degrees))
        return -self.revealed[..., None] * (logs + tails) / 2


class Ladder(NamedTuple):
    """The likelihood (n, 3, levels) of the shocks under each chain, less the log ``offset``.

    ``steady`` is the greatest log-likelihood of a scale that stays put.
    """

    shocks: Shocks
    form: Form
    levels: Array
    weights: Array
    offset: Array
    steady: Array

    @classmethod
    def of(cls, shocks: Shocks, form: Form) -> "Ladder":
        # The ladder is raised by whole rungs until it reaches the largest shock.
        top = jnp.ceil(jnp.log2(jnp.max(jax.lax.stop_gradient(shocks.sizes)))) * RUNG
        levels = jnp.asarray(LEVELS, top.dtype) + jnp.clip(top - float(LEVELS[-1]), 0, MOST_RAISED)
        each = shocks.log_likelihoods(levels, form)
        each = jnp.concatenate([each, each[:, :1] + each[:, 1:]], axis=1)
        peak, whole = jax.lax.stop_gradient(jnp.max(each, axis=2, keepdims=True)), each.sum(axis=0)
        # A steady scale has to find its level too, so the chain is not charged for that.
        plausible = jnp.sum(jnp.exp(whole - jnp.max(whole, axis=1, keepdims=True)), axis=1)
        offset = jnp.sum(peak, axis=(0, 2)) + jnp.log(len(LEVELS) / plausible)
        return cls(shocks, form, levels, jnp.exp(each - peak), offset, jax.vmap(_summit)(whole))

    def _filter(self, rates: Array, reverse: bool = False) -> tuple[Array, Array]:
        """The chances of the levels before each row, and the marginal log-likelihood.

        ``rates`` is (..., 3). A chain is the same in reverse.
        """
        rates, leaps = rates[..., None], self.form.leaps * rates[..., None]

        def step(before: Array, weight: Array) -> tuple[Array, tuple[Array, Array]]:
            joint = before * weight
            likelihood = jnp.sum(joint, axis=-1)
            below = jnp.concatenate([joint[..., :1], joint[..., :-1]], axis=-1)
            above = jnp.concatenate([joint[..., 1:], joint[..., -1:]], axis=-1)
            moved = (1 - rates - leaps) * joint + rates / 2 * (below + above)
            return moved / likelihood[..., None] + leaps / len(LEVELS), (before, likelihood)

        first = jnp.full((*rates.shape[:-1], len(LEVELS)), 1 / len(LEVELS), self.weights.dtype)
        before, likelihoods = loop.scan(step, first, self.weights, reverse, self.shocks.length)[1]
        # The loop leaves zeros for padding.
        return before, self.offset + jnp.log(jnp.where(likelihoods > 0, likelihoods, 1)).sum(axis=0)

    def best_rates(self) -> Array:
        """Zero for the chains that are not allowed, or not worth their cost."""
        rates = jnp.asarray(RATES, self.weights.dtype)
        gains = 2 * (self._filter(jnp.stack([rates] * 3, axis=1))[1] - self.steady) - MARGIN
        best = jnp.maximum(jnp.max(gains, axis=0), 0.0) * self.form.chains
        used = (best > 0) & ((best[2] > best[0] + best[1]) == BOTH.chains)
        return jnp.where(used, rates[jnp.argmax(gains, axis=0)], 0.0)

    def smooth(self, rates: Array) -> Scales:
        """The mean path. Its cost is what it gains on the marginal likelihood, by overfitting."""
        used, revealed = rates > 0, self.shocks.revealed
        some, moves = jnp.where(used, rates, RATES[0]), used[:2] | used[2]
        (before, marginal), after = self._filter(some), self._filter(some, reverse=True)[0]

        def mean_logs(chances: Array, power: int = 1) -> Array:
            logs = _mean(self.levels**power, chances, axis=2)
            return jnp.where(used[2], logs[:, 2:], logs[:, :2])

        posterior = before * self.weights * after
        logs = mean_logs(posterior)
        spread = jnp.max(mean_logs(posterior, 2) - logs**2, axis=1, where=moves, initial=0.0)
        fit = jnp.sum(self.shocks.log_likelihoods(logs[..., None], self.form), axis=(0, 2))
        cost = jnp.sum(2 * fit, where=moves) + jnp.sum(MARGIN - 2 * marginal, where=used)
        centre = _mean(logs, jnp.where(used[2], revealed.sum(axis=1, keepdims=True), revealed), 0)
        quiet = jnp.minimum(mean_logs(before), mean_logs(after))
        logs, quiet = (jnp.where(moves, values - centre, 0.0) for values in (logs, quiet))
        return Scales(
            logs, quiet[:, 0], spread, rates, jnp.asarray(self.form.leaps, logs.dtype), cost
        )


def _mean(values: Array, weights: Array, axis: int) -> Array:
    total = jnp.sum(weights, axis=axis)
    return jnp.sum(values * weights, axis=axis) / jnp.where(total > 0, total, 1.0)


def _summit(values: Array) -> Array:
    """The top of a parabola through the highest value and its neighbours."""
    centre = jnp.clip(jnp.argmax(values), 1, len(values) - 2)
    left, top, right = jax.lax.dynamic_slice_in_dim(values, centre - 1, 3)
    bend = jnp.maximum(2 * top - left - right, jnp.abs(right - left) + 1e-9)
    return top + (right - left) ** 2 / (8 * bend)
