"""The search for the penalised estimate, as a pure function of one series."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._core.status import Status
from scorefilt_jax._core.trees import member, select
from scorefilt_jax.kalman.passes import Smoothed
from scorefilt_jax.robust import criterion, majority, moves
from scorefilt_jax.robust.descent import Descent, Rules, blank, descend, pick, rough_hessian
from scorefilt_jax.robust.evidence import Events, Point, Problem
from scorefilt_jax.robust.majority import Finding
from scorefilt_jax.robust.plan import START, Stage, Then, plan
from scorefilt_jax.robust.rounding import shows_rounding
from scorefilt_jax.solvers.minimiser import Hessian

# Fits on the path whose scores are this close are the same fit; the smaller λ is reported.
TIE = 0.01


class Solution(NamedTuple):
    """A descent's result, with the λ² and price of a break that it ran under."""

    point: Point
    hessian: Hessian
    rates: Array
    run_savings: Array
    charge: Array
    status: Array


class Record(NamedTuple):
    """What the path keeps of a solution."""

    vector: Array
    outliers: Array
    n_breaks: Array
    deviance: Array
    criterion: Array
    status: Array


class Search(NamedTuple):
    """The last stage's solution, the best so far, and the one ``selected`` from the path.

    ``findings`` are those on the noise of the first fit, and of the chosen one. ``records`` has
    an entry for each penalty.
    """

    last: Solution
    best: Solution
    chosen: Solution
    selected: Array
    score: Array
    reference: Array
    findings: tuple[Finding, Finding]
    smoothed: Smoothed
    records: Record
    stage: Array
    passes: Array

    @property
    def suspects(self) -> Array:
        return self.findings[0].suspects


def _is_sound(solution: Solution) -> Array:
    """Whether the deviance is one that another solution's can be compared with."""
    return (solution.status != Status.DEGENERATE) & (solution.status != Status.NO_FINITE_START)


def _is_eligible(problem: Problem, solution: Solution, state: Search) -> Array:
    """A solution must flag under half the rows, and may not give suspects back to the noise."""

    def keeps(solution: Solution) -> Array:
        flagged = solution.point.events.outliers & state.suspects
        return 2 * jnp.sum(flagged) >= jnp.sum(state.suspects)

    crowded = criterion.is_crowded(problem, solution.point.events)
    return _is_sound(solution) & ~crowded & (keeps(solution) | ~keeps(state.best))


def _wins(problem: Problem, new: Solution, state: Search) -> Array:
    """Whether a solution is better than the best so far."""

    def rank(solution: Solution) -> Array:
        value = criterion.unit_free_deviance(solution.point, state.reference) + solution.charge
        return jnp.where(_is_sound(solution) & ~jnp.isnan(value), value, jnp.inf)

    return _is_eligible(problem, new, state) & (rank(new) < rank(state.best) - moves.SMALLEST_GAIN)


def _begin(problem: Problem, state: Search, stage: Stage, rates: Array, flaggable: Array) -> Events:
    last, best = state.last.point, state.best.point
    prices = criterion.Prices(rates[0] + state.reference, rates[1])
    naming = rates[0] - criterion.outlier_cost(problem.y.shape[1])

    def costs(solution: Solution) -> Array:
        savings = solution.run_savings + naming * (solution.run_savings > 0)
        return solution.point.row_deviances + prices.of_rows(solution.point.events) - savings

    def trimmed() -> Events:
        events = moves.trim(problem, last, flaggable, stage.share, stage.gross)
        first = state.findings[0]
        count, wanted = jnp.sum(first.wide), jnp.where(first.sure, stage.suspects, stage.unsure)
        usable = wanted & (first.lead > 1) & (count > 0) & (2 * count < problem.n_observed)
        return events._replace(outliers=jnp.where(usable, first.wide, events.outliers))

    options = [
        problem.no_events,
        lambda: last.events,
        lambda: best.events,
        lambda: state.chosen.point.events,
        trimmed,
        lambda: moves.widen(best.events, flaggable),
        lambda: moves.clear(best.events),
        lambda: moves.cross(
            problem, best.events, last.events, costs(state.best) - costs(state.last)
        ),
    ]
    return jax.lax.switch(stage.begin, options)


def _rates(problem: Problem, state: Search, stage: Stage, penalty: Array) -> Array:
    flag, split = criterion.going_rates(problem, state.best.point.events)
    set_rate = criterion.outlier_cost(problem.y.shape[1]) + stage.surcharge
    flag = jnp.where(jnp.isnan(penalty), flag, penalty)
    rates = jnp.stack([jnp.where(jnp.isnan(set_rate), flag, set_rate), stage.discount * split])
    return jnp.where(stage.then >= Then.FINISH, state.chosen.rates, rates)


def _run(problem: Problem, starts: Array, state: Search, stage: Stage, rates: Array) -> Descent:
    prices = criterion.Prices(rates[0] + state.reference, rates[1])
    observed = problem.widths > 0
    flaggable = observed & jnp.isfinite(state.reference)
    breakable = stage.breaks & observed & (jnp.arange(len(observed)) > jnp.argmax(observed))
    columns = [stage.flags & flaggable, *[breakable] * len(problem.directions)]
    settles = stage.then == Then.SETTLE
    # Newton's steps lead nowhere from a point that is no minimum.
    limit = jnp.where(settles & (state.chosen.status != Status.CONVERGED), 1, stage.limit)
    modes = stage.then == Then.FINISH, settles
    rules = Rules(prices, jnp.stack(columns, 1), stage.flexibility, stage.tolerance, limit, *modes)

    known = state.last, state.best, state.chosen
    vector = jnp.concatenate([jnp.stack([s.point.vector for s in known]), starts])[stage.parameters]
    hessians = *(solution.hessian for solution in known), rough_hessian(problem, vector)
    hessian = member(
        jax.tree.map(lambda *h: jnp.stack(h), *hessians), jnp.minimum(stage.parameters, START)
    )
    return descend(problem, vector, _begin(problem, state, stage, rates, flaggable), hessian, rules)


def _record(solution: Solution, value: Array) -> Record:
    point = solution.point
    n_breaks = jnp.sum(jnp.any(point.events.breaks, axis=1))
    deviance = point.deviance - point.barrier
    return Record(point.vector, point.events.outliers, n_breaks, deviance, value, solution.status)


class Stages(NamedTuple):
    """Find a good solution, follow it to each λ² in ``penalties``, and select one.

    Attributes:
        problem: The series, which may have been centred.
        y: The series as given, for the smoother's final results.
        starts: Starting values of the free parameters, a row each.
        penalties: The values of λ². A single one also guides the search itself.
        use_bic: Whether BIC selects, in place of the default criterion.
        share: Unless NaN, the share of outliers to come closest to.
    """

    problem: Problem
    y: Array
    starts: Array
    penalties: Array
    use_bic: Array
    share: Array

    @property
    def plan(self) -> Stage:
        return plan(len(self.starts), len(self.penalties))

    def first(self) -> Search:
        problem, start = self.problem, self.starts[0]
        nan, zero = jnp.asarray(jnp.nan, self.y.dtype), jnp.int32(0)
        point, smoothed = blank(problem, start)
        hessian, rates = rough_hessian(problem, start), jnp.zeros(2, self.y.dtype)
        status = jnp.int32(Status.NO_FINITE_START)
        nothing = Solution(point, hessian, rates, point.spreads, nan, status)
        records = jax.vmap(lambda _: _record(nothing, nan))(self.penalties)
        known = nothing, nothing, nothing
        findings = (Finding.blank(problem),) * 2
        return Search(*known, zero, nan, point.spreads, findings, smoothed, records, zero, zero)

    def is_done(self, state: Search) -> Array:
        return state.stage == len(self.plan.then)

    def advance(self, state: Search) -> Search:
        """Run the next stage."""
        problem, penalties, stages = self.problem, self.penalties, self.plan
        stage = member(jax.tree.map(jnp.asarray, stages), state.stage)
        place = jnp.maximum(state.stage - int(np.argmax(stages.then == Then.PATH)), 0)
        given = penalties[0] if len(penalties) == 1 else jnp.asarray(jnp.nan, self.y.dtype)
        data = jnp.where(stage.then == Then.REPORT, self.y, problem.y)
        penalty = jnp.where(stage.then == Then.PATH, penalties[place], given)
        rates = _rates(problem, state, stage, penalty)
        end = _run(problem._replace(y=data), self.starts, state, stage, rates)
        point, reference = end.point, state.reference
        savings = criterion.run_savings(problem, point, reference)
        charges = criterion.charges(problem, point.events, savings, given)
        charge = charges.given if len(penalties) == 1 else charges.default
        refers, settles = stage.then == Then.REFERENCE, stage.then == Then.SETTLE
        status = jnp.where(settles, state.chosen.status, end.status)
        new = Solution(point, end.search.hessian, rates, savings, charge, status)

        examines, finishes = stage.then == Then.EXAMINE, stage.then == Then.FINISH
        finding = jax.lax.cond(
            (examines | finishes) & ~problem.exempt & ~shows_rounding(problem, point.vector),
            lambda: majority.examine(problem, end, self.starts[0], only_gaussian=finishes),
            lambda: Finding.blank(problem),
        )
        wins = (stage.then == Then.COMPETE) & _wins(problem, new, state)
        # The loser of a contest carries on, as it may be the better in places.
        last = pick(wins, state.best, pick(refers | examines, state.last, new))

        value = criterion.unit_free_deviance(point, reference)
        value += jnp.where(self.use_bic, charges.bic, charges.default)
        miss = jnp.abs(jnp.sum(point.events.outliers) - self.share * problem.n_observed)
        score = jnp.where(jnp.isnan(self.share), value, miss)
        score = jnp.where(_is_eligible(problem, new, state), score, jnp.inf)
        selected = (stage.then == Then.PATH) & ((place == 0) | (score < state.score - TIE))
        slot = jnp.where(settles, state.selected, jnp.where(stage.then == Then.PATH, place, -1))
        written = jnp.arange(len(penalties)) == slot
        return Search(
            last,
            pick(wins, new, state.best),
            pick(selected | finishes | settles, new, state.chosen),
            jnp.where(selected, place, state.selected),
            jnp.where(selected, score, state.score),
            jnp.where(refers, criterion.row_reference(problem, point.spreads), reference),
            (
                pick(examines, finding, state.findings[0]),
                pick(finishes, finding, state.findings[1]),
            ),
            end.smoothed,
            jax.vmap(select, (0, None, 0))(written, _record(new, value), state.records),
            state.stage + 1,
            state.passes + end.passes,
        )

    def status(self, state: Search) -> Array:
        outliers = state.chosen.point.events.outliers
        outvoted = majority.is_outvoted(self.problem, state.suspects, outliers)
        return jnp.where(outvoted, Status.TOO_MANY_OUTLIERS, state.chosen.status)
