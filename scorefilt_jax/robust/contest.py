"""Where the search stands, and what becomes of each descent's result."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from scorefilt_jax._backend import batching
from scorefilt_jax._core.status import Status
from scorefilt_jax._core.trees import select
from scorefilt_jax.robust import criterion, moves
from scorefilt_jax.robust.descent import Descent, blank, pick, rough_hessian
from scorefilt_jax.robust.evidence import Point, Problem, Smoothed
from scorefilt_jax.robust.plan import Stage, Then
from scorefilt_jax.solvers.minimiser import Hessian

# Fits on the path whose scores are this close are the same fit; the smaller λ is reported.
TIE = 0.01
# A fit to a minority of the rows is given up if it trails by this much for each row. Some rows
# always line up by chance, so it also carries a handicap.
HOPELESS, HANDICAP = 1.25, 15.0
SETTLED, SETTLED_SCALES, MOST_SETTLING = 1e-10, 1e-4, 100


class Solution(NamedTuple):
    """A descent's result, with the λ² and price of a break that it ran under.

    ``value`` is its criterion, infinite if it cannot be the answer.
    """

    point: Point
    hessian: Hessian
    rates: Array
    reference: Array
    value: Array
    row_costs: Array
    status: Array


class Record(NamedTuple):
    """What the path keeps of a solution."""

    vector: Array
    outliers: Array
    n_breaks: Array
    deviance: Array
    criterion: Array
    status: Array

    @classmethod
    def of(cls, solution: Solution, value: Array) -> "Record":
        point = solution.point
        n_breaks = jnp.sum(jnp.any(point.events.breaks, axis=1))
        deviance = point.deviance - point.barrier
        return cls(point.vector, point.events.outliers, n_breaks, deviance, value, solution.status)


class Search(NamedTuple):
    """The last descent's solution, the best so far, and the one ``selected`` from the path.

    Attributes:
        score: What the selected one won by.
        minority: The criterion of a solution in which half the rows or more are bad.
        smoothed: The smoother's results in the last descent.
        report: The same for the chosen solution, with the uncertainty of its parameters.
        swings: (axes, n, m), how far a standard error along each axis moves its states, if the
            report has no covariance to hold that.
        records: An entry for each penalty.
        repeats: How often the present stage has run.
    """

    last: Solution
    best: Solution
    chosen: Solution
    selected: Array
    score: Array
    minority: Array
    smoothed: Smoothed
    report: Smoothed
    swings: Array
    records: Record
    stage: Array
    repeats: Array
    passes: Array

    @classmethod
    def first(cls, problem: Problem, start: Array, penalties: Array) -> "Search":
        worst, zero = jnp.asarray(jnp.inf, start.dtype), jnp.int32(0)
        point, smoothed = blank(problem, start)
        hessian, rates = rough_hessian(problem, start), jnp.zeros(2, start.dtype)
        status = jnp.int32(Status.NO_FINITE_START)
        nothing = Solution(point, hessian, rates, point.spreads, worst, point.spreads, status)
        records = jax.vmap(lambda _: Record.of(nothing, worst))(penalties)
        known = nothing, nothing, nothing
        axes = 0 if problem.keeps_covariance else len(start)
        reports = smoothed, smoothed, jnp.zeros((axes, *smoothed.mean.shape), start.dtype)
        return cls(*known, zero, worst, worst, *reports, records, zero, zero, zero)


class Selection(NamedTuple):
    """How to choose among solutions.

    Attributes:
        penalties: The values of λ². A single one also guides the search itself.
        use_bic: Whether BIC selects from the path, in place of the default criterion.
        share: Unless NaN, the share of outliers to come closest to.
    """

    penalties: Array
    use_bic: Array
    share: Array


class Contest:
    """A descent's result, judged. ``place`` is the stage's on the path."""

    def __init__(
        self, problem: Problem, selection: Selection, stage: Stage, place: Array, end: Descent
    ) -> None:
        self.problem, self.selection, self.then, self.place = problem, selection, stage.then, place
        self.smoothed, point = end.smoothed, end.point
        costs = criterion.criteria(problem, point, end.rates)
        self.value = costs.given if len(selection.penalties) == 1 else costs.default

        def handicap() -> Array:
            patterned = criterion.is_patterned(problem, point)
            return jnp.where(patterned, jnp.inf, HANDICAP).astype(self.value.dtype)

        self.value += batching.if_any(
            self.then == Then.EXAMINE, handicap, jnp.zeros_like(self.value)
        )
        self.reported = jnp.where(selection.use_bic, costs.bic, costs.default)
        self.crowded = criterion.is_crowded(problem, point.events)
        eligible = (end.status != Status.DEGENERATE) & jnp.isfinite(self.value) & ~self.crowded
        value = jnp.where(eligible, self.value, jnp.inf)
        self.new = Solution(
            point, end.search.hessian, end.rates, end.reference, value, costs.rows, end.status
        )

    def is_hopeless(self, state: Search) -> Array:
        behind = (self.value - state.best.value) / self.problem.n_observed
        return (self.then == Then.SCREEN) & ~(behind < HOPELESS)

    def compete(self, state: Search, tried: Array) -> Search:
        """The loser carries on as the last solution, as it may be the better in places."""
        examines = self.then == Then.EXAMINE
        wins = self.new.value < state.best.value - moves.SMALLEST_GAIN
        wins |= jnp.isinf(state.best.point.deviance)
        wins &= ((self.then == Then.COMPETE) | examines) & tried
        last, best = pick(wins, (state.best, self.new), (self.new, state.best))
        minority = jnp.where(examines & self.crowded, self.value, state.minority)
        return state._replace(last=last, best=best, minority=minority, smoothed=self.smoothed)

    def choose(self, state: Search) -> tuple[Search, Array]:
        """Select from the path, finish and settle; and whether settling must go on."""
        new, then, share = self.new, self.then, self.selection.share
        miss = jnp.abs(jnp.sum(new.point.events.outliers) - share * self.problem.n_observed)
        score = jnp.where(jnp.isnan(share), self.reported, miss)
        score = jnp.where(jnp.isfinite(new.value), score, jnp.inf)
        selected = (then == Then.SELECT) & ((self.place == 0) | (score < state.score - TIE))

        # Newton's steps lead nowhere from a point that is no minimum.
        before, after = state.chosen.point, new.point
        settles = (then == Then.SETTLE) & (state.chosen.status == Status.CONVERGED)
        settles &= after.deviance < before.deviance + jnp.where(after.scales.move, 20, 1)
        # Settling leaves what the finishing descent measured and decided.
        new = pick(settles, state.chosen._replace(point=after), new)
        changes = selected | (then == Then.FINISH) | settles
        slot = jnp.where(then == Then.SELECT, self.place, jnp.where(changes, state.selected, -1))
        written, record = (
            jnp.arange(len(self.selection.penalties)) == slot,
            Record.of(new, self.reported),
        )
        state = state._replace(
            chosen=pick(changes, new, state.chosen),
            selected=jnp.where(selected, self.place, state.selected),
            score=jnp.where(selected, score, state.score),
            records=jax.vmap(select, (0, None, 0))(written, record, state.records),
        )
        return state, settles & _has_moved(before, after) & (state.repeats < MOST_SETTLING)

    def report(self, state: Search) -> tuple[Search, Array]:
        """Keep the smoother's results and widen them; and whether an axis is left to perturb."""

        def widened() -> tuple[Smoothed, Array]:
            report, swings, new = state.report, state.swings, self.smoothed
            swing, moved = map(
                jnp.nan_to_num, (new.mean - report.mean, new.signal[0] - report.signal[0])
            )
            spread = report.signal.covariance + moved[:, :, None] * moved[:, None]
            report = report._replace(signal=report.signal._replace(covariance=spread))
            if report.covariance is not None:
                spread = report.covariance + swing[:, :, None] * swing[:, None]
                return report._replace(covariance=spread), swings
            return report, swings.at[state.repeats].set(swing) if len(swings) else swings

        options = [lambda s=s: (s, state.swings) for s in (state.report, self.smoothed)]
        report, swings = jax.lax.switch(
            jnp.maximum(self.then - Then.SETTLE, 0), [*options, widened]
        )
        more = (self.then == Then.PERTURB) & (state.repeats + 1 < len(self.new.point.vector))
        return state._replace(report=report, swings=swings), more


def _has_moved(before: Point, after: Point) -> Array:
    old, new = (point.events.sizes[..., 0, 0] for point in (before, after))
    moved = jnp.any(jnp.abs(after.vector - before.vector) > SETTLED)
    moved |= jnp.any(jnp.abs(new - old) > 100 * SETTLED * new)
    drift = jnp.max(jnp.abs(after.scales.logs - before.scales.logs))
    return jnp.where(after.scales.move, drift > SETTLED_SCALES, moved)
