"""What families accept as data and as arguments, and what they say about the rest."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import stats

import scorefilt_jax as sf
from scorefilt_jax import densities
from tests.checks import compilations
from tests.densities.cases import CENTRES, CORRELATION, SHARES, SPREADS, build, scatter, unknowns

NAN = np.nan


def outside(name):
    """A valid row and rows outside the support."""
    support = build(name)[0].SUPPORT
    return {
        "binomial": (12, [13, -1, 0.5]),
        "zero-inflated-binomial": (0, [13, -1]),
        "zero-inflated-gamma": (0, [-1]),
        "dirichlet": ([0.33] * 3, [[0.5, 0.5, 0], [20, 30, 50], [0.5, NAN, 0.5]]),
        "categorical": ([0, 1, 0], [[1, 1, 0], [0, 0, 0], [0.5, 0.5, 0], [1, NAN, 0]]),
        "plackett-luce": ([2, NAN, 1], [[0, 1, 2], [1, 1, 2], [1, 2.5, 3]]),
    }.get(name) or {
        densities.supports.REAL: (None, []),
        densities.supports.POSITIVE: (1e-300, [0, -1]),
        densities.supports.NON_NEGATIVE: (0, [-1e-9]),
        densities.supports.UNIT_INTERVAL: (0.5, [0, 1, 50]),
        densities.supports.COUNTS: (0, [-1, 0.5]),
        densities.supports.INTEGERS: (-3, [0.5]),
        densities.supports.BINARY: (1, [2, 0.5]),
        densities.supports.ANGLES: (2 * np.pi, [270]),
    }[support]


@pytest.mark.parametrize("name", [name for name in densities.BY_NAME if outside(name)[1]])
def test_a_row_outside_the_support_is_named(name):
    model, (good, bad) = sf.ScoreFilter(build(name)[0]), outside(name)
    for row in bad:
        with pytest.raises(ValueError, match=r"y at row 2 \(counting from 0\)"):
            sf.filter(model, [good, np.full(np.shape(good), NAN), row, good])


@pytest.mark.parametrize("name", densities.BY_NAME)
def test_traced_rows_are_admitted_exactly_when_concrete_ones_pass(name):
    density, (good, bad) = build(name)[0], outside(name)
    good = np.full(density.row_shape, -0.5) if good is None else np.array(good, float)
    rows = np.array([good, good + NAN, *bad, good + np.inf])
    admitted = jax.jit(jax.vmap(type(density).admits, (None, 0)))(density, rows)
    assert admitted.tolist() == [True, True] + [False] * (len(bad) + 1)
    with compilations() as compiled:
        density.check_values(rows[:2])
    assert not compiled


def test_traced_trials_limit_each_row():
    def admits(y, trials):
        return densities.ZeroInflated(densities.Binomial(trials=trials)).admits(y)

    admitted = jax.jit(jax.vmap(admits))(np.array([3.0, 3.0, 0.0]), np.array([3.0, 2.0, 0.0]))
    assert admitted.tolist() == [True, False, True]


def test_a_support_written_in_numpy_checks_only_concrete_rows():
    class Even(densities.Poisson):
        SUPPORT = densities.supports.Support("even", lambda y: np.mod(y, 2) == 0)

    assert jax.jit(Even().admits)(3.0)
    with pytest.raises(ValueError, match="is not even"):
        Even().check_values(np.array([2.0, 3.0]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: densities.Binomial(trials=2.5), "trials must be a count"),
        (lambda: densities.Binomial("trials"), "cannot move"),
        (lambda: densities.SkewT(skew=1), "skew must be strictly between"),
        (lambda: densities.Gamma(rate=2), "no parameter 'rate'; it has scale, shape"),
        (lambda: densities.Poisson(link="cube"), "unknown link"),
        (lambda: densities.Dirichlet("mean"), "dimension, the number of columns"),
        (lambda: densities.Categorical(10**6), "from 2 to 200"),
        (lambda: densities.MultivariateNormal(2, covariance=np.ones((2, 2))), "positive definite"),
        (lambda: densities.MultivariateNormal(3, covariance=np.eye(2)), r"shape \(3, 3\)"),
        (lambda: densities.MultivariateNormal(2, covariance=np.eye(2), variance=1), "not both"),
        (lambda: densities.MultivariateStudentT(3, correlation=-0.6), "positive definite"),
        (lambda: densities.ZeroInflated(densities.Normal()), "counts or non-negative"),
        (lambda: densities.ZeroInflated(densities.Bernoulli()), "counts or non-negative"),
    ],
)
def test_bad_arguments_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda y: 3.0, "constant"),
        (lambda y: NAN, "all missing"),
        (lambda y: y[:, 0] - 1e3 * y[:, 1], "collinear"),
    ],
)
def test_a_column_without_a_spread_of_its_own_is_named(column, message):
    y = np.random.default_rng(0).normal(size=(50, 3))
    y[:, 2] = column(y)
    with pytest.raises(ValueError, match=f"column 2 of y .* {message}"):
        sf.fit(sf.ScoreFilter(densities.MultivariateNormal(3)), y)


def test_partly_missing_normal_rows_give_the_marginal_density_and_the_gaussian_update():
    covariance, rate = scatter(SPREADS, CORRELATION), (np.eye(3) + 0.5) / 2
    density = densities.MultivariateNormal(3, covariance=covariance)
    y = np.array([[1, 2, 3], [1, NAN, 0], [NAN, NAN, NAN], [NAN, 4, NAN], [0, 0, 0]])
    result = sf.filter(sf.ScoreFilter(density, learning_rate=rate), y)
    for t in (0, 1, 3, 4):
        seen, predicted = ~np.isnan(y[t]), np.asarray(result.predicted)[t]
        block, error = np.ix_(seen, seen), (y[t] - predicted)[seen]
        expected = stats.multivariate_normal.logpdf(error, cov=covariance[block])
        assert np.asarray(result.log_densities)[t] == pytest.approx(expected, abs=1e-12)
        move = rate[:, seen] @ np.linalg.solve((rate + covariance)[block], error)
        np.testing.assert_allclose(np.asarray(result.filtered)[t], predicted + move, atol=1e-12)


def test_partly_missing_student_t_rows_give_the_marginal_density():
    density, _ = build("multivariate-student-t")
    model = sf.ScoreFilter(density, sf.Explicit(), np.log(SPREADS))
    result = sf.filter(model, np.array([[1, NAN, 0]]))
    shape = scatter(SPREADS, CORRELATION)[::2, ::2]
    expected = stats.multivariate_t.logpdf([1, 0], CENTRES[::2], shape, 7)
    assert result.log_likelihood == pytest.approx(expected, abs=1e-12)
    moved = np.abs(np.asarray(result.filtered)[0] - np.log(SPREADS)) > 1e-12
    assert moved.tolist() == [True, False, True]


def test_partial_rankings():
    density = densities.PlackettLuce(3)
    model = sf.ScoreFilter(density, sf.Explicit(), density.state_of({"worth": SHARES}), 0.9, 0.0)
    y = [[3, 1, 2], [2, 1, 2], [5, NAN, 2], [1, NAN, NAN], [2, 2, 2], [NAN, NAN, NAN]]
    chances = np.exp(np.asarray(sf.filter(model, y).log_densities))
    np.testing.assert_allclose(chances, [0.3 * 0.2 / 0.7, 0.3, 0.2 / 0.7, 1, 1, 1])


def test_the_order_of_categories_does_not_matter_at_a_shared_rate():
    y, order = np.eye(4)[np.random.default_rng(0).integers(4, size=40)], [2, 0, 3, 1]
    model = sf.ScoreFilter(densities.Categorical(4), sf.Explicit(), learning_rate=0.5)
    assert sf.log_likelihood(model, y) == pytest.approx(sf.log_likelihood(model, y[:, order]))


@pytest.mark.parametrize("name", densities.BY_NAME)
def test_every_family_survives_saving(name, tmp_path):
    model = sf.ScoreFilter(build(name, unknowns(name)[-1])[0])
    sf.save(model, tmp_path / "model.json")
    assert eqx.tree_equal(*jax.device_get((sf.load(tmp_path / "model.json"), model)))
