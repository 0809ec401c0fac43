"""Tuning by gradient, against optima that are known in other ways."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from scipy import signal

import scorefilt_jax as sf
from scorefilt_jax import losses
from scorefilt_jax.densities import Normal, Poisson
from scorefilt_jax.score import recursion
from tests.checks import compilations

LEVEL = sf.ScoreFilter(Normal(variance=2.0), persistence=1.0)
HELD = ("mean", "persistence", "variance")


def random_walks(count, rows, seed=0):
    rng = np.random.default_rng(seed)
    states = np.cumsum(np.sqrt(0.5) * rng.normal(size=(count, rows)), axis=1)
    return states + np.sqrt(2) * rng.normal(size=states.shape), states


def network(seed=0):
    return eqx.nn.MLP(3, "scalar", 6, 1, jax.nn.tanh, key=jax.random.key(seed))


def test_minibatches_against_the_truth_find_the_kalman_variance(capsys):
    ys, states = random_walks(64, 300)
    ragged = [[row[: 200 + i] for i, row in enumerate(rows)] for rows in (ys, states)]
    tuned = sf.tune(LEVEL, ragged[0], truth=ragged[1], batch_size=12, fixed=HELD, progress=True)
    assert tuned.model.learning_rate == pytest.approx(1.280776, rel=0.05)
    assert tuned.loss == pytest.approx(0.780776, rel=0.04)
    assert tuned.history.shape == (300,)
    assert tuned.model.persistence == 1
    assert "/300" in capsys.readouterr().err


def test_forecast_error_is_least_squares_in_any_units():
    y = random_walks(1, 300)[0][0]
    y[40] = np.nan

    def squared_error(gain):
        level, errors = 0.0, []
        for value in y[~np.isnan(y)]:
            errors.append(value - level)
            level += gain * errors[-1]
        return np.mean(np.square(errors))

    least = min(map(squared_error, np.linspace(0.2, 0.6, 401)))
    for unit in (1.0, 1e-9):
        model = LEVEL.with_parameters({"variance": 2 * unit**2})
        tuned = sf.tune(model, unit * y, loss=losses.ForecastError(), fixed=HELD)
        assert tuned.loss / unit**2 == pytest.approx(least, rel=1e-6)


def test_a_kalman_model_reaches_its_maximum_likelihood_with_another_optimiser():
    y = random_walks(1, 100)[0][0]
    model = sf.kalman.LocalLevel()
    tuned = sf.tune(model, y, optimizer=optax.sgd(1.5, momentum=0.8), steps=200)
    assert -100 * tuned.loss == pytest.approx(float(sf.log_likelihood(tuned.model, y)))
    for name, value in tuned.model.parameters().items():
        for factor in (0.999, 1.001):
            nearby = tuned.model.with_parameters({name: np.asarray(value) * factor})
            assert sf.log_likelihood(nearby, y) < -100 * tuned.loss


def test_a_network_learns_to_follow_jumps_and_is_judged_on_rows_it_never_saw():
    rng = np.random.default_rng(0)
    states = np.repeat(3 * rng.normal(size=60), 50)
    y = states + rng.normal(size=len(states))
    model = sf.ScoreFilter(Normal(), persistence=1.0, learning_rate=network())
    tuned = sf.tune(model, y, truth=states, validation=0.3, steps=60, fixed=HELD)
    constant = min(
        np.mean((signal.lfilter([gain], [1, gain - 1], y) - states)[2100:] ** 2)
        for gain in np.linspace(0.1, 0.9, 33)
    )
    assert tuned.validation_loss == np.nanmin(tuned.validation_history) < 0.7 * constant

    spoilt = np.where(np.arange(len(y)) < 2100, 1, -5)
    again = sf.tune(model, spoilt * y, truth=spoilt * states, validation=0.3, steps=60, fixed=HELD)
    np.testing.assert_array_equal(again.history, tuned.history)


def test_a_loss_of_your_own_and_steps_that_leave_its_domain():
    def loss(model, series):  # not a number past 0.6, and least at 0.5
        return -jax.numpy.log(0.6 - model.persistence) - 10 * model.persistence

    model, fixed = sf.ScoreFilter(Poisson(), persistence=0.58), ("mean", "learning_rate")
    tuned = sf.tune(model, [1, 0, 2], loss=loss, fixed={"mean": 0, "learning_rate": 1})
    assert tuned.model.persistence == pytest.approx(0.5, abs=1e-4)
    with pytest.warns(sf.ConvergenceWarning, match="not finite"):
        limits = {"persistence": sf.constraints.Interval(0.55, 0.9)}
        wild = sf.tune(
            model,
            [1, 0, 2],
            loss=loss,
            fixed=fixed,
            constraints=limits,
            optimizer=optax.sgd(-1e3),
            steps=20,
        )
    assert 0.55 < wild.model.persistence < 0.6


def test_held_out_likelihood_scores_the_last_observed_rows():
    y = np.array([1, 3, np.nan, 0, 2, 5, 1, np.nan])
    model = sf.ScoreFilter(Poisson())
    value = jax.jit(lambda y: losses.HeldOutLikelihood()(model, losses.Series(y)))(y)
    assert value == pytest.approx(-np.mean(np.asarray(sf.filter(model, y).log_densities)[4:7]))


def test_blocks_change_neither_the_filter_nor_its_gradient(monkeypatch):
    y = random_walks(1, 50)[0][0]
    y[14:26] = np.nan
    model = sf.ScoreFilter(Normal(), learning_rate=network())
    monkeypatch.setattr(recursion, "BLOCK", 8)
    value_and_slope = eqx.filter_jit(eqx.filter_value_and_grad(lambda m: m.log_likelihood(y)))
    value, slope = value_and_slope(model)
    monkeypatch.undo()
    assert value == pytest.approx(float(sf.log_likelihood(model, y)), rel=1e-13)

    def with_bias(shift):
        where = lambda model: model.learning_rate.module.layers[0].bias  # noqa: E731
        return eqx.tree_at(where, model, np.asarray(where(model)) + shift), where(slope)

    rise = sf.log_likelihood(with_bias(1e-6)[0], y) - sf.log_likelihood(with_bias(-1e-6)[0], y)
    assert np.sum(with_bias(0)[1]) == pytest.approx(float(rise) / 2e-6, rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sf.tune(LEVEL, [1, 2, 4], steps=0), "steps must be"),
        (lambda: sf.tune(LEVEL, [1, 2, 4], truth=[1, 2]), "one row for each row"),
        (lambda: sf.tune(LEVEL, [1, 2, 4], validation=0.01), "keeps back no row"),
        (lambda: sf.tune(LEVEL, [np.nan] * 3), "no observed value"),
        (lambda: sf.tune(LEVEL, [[1, 2], [1, np.inf]], batch_size=1), "series 1"),
        (lambda: sf.tune(LEVEL, [1, 2, 4], fixed=(*HELD, "learning_rate")), "nothing to tune"),
        (lambda: sf.ScoreFilter(Normal(("mean", "variance")), learning_rate=network()), r"MLP\(6"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_series_of_another_length_compiles_nothing_and_a_users_loss_sees_no_padding():
    y = random_walks(1, 120)[0][0]
    sf.tune(LEVEL, y, fixed=HELD, steps=5)
    with compilations() as compiled:
        tuned = sf.tune(LEVEL, y[:77], fixed=HELD, steps=5)
    assert not compiled
    assert -77 * tuned.loss == pytest.approx(float(sf.log_likelihood(tuned.model, y[:77])))

    def loss(model, series):
        return model.learning_rate**2 + len(series.y)

    assert sf.tune(LEVEL, y[:77], loss=loss, fixed=HELD, steps=5).loss == pytest.approx(77, abs=0.1)
