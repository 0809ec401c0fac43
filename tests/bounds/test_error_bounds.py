"""Bounds on the mean squared error, and tuning by them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize

import scorefilt_jax as sf
from scorefilt_jax import bounds
from scorefilt_jax.bounds import Correct, Misspecified
from scorefilt_jax.densities import Bernoulli, Density, Normal, Parameter, Poisson

PENALTY = np.array([[3, 0.6], [0.6, 2]])
PERSISTENCE = np.array([[0.8, 0.15], [-0.1, 0.7]])
MEAN = np.array([0.5, -0.3])
NOISE = np.array([[0.09, 0.03], [0.03, 0.05]])
UPDATES = [sf.Implicit(), sf.Explicit()]


class Sech(Density):
    """Two coordinates with score r + tanh r, so the curvature lies between 1 and 2."""

    PARAMETERS = (Parameter("centre", default=np.zeros(2)),)
    row_shape = (2,)

    def log_pdf(self, y, p):
        return -jnp.sum((y - p.centre) ** 2 / 2 + jnp.log(jnp.cosh(y - p.centre)))

    def curvatures(self, p):
        return {"centre": (1.0, 2.0)}


def two_states(update, persistence=PERSISTENCE, rate=None):
    rate = np.linalg.inv(PENALTY) if rate is None else rate
    return sf.ScoreFilter(Sech(), update, MEAN, persistence, rate)


def level(variance=2.0, update=None, persistence=1.0, rate=0.1):
    return sf.ScoreFilter(Normal(variance=variance), update, 0.0, persistence, rate)


RIGHT = Correct(NOISE, 1.70408)
WRONG = Misspecified((2 * np.sin(0.1)) ** 2, 1.0, 3.39800)


@pytest.mark.parametrize(
    ("update", "known", "stretch", "expected"),
    [
        (sf.Implicit(), RIGHT, 0.766411, (0.58739, 0.88737, 0.66316, 0.40600, 1.8442)),
        (sf.Explicit(), RIGHT, 0.695217, (0.67869, 2.16498, 0.66316, 0.40600, 4.4379)),
        (sf.Implicit(), WRONG, 0.766411, (0.58739, 1.76945, 0.92955, 2.81536, 7.5400)),
        (sf.Explicit(), WRONG, 0.695217, (0.60765, 5.06255, 0.85150, 3.64764, 15.083)),
    ],
)
def test_four_scenarios(update, known, stretch, expected):
    bound = bounds.mse(two_states(update), known)
    (a, b, c, d), unit = bound.coefficients(), bound.largest_rate
    np.testing.assert_allclose((a, b / unit, c, d / unit, bound.asymptotic / unit), expected, 4e-5)
    assert bound.stability.rate == pytest.approx(stretch * 0.814346, rel=2e-6)
    assert (b + a * d) / (1 - a * c) == pytest.approx(bound.asymptotic)
    assert bound.filtered(200) == pytest.approx(bound.asymptotic)
    assert bound.predicted(200) == pytest.approx(bound.asymptotic_predicted)
    # Choosing the Young parameters afresh at each step can only improve on fixed ones.
    share = (a * c) ** np.arange(1, 201)
    fixed = share * bound.initial + (1 - share) * bound.asymptotic
    assert np.all(bound.filtered(np.arange(1, 201)) <= fixed * (1 + 1e-12))


def test_local_level_is_tuned_to_the_kalman_variance_and_its_bound_is_exact():
    known, predicted = Correct(0.5), (0.5 + np.sqrt(0.25 + 4)) / 2
    implicit, explicit = (bounds.tune(level(update=update), known) for update in UPDATES)
    assert implicit.learning_rate == pytest.approx(predicted, rel=1e-13)
    assert explicit.learning_rate == pytest.approx(predicted - 0.5, rel=1e-13)
    assert bounds.mse(implicit, known).asymptotic == pytest.approx(0.780776, abs=1e-6)
    assert bounds.mse(explicit, known).asymptotic == pytest.approx(0.780776, abs=1e-6)
    assert bounds.mse(level(rate=0.4), known).asymptotic == pytest.approx(14.5 / 11)
    for model in (implicit, level(rate=0.4)):
        simulated = bounds.simulated_mse(model, known, 60, paths=20_000)
        bound = bounds.mse(model, known)
        np.testing.assert_allclose(simulated, bound.filtered(np.arange(1, 61)), rtol=0.04)
        assert np.mean(simulated[25:]) == pytest.approx(bound.asymptotic, rel=0.01)


def test_tuning_for_an_unknown_kind_of_state_picks_a_corner():
    model = level(1 / 0.7, persistence=0.5)
    known = Misspecified(0.4**2, np.inf, 1.9, 3.0)
    tuned = bounds.tune(model, known)
    assert (tuned.persistence, tuned.mean) == (1, 3)
    assert tuned.learning_rate == pytest.approx(1.035547, abs=1e-6)
    assert bounds.mse(tuned, known).asymptotic == pytest.approx(1.629543, abs=1e-6)

    confined = Misspecified(0.4**2, 1.5, 1.9, 3.0)
    tuned = bounds.tune(model, confined)
    assert tuned.persistence == 0
    assert tuned.learning_rate == pytest.approx(0.7 * 1.5 / 1.9)
    assert bounds.mse(tuned, confined).asymptotic == pytest.approx(1.9 * 1.5 / (1.9 + 0.49 * 1.5))


def test_tuning_does_not_depend_on_units_or_on_scaling():
    plain = bounds.tune(level(persistence=0.8), Correct(0.5)).learning_rate
    tiny = bounds.tune(level(2e-20, persistence=0.8), Correct(0.5e-20)).learning_rate
    scaled = bounds.tune(level(update=sf.Implicit(1), persistence=0.8), Correct(0.5)).learning_rate
    np.testing.assert_allclose([tiny * 1e20, scaled * 2], plain, rtol=1e-12)
    assert plain == pytest.approx(0.64 * 2 * plain / (2 + plain) + 0.5)  # Riccati's equation


def test_descent_over_a_full_matrix_is_as_good_as_a_simplex_search():
    # No multiple of the identity makes this persistence a contraction.
    persistence = np.array([[0.8, 6.0], [0.0, 0.5]])
    turn = np.array([[0.8, -0.6], [0.6, 0.8]])
    persistence = turn @ persistence @ turn.T
    tuned = bounds.tune(two_states(sf.Explicit(), persistence), RIGHT)

    def bound(entries):
        factor = np.array([[entries[0], 0], entries[1:]])
        model = tuned.with_parameters({"learning_rate": factor @ factor.T})
        return min(bounds.mse(model, RIGHT).asymptotic, 1e9)

    start = np.linalg.cholesky(tuned.learning_rate)[np.tril_indices(2)]
    searched = optimize.minimize(bound, 0.95 * start, method="Nelder-Mead")
    assert bound(start) <= searched.fun * (1 + 1e-5) < 1e3
    assert abs(tuned.learning_rate[0, 1]) > 1e-3


def test_poisson_has_a_crude_bound_and_refuses_tuning():
    known = Correct(0.15**2)
    model = sf.ScoreFilter(Poisson(), None, 0.0, 0.98, 0.12)
    information = np.exp(0.15**2 / (1 - 0.98**2) / 2)
    expected = (information * 0.12**2 + 0.15**2) / (1 - 0.98**2)
    assert bounds.mse(model, known).asymptotic == pytest.approx(expected, rel=1e-12)
    assert expected == pytest.approx(1.05, abs=0.005)
    with pytest.raises(ValueError, match="least at a learning rate of 0"):
        bounds.tune(model, known)


@pytest.mark.parametrize(
    ("model", "known", "cause"),
    [
        (sf.ScoreFilter(Poisson(), sf.Explicit()), Correct(0.1), "arbitrarily steep"),
        (sf.ScoreFilter(Poisson(), persistence=1.0), Correct(0.1), "offset the persistence"),
        (sf.ScoreFilter(Poisson()), Misspecified(0.1, 1.0), "give score_covariance"),
        (level(persistence=0.99), Misspecified(0.1), "only with persistence 1"),
        (level(update=sf.Explicit(), rate=5.0), Correct(0.1), "overshoot"),
        (sf.ScoreFilter(Normal(), lags=(1, 2)), Correct(0.1), "one lag"),
        (sf.ScoreFilter(Normal(), regressors="inside"), Misspecified(0.1, 1.0), "inside"),
    ],
)
def test_a_failed_assumption_gives_infinity_and_is_named(model, known, cause):
    bound = bounds.mse(model, known)
    assert bound.asymptotic == bound.asymptotic_predicted == np.inf
    assert cause in bound.reason


def test_an_unstable_filter_still_has_a_growing_bound_at_each_step():
    frozen = bounds.mse(level(rate=0.0), Correct(0.5), initial_error=1.0)
    np.testing.assert_allclose(frozen.filtered([1, 10, 100]), [1.5, 6, 51])
    assert bounds.mse(sf.ScoreFilter(Poisson(), sf.Explicit()), Correct(0.1)).filtered(1) == np.inf


def test_the_gradient_matches_finite_differences():
    def bound(numbers):
        rate = np.linalg.inv(PENALTY) + numbers[0] * np.array([[1, 0.3], [0.3, -0.5]])
        model = two_states(sf.Explicit(), PERSISTENCE * numbers[1], rate)
        return bounds.mse(model, Misspecified(numbers[2], 1.0, 3.398)).asymptotic

    def counts(rate):
        return bounds.mse(sf.ScoreFilter(Poisson(), learning_rate=rate), Correct(0.1)).asymptotic

    point = np.array([0.01, 0.9, 0.04])
    slopes = [(bound(point + step) - bound(point - step)) / 2e-7 for step in 1e-7 * np.eye(3)]
    np.testing.assert_allclose(jax.jit(jax.grad(bound))(point), slopes, rtol=1e-6)
    slope = (counts(0.2 + 1e-6) - counts(0.2 - 1e-6)) / 2e-6
    assert jax.jit(jax.grad(counts))(0.2) == pytest.approx(slope, rel=1e-6)


def definite(rng, size):
    factor = rng.normal(size=(2, 4))
    return size * factor @ factor.T / 4


def scalar_model(density, update, rng):
    rate = np.exp(rng.uniform(-3, 0.7)) / min(density.curvature()[1], 10)
    persistence = rng.choice([1.0, rng.uniform(-1, 1), rng.uniform(0.8, 1)])
    return sf.ScoreFilter(density, update, rng.normal(), persistence, rate)


def vector_model(update, rng):
    persistence = rng.choice([np.eye(2), 0.7 * np.eye(2) + 0.2 * rng.normal(size=(2, 2))])
    return two_states(update, persistence, definite(rng, 0.3) + 0.1 * np.eye(2))


def sech_noise(rng, shape):
    """Draws from exp(-r²/2) / cosh r, by rejection."""
    draws = rng.normal(size=2 * np.prod(shape))
    return draws[rng.random(len(draws)) < 1 / np.cosh(draws)][: np.prod(shape)].reshape(shape)


@eqx.filter_jit
def filtered_paths(model, ys):
    return jax.vmap(model.filter)(ys).filtered


# A model, observations given the states, and the score's variance if the density is wrong.
CASES = {
    "bernoulli": (
        lambda rng: scalar_model(Bernoulli(), sf.Explicit(), rng),
        lambda rng, states: 1.0 * (rng.logistic(size=states.shape) < states),
        None,
    ),
    "poisson": (
        lambda rng: scalar_model(Poisson(), sf.Implicit(), rng),
        lambda rng, states: 1.0 * rng.poisson(np.exp(states)),
        None,
    ),
    "implicit": (
        lambda rng: vector_model(sf.Implicit(), rng),
        lambda rng, states: states + sech_noise(rng, states.shape),
        1.70408,
    ),
    "explicit": (
        lambda rng: vector_model(sf.Explicit(), rng),
        lambda rng, states: states + rng.standard_t(6, states.shape),
        3.398,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_no_random_model_errs_by_more_than_its_bound(case):
    (draw, observe, score_variance), rng, ratios = CASES[case], np.random.default_rng(4), []
    for trial in range(30):
        model, paths, steps = draw(rng), 500, np.arange(1, 41)
        mean, size = np.atleast_1d(model.mean), model.mean.size
        if size == 2 and trial % 2:
            # The state circles round the mean, which no autoregression of the model describes.
            radius, turn = rng.uniform(0.2, 2), rng.uniform(0, 0.5)
            known = Misspecified((2 * radius * np.sin(turn / 2)) ** 2, radius**2, score_variance)
            angles = rng.uniform(0, 2 * np.pi, (paths, 1)) + turn * steps
            states = mean + radius * np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        else:
            noise = definite(rng, np.exp(rng.uniform(-5, -2)))[:size, :size]
            known = Correct(noise.reshape(2 * model.mean.shape), score_variance)
            transition, spread = np.atleast_2d(model.persistence), 0 * noise
            if np.abs(np.linalg.eigvals(transition)).max() < 1:
                spread = linalg.solve_discrete_lyapunov(transition, noise)
            deviations = [rng.multivariate_normal(0 * mean, spread, paths)]
            for shocks in rng.multivariate_normal(0 * mean, noise, (len(steps), paths)):
                deviations.append(deviations[-1] @ transition.T + shocks)
            states = mean + np.stack(deviations[1:], axis=1)
        bound = bounds.mse(model, known)
        if np.isfinite(bound.asymptotic):
            ys = observe(rng, states.reshape(paths, len(steps), *model.mean.shape))
            errors = np.asarray(filtered_paths(model, ys)).reshape(states.shape) - states
            shares = np.sum(errors**2, axis=-1) / np.asarray(bound.filtered(steps))
            # Some bounds are nearly equalities, so allow for sampling error.
            for share in (shares, shares.mean(axis=1)):
                assert np.all(share.mean(axis=0) - 4 * share.std(axis=0) / np.sqrt(paths) < 1)
            ratios.append(shares.mean())
    assert len(ratios) >= 10
    assert max(ratios) > 0.3  # the bounds are near enough for the test to bite


def test_estimated_moments_are_near_the_truth_in_any_units_and_are_labelled():
    rng = np.random.default_rng(0)
    state = np.zeros(20_000)
    for t, shock in enumerate(rng.normal(size=len(state) - 1)):
        state[t + 1] = 0.9 * state[t] + 0.5 * shock
    y = 5 + state + rng.normal(size=len(state))
    y[rng.random(len(y)) < 0.1] = np.nan
    found, scaled = (bounds.estimate(level(), unit * y) for unit in (1, 1e9))
    assert found.model.persistence == pytest.approx(0.9, abs=0.02)
    assert found.model.mean == pytest.approx(5, abs=0.15)
    assert found.correct.state_covariance == pytest.approx(0.25, rel=0.1)
    assert found.correct.score_covariance == pytest.approx(1 / 4, rel=0.05)
    assert found.misspecified.state_variance == pytest.approx(0.25 / 0.19, rel=0.15)
    assert found.misspecified.step_variance == pytest.approx(0.5 / 1.9, rel=0.1)
    rates = [bounds.tune(e.model, e.correct).learning_rate for e in (found, scaled)]
    assert rates[0] == pytest.approx(rates[1])  # the model's variance is the same in both
    assert "an estimate" in bounds.mse(found.model, found.correct).reason


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Correct(-1.0), "state_covariance must be finite and at least 0"),
        (lambda: Misspecified([1.0, 2.0]), "step_variance must be one number"),
        (lambda: Misspecified(np.nan), "step_variance must be one number"),
        (lambda: bounds.mse(level(), Correct(NOISE)), "state of size 1"),
        (lambda: bounds.mse(level(), Correct(1.0)).filtered(0), "from 1 to"),
        (lambda: bounds.mse(level(), Correct(1.0), -1), "initial_error"),
        (lambda: bounds.estimate(level(), np.arange(5.0)), "10 are needed"),
        (
            lambda: bounds.simulated_mse(sf.ScoreFilter(Bernoulli()), Misspecified(1, 1, 0.01), 5),
            "more than the stated",
        ),
        (lambda: bounds.estimate(level(), np.ones(20)), "constant"),
        (
            lambda: bounds.tune(
                level(update=sf.Explicit(), persistence=1.0, rate=sf.KalmanRate(1, 1)), Correct(1)
            ),
            "changes with time",
        ),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("known", [Correct(0.19), Misspecified(0.2, 1.0)])
def test_the_first_error_is_from_the_start_that_a_fit_found(known):
    model = sf.ScoreFilter(sf.densities.Normal(), None, 1.0, 0.9, 0.5)
    assert sf.bounds.mse(model, known).initial == pytest.approx(1.0)
    started = model.started(jnp.full(100, 5.0))
    # The filtered state settles where s − 1 = (0.9 (s − 1) + 0.5 · 4) / 1.5.
    assert sf.bounds.mse(started, known).initial == pytest.approx(1.0 + (2 / 0.6) ** 2)
