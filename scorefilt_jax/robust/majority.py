"""A test for outliers so many that a Gaussian fit takes them for its noise.

It fits noise of two components twice: freely, and held to shapes that ordinary noise can have.
Only if the free fit is far better are the rows of its wider component suspects.
"""

import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend import loop
from scorefilt_jax._core.linalg import diagonal, inverse_root, matmul
from scorefilt_jax.kalman.system import observed_part
from scorefilt_jax.robust import criterion, mixture
from scorefilt_jax.robust.descent import Descent, pick
from scorefilt_jax.robust.evidence import Problem, break_covariance, without_rows
from scorefilt_jax.robust.mixture import Mixture, Series

# The most that one component's variance may exceed the other's: freely, and in ordinary noise.
CONTRAST, ORDINARY_CONTRAST = 1000.0, 10.0
# The same for the distance between their means, over the sum of their standard deviations.
SEPARATION, ORDINARY_SEPARATION, SKEWED_SEPARATION = 12.0, 1.6, 0.7
# The most that the variance of a ring may exceed that of the scatter about it.
THINNEST_RING = 100.0
# Of two components side by side whose variances are closer than this, the larger is the good one.
ALIKE = 5.0
# The free fit must win by this much deviance, and by this much more for each value.
MARGIN, MARGIN_PER_VALUE = 12.0, 0.005
# Against Gaussian noise alone, which gains that much by chance in one series of a hundred.
GAUSSIAN_MARGIN = 10.0
NEARLY_HALF, DISAGREEMENT = 0.45, 0.15
# Good rows come in stretches if being one has this correlation from row to row.
STRETCHES = 0.05
CANDIDATES, FEWEST_ROUNDS, ROUNDS = 24, 2, 12
# A mixture is a place in a unit cube, whose axes give its share of rows, contrast, thinness or
# separation, whole variance, and two factors on the state noise. This one is the Gaussian fit.
GAUSSIAN = np.array([0.5, 0.0, 0.0, 0.5, 3**-0.5, 0.0])
CENTRED, SIDEWAYS, ORDINARY = range(3)


class Trial(NamedTuple):
    """A mixture's deviance, kind and place, and each row's log odds for its second component."""

    deviance: Array
    sideways: Array
    place: Array
    log_odds: Array


class Finding(NamedTuple):
    """What the best mixture says of a Gaussian fit.

    Attributes:
        wide: (n,), the rows that are flagged or in its wider component.
        lead: Its gain on Gaussian noise, as a multiple of the margin.
        closest: The variance of its narrower component, as a share of the whole.
        sure: Whether neither ordinary noise nor a pattern in time explains it.
    """

    wide: Array
    lead: Array
    closest: Array
    sure: Array

    @classmethod
    def blank(cls, problem: Problem) -> "Finding":
        zero = jnp.zeros((), problem.y.dtype)
        return cls(jnp.zeros(len(problem.y), bool), zero, zero + 1, jnp.asarray(False))

    @property
    def suspects(self) -> Array:
        return self.wide & self.sure


def _in_noise_units(
    problem: Problem, fit: Descent, start: Array, left_out: Array
) -> tuple[Series, Array, Array]:
    """The series, the fit's residuals (n, p), and which of its columns have noise.

    Residuals are zero where missing or left out. In a column with no noise, as of an
    autoregression, the state's shocks take in the outliers, so they stand for the series.
    """
    point, to_model, spread = fit.point, problem.coordinates.to_model, fit.smoothed.covariance[0]
    system = to_model(point.vector).system(problem.x).looking_ahead()
    spare = to_model(start).system(problem.x).state_covariance
    y = without_rows(problem.y, left_out)
    noisy = jnp.any(diagonal(system.observation_covariance).reshape(-1, y.shape[1]) > 0, axis=0)

    def ahead(mean: Array, row: dict) -> Array:
        matrices = system.matrices(row)
        return matmul(matrices.transition, mean) + matrices.state_offset

    def whitened(y: Array, mean: Array, shock: Array, row: dict) -> tuple[Array, Array, Array]:
        target, observation, noise = observed_part(y, system.matrices(row))
        root = inverse_root(noise + jnp.diag(~noisy))[0]
        target = jnp.where(noisy, target, matmul(observation, shock))
        observation = jnp.where(noisy[:, None], observation, 0.0)
        residual = target - matmul(observation, mean)
        return matmul(root, target), matmul(root, observation), matmul(root, residual)

    shocks = point.means - jnp.roll(jax.vmap(ahead)(point.means, system.per_row()), 1, axis=0)
    explained = jnp.any(point.events.breaks, axis=1) | (np.arange(len(y)) == 0)
    rows = y, point.means, jnp.where(explained[:, None], 0.0, shocks), system.per_row()
    targets, observations, residuals = jax.vmap(whitened)(*rows)
    seen = (~jnp.isnan(y)).astype(y.dtype)
    # A noise variance that is held fixed has not grown to take in the outliers.
    size = jnp.sqrt(jnp.sum(residuals**2, axis=0) / jnp.sum(seen, axis=0))
    size = jnp.where((size > 1.25) | ~noisy, size, 1.0)
    series = Series(
        targets / size,
        observations / size[:, None],
        seen,
        system.replace(
            initial_mean=point.means[0],
            initial_covariance=2 * jnp.max(size, where=noisy, initial=1) ** 2 * spread,
        ),
        jnp.roll(break_covariance(problem.directions, point.events.sizes), -1, axis=0),
        spare.reshape(-1, *spread.shape).mean(axis=0),
        problem.length,
    )
    return series, residuals, noisy


def _shape(residuals: Array, seen: Array) -> tuple[Array, Array]:
    """The residuals' correlation, and one standard deviation along a line that may split them.

    The line follows the least Gaussian series and those that move with it.
    """
    if residuals.shape[1] == 1:
        return jnp.ones((1, 1), seen.dtype), jnp.ones(1, seen.dtype)
    moments = residuals.T @ residuals
    second = diagonal(moments)
    correlation = moments * jax.lax.rsqrt(second[:, None] * second)
    count, third, fourth = jnp.sum(jnp.stack([seen, residuals**3, residuals**4]), axis=1)
    # Kurtosis less squared skewness is 3 for a Gaussian, and 1 for two points.
    flatness = count * (fourth - third**2 / second) / (3 * second**2)
    weights = correlation[jnp.argmax(flatness + 1 / flatness)]
    line = matmul(correlation, weights)
    return correlation, line * jax.lax.rsqrt(matmul(weights, line))


def _share(place: Array) -> Array:
    return 0.04 + 0.92 * place[0]


def _made_ordinary(place: Array, sideways: Array, only_gaussian: Array) -> Array:
    """The nearest mixture that ordinary noise could have."""
    reach = math.log(ORDINARY_CONTRAST, CONTRAST)
    # Skewed noise may have a sharp peak, if that lies at one side of the rest with no gap between.
    skewed = place[2] > math.log(1 + SKEWED_SEPARATION, 1 + SEPARATION)
    either_way = jnp.where(skewed, place[1], jnp.clip(place[1], (1 - reach) / 2, (1 + reach) / 2))
    contrast = jnp.where(sideways, either_way, jnp.minimum(place[1], reach))
    # A flat top takes a ring, with plenty of rows inside it.
    thinness = jnp.log(4 + 10 * _share(place)) / (contrast * math.log(CONTRAST))
    limit = jnp.where(sideways, math.log(1 + ORDINARY_SEPARATION, 1 + SEPARATION), thinness)
    contrast = jnp.where(only_gaussian, sideways / 2, contrast)
    limit, axes = jnp.where(only_gaussian, 0, limit), np.arange(len(place))
    return jnp.where(axes == 1, contrast, jnp.minimum(place, jnp.where(axes == 2, limit, 1)))


def _mixture(place: Array, sideways: Array, shape: tuple[Array, Array]) -> Mixture:
    """The components share a centre, or lie ``sideways`` and differ along one line only."""
    share = _share(place)
    log_contrast = math.log(CONTRAST) * jnp.where(sideways, 2 * place[1] - 1, place[1])
    log_most = jnp.where(
        sideways, math.log(1 + SEPARATION), jnp.minimum(log_contrast, math.log(THINNEST_RING))
    )
    # One exponential compiles sooner than several.
    logs = log_contrast / 2, log_most * place[2], math.log(2) * (2 * place[3] - 1)
    ratio, extent, whole = jnp.exp(jnp.stack(logs))
    contrast = ratio**2
    scatter = contrast / jnp.where(sideways, 1, extent)
    apart = jnp.where(sideways, (extent - 1) * (1 + ratio), 0.0)
    deviation = jnp.sqrt(whole / (share + (1 - share) * (contrast + share * apart**2)))
    unit, (correlation, line) = deviation**2, shape
    varying = jnp.where(sideways, line[:, None] * line, correlation)
    second = np.array([False, True])
    return Mixture(
        jnp.log(jnp.where(second, 1 - share, share)),
        jnp.where(second, share, share - 1)[:, None] * apart * deviation * line,
        correlation + (unit * jnp.where(second, scatter, 1) - 1)[:, None, None] * varying,
        unit * (contrast - scatter) * correlation,
        3 * jnp.where(second, unit * jnp.minimum(contrast, 1) * place[5] ** 3, place[4] ** 2),
    )


def _openings() -> np.ndarray:
    """The first round of each free search: the Gaussian fit, and the likely forms of trouble."""
    centred = list(itertools.product((0.1, 0.25, 0.45, 0.7), (0.3, 0.55, 0.8), (0.0, 0.8)))
    forms = (0.5, 0.55), (0.7, 0.5), (0.75, 0.0), (0.9, 0.0)
    sideways = [(share, *form) for share in (0.2, 0.4, 0.65) for form in forms]
    sideways += [(1 - share, 1 - contrast, apart) for share, contrast, apart in sideways]
    places = np.tile([0, 0, 0, 0.5, 0.5, 0.2], (2, CANDIDATES, 1))
    places[..., :3] = centred, sideways
    places[0, 0] = GAUSSIAN
    return places


def _contest(
    series: Series, shape: tuple[Array, Array], margin: Array, only_gaussian: Array
) -> tuple[Trial, Array, Array]:
    """The best free mixture, and the deviances of the Gaussian fit and the best ordinary mixture.

    The cross-entropy method, with fixed draws, searches the centred kind, the sideways kind and
    then the ordinary. Each search stops once it is unlikely to change the verdict.
    """
    dtype = series.y.dtype
    half = np.random.default_rng(0).normal(size=(ROUNDS, CANDIDATES // 2, len(GAUSSIAN)))
    draws = jnp.asarray(np.concatenate([half, -half], axis=1), dtype)
    ranks = np.maximum(np.log((CANDIDATES / 4 + 0.5) / np.arange(1, CANDIDATES + 1)), 0)
    elite, openings = jnp.asarray(ranks / ranks.sum(), dtype), jnp.asarray(_openings(), dtype)

    def improve(state: Any) -> Any:
        task, turn, free, gaussian, plain, best, (centre, width) = state
        ordinary, opening = task == ORDINARY, (task == CENTRED) & (turn == 0)
        sideways = jnp.where(ordinary, free.sideways, task == SIDEWAYS)
        centre = jnp.where(turn > 0, centre, jnp.where(ordinary, free.place, 0.5))
        width = jnp.where(turn > 0, width, jnp.where(ordinary, 0.2, 0.3))
        places = jnp.clip(centre + width * draws[turn], 0, 1)
        places = jnp.where((turn == 0) & ~ordinary, openings[jnp.int32(sideways)], places)
        tamed = jax.vmap(_made_ordinary, (0, None, None))(places, sideways, only_gaussian)
        places = jnp.where(ordinary, tamed, places)
        mixtures = jax.vmap(_mixture, (0, None, None))(places, sideways, shape)
        deviances, log_odds = loop.each(lambda one: mixture.run(series, one), mixtures)

        deviances, order = jax.lax.sort_key_val(
            jnp.where(jnp.isfinite(deviances), deviances, jnp.inf), jnp.arange(CANDIDATES)
        )
        places = places[order]
        trial = Trial(deviances[0], sideways, places[0], log_odds[order[0]])
        free = pick(~ordinary & (trial.deviance < free.deviance), trial, free)
        best = jnp.where(turn > 0, jnp.minimum(best, trial.deviance), trial.deviance)
        gaussian = jnp.where(opening, deviances[jnp.argmin(order)], gaussian)
        plain = jnp.where(ordinary, jnp.minimum(plain, best), gaussian)
        # A free search must gain on the Gaussian fit, and catch up with the other free one.
        later, lead = turn + 1 - FEWEST_ROUNDS, plain - free.deviance
        hope = jnp.maximum(margin * jnp.minimum(later / 4, 1), lead * later / ROUNDS)
        promising = (later < 0) | (best < plain - hope)
        undecided = lead > margin
        close = (later < 2) | (lead < 3 * margin + 0.1 * jnp.sum(series.seen))
        goes_on = (turn + 1 < ROUNDS) & jnp.where(ordinary, undecided & close, promising)
        following = jnp.where((task == SIDEWAYS) & ~undecided, ORDINARY + 1, task + 1)
        cloud = elite @ places, jnp.sqrt(0.3 * width**2 + 0.6 * elite @ (places - centre) ** 2)
        task, turn = jnp.where(goes_on, task, following), jnp.where(goes_on, turn + 1, 0)
        return task, turn, free, gaussian, plain, best, cloud

    worst = jnp.asarray(jnp.inf, dtype)
    place = jnp.asarray(GAUSSIAN, dtype)
    nothing = Trial(worst, jnp.asarray(False), place, jnp.zeros(len(series.y), dtype))
    first = CENTRED, 0, nothing, worst, worst, worst, (place, place)
    return jax.lax.while_loop(lambda state: state[0] <= ORDINARY, improve, first)[2:5]


def _lagged_sums(values: Array, seen: Array) -> tuple[Array, Array]:
    """For each column (n, p) and lag, the sum of products and the number of pairs in it."""
    spectra = jnp.fft.rfft(jnp.stack([values.T, seen.T]), 2 * len(values))
    sums, pairs = jnp.fft.irfft(spectra * spectra.conj())
    return sums, pairs


def _has_a_pattern(residuals: Array, seen: Array, good: Array, used: Array) -> Array:
    """Whether a season that the model lacks, or a changing variance, explains the two components.

    The first makes the residuals repeat at some lag. The second puts the good rows in stretches.
    """
    n, count = len(residuals), jnp.sum(used)
    labels = jnp.where(used, good - jnp.sum(good) / count, 0.0).astype(seen.dtype)
    sums, pairs = _lagged_sums(
        jnp.column_stack([residuals, labels]), jnp.column_stack([seen, used])
    )
    # A correlation must be large, and large beside its sampling error.
    needed = jnp.maximum(0.5 * pairs, 4 * jnp.sqrt(jnp.maximum(pairs, 1)))
    periodic = jnp.any((sums * pairs[:, :1] > needed * sums[:, :1])[:-1, 2 : n // 2 + 1])

    # The filter's errors tie neighbouring labels together, so the lags start at 2.
    spans = np.arange(2, min(22, n))[:, None] < np.array([7, 12, 22])
    totals, counts = jnp.stack([sums[-1], pairs[-1]])[:, 2 : 2 + len(spans)] @ spans.astype(
        sums.dtype
    )
    needed = jnp.maximum(STRETCHES * counts, 3.3 * jnp.sqrt(counts))
    return periodic | jnp.any(totals * count > needed * sums[-1, 0])


def examine(problem: Problem, fit: Descent, start: Array, only_gaussian: Array) -> Finding:
    """Look for two components in what a Gaussian fit takes for its noise.

    Args:
        problem: The series.
        fit: The fit, whose flagged rows are left out.
        start: Free parameters whose state noise can stand in if the fit's has vanished.
        only_gaussian: Whether no other noise counts as ordinary.
    """
    # A low λ cuts the tails off Gaussian noise, so rows that only such a λ flags are put back.
    events = fit.point.events
    plausible = only_gaussian & (fit.point.distances < criterion.going_rates(problem, events)[0])
    left_out = events.outliers & ~plausible
    series, residuals, noisy = _in_noise_units(problem, fit, start, left_out)
    margin = MARGIN_PER_VALUE * jnp.sum(series.seen)
    margin += jnp.where(only_gaussian, GAUSSIAN_MARGIN, MARGIN)
    shape = _shape(residuals, series.seen)
    free, gaussian, ordinary = _contest(series, shape, margin, only_gaussian)

    observed = problem.widths > 0
    used, second = observed & ~left_out, free.log_odds > 0
    unit = jnp.ones((1, 1), residuals.dtype)
    shares = _mixture(free.place, free.sideways, (unit, unit[0])).covariances.ravel()
    # A variance that is small beside the whole is poorly known.
    variances = shares + 0.05
    alike = (variances[0] < ALIKE * variances[1]) & (variances[1] < ALIKE * variances[0])
    more = jnp.sum(jnp.where(used, 2 * second - 1, 0)) > 0
    good = used & (second == (free.sideways & jnp.where(alike, more, variances[1] < variances[0])))
    # Rows that fit closely by holding one exact value are rounded or stuck, not accurate.
    votes = jnp.where(problem.y[1:] == problem.y[:-1], 1, -1)
    tied = jnp.sum(jnp.where((good[1:] & good[:-1])[:, None], votes, 0)) > 0
    sure = (ordinary > free.deviance + margin) & ~_has_a_pattern(residuals, series.seen, good, used)
    # Shocks to the state are real, whatever their shape.
    sure &= jnp.all(noisy) & ~tied
    lead = (jnp.where(only_gaussian, ordinary, gaussian) - free.deviance) / margin
    return Finding(observed & ~good & (only_gaussian | ~tied), lead, jnp.min(shares), sure)


def is_outvoted(problem: Problem, suspects: Array, outliers: Array) -> Array:
    """Whether half the rows are suspects, or nearly half are and a fit's flags disagree."""
    count, n = jnp.sum(suspects), problem.n_observed
    disagree = jnp.sum(suspects != outliers) > DISAGREEMENT * count
    return (count >= NEARLY_HALF * n) & (disagree | (2 * jnp.sum(suspects | outliers) >= n))
