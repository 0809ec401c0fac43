import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize, stats

import scorefilt_jax as sf
from scorefilt_jax import densities
from tests.checks import differences

COUNTS = np.array([0.0, 3, 1, 12, 0])
RETURNS = np.array([0.3, -2.0, np.nan, 0.0, 1.5, -0.4, 6.0, -0.1])


def poisson(update=None, mean=0.2, persistence=0.9, learning_rate=0.3):
    return sf.ScoreFilter(densities.Poisson(), update, mean, persistence, learning_rate)


@pytest.mark.parametrize(
    ("update", "last", "log_likelihood"),
    [
        (sf.Implicit(), 0.94720946, -28.78944526),
        (sf.Explicit(), -3.89197558, -46.81993100),
        (sf.Explicit(0.5), 1.55678957, -37.98328715),
        (sf.Explicit(1), 1.97544861, -31.70137288),
    ],
)
def test_known_poisson_values(update, last, log_likelihood):
    out = sf.filter(poisson(update), COUNTS)
    assert out.filtered.shape == out.predicted.shape == (5,)
    assert (out.filtered[-1], out.log_likelihood) == pytest.approx((last, log_likelihood), abs=1e-8)


@pytest.mark.parametrize(
    "update", [sf.Implicit(), sf.Implicit(0.5), sf.Implicit(1), sf.Explicit(0.5), sf.Explicit(1)]
)
def test_vector_state_with_full_matrices_matches_a_plain_loop(update):
    y = np.array([1.2, 0.4, np.nan, 3.0, 2.2, 0.9])
    mean, persistence = np.array([0.1, 0.5]), np.array([[0.8, 0.15], [-0.1, 0.7]])
    rate = np.array([[0.08, 0.02], [0.02, 0.05]])
    model = sf.ScoreFilter(densities.Weibull(("scale", "shape")), update, mean, persistence, rate)

    def log_density(y, x):
        return stats.weibull_min.logpdf(y, np.exp(x[1]), scale=np.exp(x[0]))

    state, filtered, total = mean, [], 0.0
    for value in y:
        state = prediction = mean + persistence @ (state - mean)
        if not np.isnan(value):
            shape, rest = np.exp(prediction[1]), 1 - np.euler_gamma
            fisher = [[shape**2, -shape * rest], [-shape * rest, rest**2 + np.pi**2 / 6]]
            side = linalg.fractional_matrix_power(fisher, -update.scaling / 2)

            def score(x, value=value):
                return differences(lambda x: log_density(value, x), x, 1e-5)

            state = prediction + rate @ side @ side @ score(prediction)
            if isinstance(update, sf.Implicit):
                state = optimize.root(
                    lambda x, p=prediction, h=side @ rate @ side: p + h @ score(x) - x, prediction
                ).x
            total += log_density(value, prediction)
        filtered.append(state)
    out = sf.filter(model, y)
    np.testing.assert_allclose(out.filtered, filtered, atol=1e-7)
    assert out.log_likelihood == pytest.approx(total, abs=1e-6)


def gamma_by_hand(y, log_scale, shape):
    return shape * (jnp.log(y) - log_scale) - y * jnp.exp(-log_scale)


DERIVATIVE_CASES = {
    "closed form": (lambda v: poisson(None, *v), [0.2, 0.9, 0.3], COUNTS),
    # With mean 0 and counts of 1 the score is zero, so every prediction is already the root.
    "already the root": (lambda v: poisson(None, *v), [0.0, 0.9, 0.3], np.ones(5)),
    "searched, already the root": (
        lambda v: sf.ScoreFilter(
            densities.Custom(gamma_by_hand, {"log_scale": "real", "shape": "positive"}, shape=v[3]),
            None,
            *v[:3],
        ),
        [0.0, 0.9, 0.3, 2.0],
        np.full(5, 2.0),
    ),
    "zero and missing returns": (
        lambda v: sf.ScoreFilter(densities.StudentT(df=v[3]), None, *v[:3]),
        [0.1, 0.9, 0.2, 5.0],
        RETURNS,
    ),
    "vector": (
        lambda v: sf.ScoreFilter(densities.Normal(("mean", "variance")), None, v[0], v[1], v[2:]),
        [0.1, 0.9, 0.2, 0.1],
        RETURNS,
    ),
}


@pytest.mark.parametrize("case", DERIVATIVE_CASES)
def test_gradient_and_hessian_match_finite_differences(case):
    build, point, y = DERIVATIVE_CASES[case]

    def gradient(v):
        value, slope = jax.value_and_grad(lambda v: sf.filter(build(v), y).log_likelihood)(v)
        return slope, (value, slope)

    expand = jax.jit(jax.jacfwd(gradient, has_aux=True))
    hessian, (_, slope) = expand(np.array(point))
    np.testing.assert_allclose(slope, differences(lambda v: expand(v)[1][0], point), 1e-6, 1e-8)
    np.testing.assert_allclose(hessian, differences(lambda v: expand(v)[1][1], point), 1e-6, 1e-8)


def test_a_loop_of_public_steps_has_the_values_and_hessian_of_filter():
    y = np.array([1.0, 1, np.nan, 7, 0])

    def stepped(v):
        model = poisson(None, *v)
        steps = jax.lax.scan(model.step, model.initial_state(), y)[1]
        return steps.log_density.sum() + steps.filtered[-1]

    def whole(v):
        out = jax.lax.map(lambda y: sf.filter(poisson(None, *v), y), y[None])
        return out.log_likelihood[0] + out.filtered[0, -1]

    point = np.array([0.0, 0.9, 0.3])
    slope = jax.jit(jax.grad(stepped))
    for function in (stepped, whole):
        hessian = jax.jit(jax.hessian(function))(point)
        np.testing.assert_allclose(hessian, differences(slope, point), 1e-6)


def test_vmap_over_models_and_a_wide_batch():
    rates = np.linspace(0.0, 2.0, 5000)
    batch = jax.vmap(lambda rate: sf.filter(poisson(learning_rate=rate), COUNTS).log_likelihood)
    found = jax.jit(batch)(rates)
    for i in (0, 750, 4999):
        alone = sf.filter(poisson(learning_rate=rates[i]), COUNTS).log_likelihood
        assert float(found[i]) == pytest.approx(float(alone), rel=1e-12)


def test_going_on_from_a_state_equals_one_run():
    first = sf.filter(poisson(), COUNTS)
    second = jax.jit(lambda state: poisson().filter(COUNTS, state=state))(first.state)
    np.testing.assert_allclose(
        second.filtered, sf.filter(poisson(), np.tile(COUNTS, 2)).filtered[5:]
    )


def test_simulation_draws_each_row_from_the_filters_prediction():
    drawn = sf.simulate(poisson(), 4000, key=jax.random.key(0))
    np.testing.assert_allclose(sf.filter(poisson(), drawn.y).predicted, drawn.states, atol=1e-12)
    residuals = (np.asarray(drawn.y) - np.exp(drawn.states)) / np.exp(np.asarray(drawn.states) / 2)
    assert (residuals.mean(), residuals.var()) == pytest.approx((0, 1), abs=0.08)


def test_pandas_index_and_missing_values_are_kept():
    y = pd.Series([None, 3, pd.NA, 12, np.nan], index=pd.date_range("2020-01-01", periods=5))
    out = sf.filter(poisson(), y)
    assert out.filtered.index.equals(y.index)
    assert list(out.filtered == out.predicted) == [True, False, True, False, True]
    expected = stats.poisson.logpmf([3, 12], np.exp(out.predicted.iloc[[1, 3]])).sum()
    assert out.log_likelihood == pytest.approx(expected)


def test_a_diverging_filter_says_where():
    with pytest.warns(RuntimeWarning, match="not finite at row 1"):
        sf.filter(poisson(sf.Explicit(), learning_rate=100.0), [12, 0, 1, 3, 0])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, -1, 2], r"row 1 .*not a count"),
        ([1, 2, 2.5], r"row 2 .*not a count"),
        ([1, np.inf, 2], r"row 1 .*infinite"),
        (np.ones((3, 2)), "shape"),
        ([], "empty"),
        (["a", "b"], "real numbers"),
        (pd.Series(pd.date_range("2020", periods=3)), "real numbers"),
    ],
)
def test_bad_data_is_named(y, message):
    with pytest.raises(ValueError, match=message):
        sf.filter(poisson(), y)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: poisson(learning_rate=-0.1), "learning_rate must be"),
        (lambda: poisson(mean=[0.0, 1.0]), "mean must be a number"),
        (lambda: sf.Explicit(2), "scaling must be"),
        (lambda: sf.ScoreFilter(densities.Poisson(), leverage=True), "leverage needs"),
        (lambda: sf.ScoreFilter(densities.Poisson(), lags=(0, 1)), "lags must"),
    ],
)
def test_bad_models_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
