"""The penalised mean-shift estimator for animals, which rest, forage and fly by turns.

Under Gaussian movement every flight looks like error. So outliers are first proposed under that
model, then the steps get a mobility of their own, and a fix stays flagged only if the animal at
its most active could not explain it. Where the movement proves steady, the first answer stands.
"""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core.constraints import Positive
from scorefilt_jax._core.job import Job, Series
from scorefilt_jax._core.space import Coordinates
from scorefilt_jax._core.trees import select
from scorefilt_jax.kalman import CTCRW
from scorefilt_jax.robust.criterion import Prices, going_rates, is_crowded
from scorefilt_jax.robust.descent import Rules, blank, descend, rough_hessian
from scorefilt_jax.robust.evidence import Problem
from scorefilt_jax.solvers.minimiser import Hessian
from scorefilt_jax.tracks import mobility as movement

HELD, ROUGH, EXACT = math.inf, 1.0, 1e-6
ROUNDS = 6
# The log of each error factor has a Student's t prior: about 0 if the error was stated, and
# otherwise a wider one about a guess from the steps.
PRIOR_DEGREES, VAGUE_SPREAD = 3.0, 3.0


class Then(enum.IntEnum):
    """What follows a stage's descent."""

    NOTHING = 0
    REWEIGH = 1
    SET_ASIDE = 2
    DECIDE = 3


class Stage(NamedTuple):
    """One descent on the penalised objective.

    Attributes:
        tolerance: The deviance within which the parameters count as fitted.
        flags: Whether flags may change.
        penalty: λ²; NaN for the rate that suits the present share of outliers.
        active: Whether every step has at least the animal's active mobility.
        start: Unless negative, the starting values to try in place of the present parameters.
        limit: The most passes of the filter.
        then: What follows.
        may_stop: Whether to go straight to the decision if the movement looks steady.
    """

    tolerance: Any = HELD
    flags: Any = False
    penalty: Any = math.nan
    active: Any = False
    start: Any = -1
    limit: Any = 40
    then: Any = Then.NOTHING
    may_stop: Any = False


def _plan() -> Stage:
    steady = [
        Stage(),
        Stage(flags=True, penalty=16.0, limit=10),
        *[Stage(ROUGH, flags=True)] * 3,
        *(Stage(ROUGH / 10, start=start) for start in range(3)),
        *[Stage(ROUGH / 10, flags=True)] * 2,
        Stage(then=Then.SET_ASIDE),
    ]
    bouts = [
        *[Stage(then=Then.REWEIGH)] * 2,
        Stage(then=Then.REWEIGH, may_stop=True),
        Stage(active=True),
        Stage(flags=True, active=True),
        Stage(ROUGH),
    ]
    end = [Stage(then=Then.REWEIGH), Stage(then=Then.DECIDE), Stage(EXACT, limit=300), Stage()]
    opening = [stage._replace(may_stop=False) for stage in bouts]
    return Stage(*map(np.array, zip(*steady, *opening, *bouts * (ROUNDS - 1), *end, strict=True)))


class Solution(NamedTuple):
    """Free parameters, flags and mobility, with what the last descent learnt about them."""

    vector: Array
    outliers: Array
    mobility: Array
    active: Array
    hessian: Hessian
    deviance: Array
    spreads: Array


class Estimate(NamedTuple):
    """The result for one track: the smoothed states are (n, 4), their covariance (n, 4, 4)."""

    model: CTCRW
    outliers: Array
    mobility: Array
    smoothed: Array
    covariance: Array
    log_likelihood: Array
    status: Array


def estimate(series: Series, robust: Array, stated: Array) -> Estimate:
    """Fit one prepared track. Unless ``robust``, this is the classical Gaussian fit.

    ``stated`` says for each part of the error whether its size was given, or is a mere unit.
    """
    model, y, x, length = series[:4]
    guesses = model.starts(y, x, frozenset())
    # Far below the usual gap, all timescales give the same Brownian motion.
    timescales = Positive(jnp.min(guesses["timescale"]) / 100)
    coordinates = Coordinates(model, model.search_space(y, x) | {"timescale": timescales})
    starts = coordinates.start_vectors(guesses)
    factors = coordinates.slices["observation_variance"]

    def prior(vector: Array) -> Array:
        # Fixes far more precise than the steps between them say next to nothing of their error,
        # and maximum likelihood would then call them exact.
        logs = vector[factors]
        off = jnp.where(stated, logs, (logs - starts[0, factors]) / VAGUE_SPREAD)
        return (PRIOR_DEGREES + 1) * jnp.sum(jnp.log1p(off**2 / PRIOR_DEGREES))

    no_limit = jnp.zeros(2, y.dtype)
    no_breaks = jnp.zeros((0, 4, 2), y.dtype), jnp.zeros((0, 0), bool), 1
    problem = Problem(coordinates, y, x, *no_breaks, no_limit, no_limit, prior, length=length)
    observed = problem.widths > 0
    fresh = rough_hessian(problem, starts[0])

    def stands(now: Solution, steady: Solution) -> Array:
        """Whether the answer under Gaussian movement is the one to keep."""
        crowded = is_crowded(problem, problem.no_events()._replace(outliers=steady.outliers))
        enough = movement.is_steady(now.mobility, now.active) | ~jnp.isfinite(now.deviance)
        return (enough & ~crowded) | ~robust

    def advance(carry: Any, stage: Stage) -> tuple[Any, Array]:
        now, steady, _ = carry
        inputs = x | {"mobility": jnp.maximum(now.mobility, stage.active * now.active)}
        events = problem.no_events()._replace(outliers=now.outliers)
        rate = jnp.where(jnp.isnan(stage.penalty), going_rates(problem, events)[0], stage.penalty)
        allowed = (stage.flags & robust & observed)[:, None]
        prices, one = Prices(rate + now.spreads, rate), jnp.ones_like(rate)
        anew = stage.start >= 0
        end = descend(
            problem._replace(x=inputs),
            jnp.where(anew, starts[stage.start], now.vector),
            events,
            select(anew, fresh, now.hessian),
            Rules(prices, allowed, one, stage.tolerance, stage.limit),
        )
        point = end.point
        found = now._replace(
            vector=point.vector,
            outliers=point.events.outliers,
            hessian=end.search.hessian,
            deviance=point.deviance,
            spreads=point.spreads,
        )
        now = select(anew & ~(found.deviance < now.deviance), now, found)

        def reweighed() -> tuple[Solution, Solution]:
            noise = coordinates.to_model(now.vector).system(inputs).state_covariance
            mobility = movement.reweigh(now.mobility, noise, end.smoothed)
            active = movement.active_level(mobility, observed)
            return now._replace(mobility=mobility, active=active), steady

        def set_aside() -> tuple[Solution, Solution]:
            flags = now.outliers
            doubtful = jnp.where(
                is_crowded(problem, point.events),
                jnp.roll(flags, 1) | jnp.roll(flags, -1),
                movement.trips(flags, y - end.smoothed.mean[:, :2]),
            )
            # Parameters fitted to the rests alone may leave no movement to scale up.
            restarted = now._replace(vector=starts[0], hessian=fresh)
            released = restarted._replace(outliers=flags & ~doubtful)
            return select(jnp.any(flags & doubtful), released, now), now

        def decided() -> tuple[Solution, Solution]:
            return select(stands(now, steady), steady, now), steady

        branches = [lambda: (now, steady), reweighed, set_aside, decided]
        return (*jax.lax.switch(stage.then, branches), end.smoothed), end.status

    point, smoothed = blank(problem, starts[0])
    ones = jnp.ones(len(y), y.dtype)
    first = Solution(starts[0], point.events.outliers, ones, ones[0], fresh, point.deviance, ones)
    plan = _plan()
    stages, decision = jax.tree.map(jnp.asarray, plan), int(np.argmax(plan.then == Then.DECIDE))

    def turn(state: Any) -> Any:
        index, carry, status = state
        stage = jax.tree.map(lambda field: field[index], stages)
        carry, ending = advance(carry, stage)
        skips = stage.may_stop & stands(*carry[:2])
        status = jnp.where(stage.tolerance == EXACT, ending, status)
        return jnp.where(skips, decision, index + 1), carry, status

    _, (last, _, smoothed), status = jax.lax.while_loop(
        lambda state: state[0] < len(plan.then), turn, (0, (first, first, smoothed), jnp.int32(0))
    )
    return Estimate(
        coordinates.to_model(last.vector),
        last.outliers,
        last.mobility,
        smoothed.mean,
        smoothed.covariance,
        (prior(last.vector) - last.deviance) / 2,
        status,
    )


class TrackFit(Job[Estimate]):
    """``estimate`` with its options."""

    robust: Array | np.ndarray
    stated: Array | np.ndarray

    def __call__(self, series: Series) -> Estimate:
        return estimate(series, jnp.asarray(self.robust), jnp.asarray(self.stated))
