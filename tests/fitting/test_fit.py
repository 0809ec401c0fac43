"""The fitter on awkward series. All have one length, so that they share compiled code."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import scorefilt_jax as sf
from scorefilt_jax import densities
from tests.checks import compilations

ROWS = 1000
COUNTS = sf.ScoreFilter(densities.Poisson())
VOLATILITY = sf.ScoreFilter(densities.StudentT("scale"))
LEVEL = sf.ScoreFilter(densities.Normal("mean"))


def states(seed, rows=ROWS):
    shocks = 0.12 * np.random.default_rng(seed).normal(size=rows)
    return np.convolve(shocks, 0.97 ** np.arange(rows))[:rows]


def counts(seed=0, level=3.0):
    return np.random.default_rng(seed + 100).poisson(level * np.exp(states(seed))).astype(float)


def returns(seed=0):
    return 0.05 + np.exp(states(seed)) * np.random.default_rng(seed + 100).standard_t(6, ROWS)


def replaced(y, rows, value):
    y = y.copy()
    y[rows] = value
    return y


def poisson_log_likelihood(y, mean, persistence, rate):
    """The implicit Poisson filter in plain Python, after a backward run over the first rows."""
    state, predictions, backward = mean, [], y[np.argmax(~np.isnan(y)) :][:80][::-1]
    for count in [*backward.tolist(), *y.tolist()]:
        state = mean + persistence * (state - mean)
        predictions.append(state)
        if count == count:
            state += rate * count
            omega = special.wrightomega(np.log(rate) + state)
            # The two forms are equal, but at a large rate the difference cancels nine digits.
            state = np.log(omega / rate) if omega > 1 else state - omega
    return np.nansum(stats.poisson.logpmf(y, np.exp(predictions[80:])))


AWKWARD_COUNTS = {
    "ordinary": counts(),
    "near a million": counts(level=1e6),
    "400 zeros in a row": replaced(counts(), slice(300, 700), 0),
    "50-sigma outlier": replaced(counts(), 500, 150),
    "30 rows": replaced(counts(), slice(30, None), np.nan),
    "NaN first and last": replaced(counts(), [0, 1, -1], np.nan),
    "no movement": np.random.default_rng(5).poisson(3.0, ROWS).astype(float),
}


@pytest.mark.parametrize("case", AWKWARD_COUNTS)
def test_awkward_counts_reach_the_maximum_that_a_global_search_finds(case):
    y = AWKWARD_COUNTS[case]
    fit, level = sf.fit(COUNTS, y), np.nanmean(y)
    assert fit.converged
    by_hand = poisson_log_likelihood(y, *map(float, fit.parameters.values()))
    assert fit.log_likelihood == pytest.approx(by_hand, rel=1e-7)

    def cost(v):
        return -evaluate(np.log(level) + v[0], v[1], np.exp(v[2]) / level, y)

    box = [(-3, 3), (0, 0.9999), (-8, 12)]
    rival = optimize.differential_evolution(
        cost, box, rng=0, popsize=10, maxiter=40, vectorized=True, updating="deferred", polish=False
    )
    assert fit.log_likelihood > -rival.fun - 0.01


@jax.jit
def evaluate(means, persistences, rates, y):
    def one(*values):
        return sf.ScoreFilter(densities.Poisson(), None, *values).started(y).log_likelihood(y)

    return jax.vmap(one)(means, persistences, rates)


@pytest.mark.parametrize(
    ("model", "y", "scale", "shift"),
    [
        (VOLATILITY, returns(), 0.01, 0.0),
        (VOLATILITY, replaced(returns(), 500, 50 * returns().std()), 1e6, 0.0),
        (LEVEL, returns(1) + 10 * states(2), 0.1, 6.2e6),
        (LEVEL, np.cumsum(returns(3) * 50) + 30 * returns(4), 1e-8, 0.0),
    ],
    ids=["fractions", "outlier", "utm", "random walk"],
)
def test_results_do_not_depend_on_units(model, y, scale, shift):
    fit, moved = sf.fit(model, y), sf.fit(model, scale * y + shift)
    assert fit.converged
    assert moved.converged
    assert moved.log_likelihood + ROWS * np.log(scale) == pytest.approx(
        fit.log_likelihood, abs=1e-4
    )
    assert abs(moved.model.persistence - fit.model.persistence) < 1e-4
    assert moved.std_errors["persistence"] == pytest.approx(fit.std_errors["persistence"], rel=0.01)


def test_one_wild_return_leaves_the_volatility_fit_alone():
    clean = sf.fit(VOLATILITY, returns())
    dirty = sf.fit(VOLATILITY, replaced(returns(), 500, 50 * returns().std()))
    assert abs(dirty.model.persistence - clean.model.persistence) < clean.std_errors["persistence"]


def test_a_run_of_zero_returns_is_not_presented_as_a_fit():
    with pytest.warns(sf.ConvergenceWarning, match="identical values"):
        fit = sf.fit(VOLATILITY, replaced(returns(), slice(400, 500), 0.0))
    assert not fit.converged
    assert np.isnan(fit.std_errors["persistence"])
    assert "NOT CONVERGED" in fit.summary()


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (COUNTS, np.zeros(50), {}, "constant"),
        (LEVEL, np.full(50, 3.7), {}, "constant"),
        (COUNTS, np.full(50, np.nan), {}, "every row is missing"),
        (COUNTS, [1, 2, 3], {}, "too few"),
        (COUNTS, counts(), {"fixed": "phi"}, "no parameter is named 'phi'"),
        (COUNTS, counts(), {"fixed": {"learning_rate": -1}}, "learning_rate must be"),
        (COUNTS, counts(), {"fixed": ("mean", "persistence", "learning_rate")}, "nothing to fit"),
    ],
)
def test_unfittable_input_is_named(model, y, options, message):
    with pytest.raises(ValueError, match=message):
        sf.fit(model, y, **options)


def test_editing_the_data_afterwards_does_not_change_a_fit():
    y = counts()
    fit = sf.fit(COUNTS, y)
    y[:] = 0
    np.testing.assert_array_equal(fit.y, counts())


def test_a_fit_that_runs_out_of_steps_says_so():
    with pytest.warns(sf.ConvergenceWarning, match="step limit"):
        assert not sf.fit(COUNTS, counts(), max_steps=1).converged


def test_standard_errors_and_criteria_match_their_definitions():
    y = counts()
    fit = sf.fit(COUNTS, y)
    names, point = list(fit.parameters), np.array(list(fit.parameters.values()))

    def rows(v):
        return sf.ScoreFilter(densities.Poisson(), None, *v).started(y).filter(y).log_densities

    hessian, scores = jax.jit(
        lambda v: (jax.hessian(lambda v: rows(v).sum())(v), jax.jacfwd(rows)(v))
    )(point)
    bread, scores = np.linalg.inv(-hessian), np.asarray(scores)
    sandwich = bread @ scores.T @ scores @ bread
    np.testing.assert_allclose([fit.std_errors[n] for n in names], np.diag(bread) ** 0.5, 1e-3)
    np.testing.assert_allclose(
        [fit.sandwich_std_errors[n] for n in names], np.diag(sandwich) ** 0.5, 1e-3
    )
    assert fit.aic == pytest.approx(6 - 2 * fit.log_likelihood)
    assert fit.bic == pytest.approx(3 * np.log(ROWS) - 2 * fit.log_likelihood)


def test_a_constraint_that_binds_gives_the_edge_and_no_standard_error():
    limit = {"persistence": sf.constraints.Interval(0.0, 0.5)}
    fit = sf.fit(COUNTS, counts(), fixed={"mean": 1.0}, constraints=limit)
    assert fit.converged
    assert fit.model.mean == 1.0
    assert fit.model.persistence == pytest.approx(0.5, abs=1e-4)
    assert np.isnan(fit.std_errors["persistence"])
    assert fit.std_errors["learning_rate"] > 0
    assert "No standard error for persistence" in fit.summary()
    assert "<td>fixed</td>" in fit.summary()._repr_html_()


def test_a_users_log_density_is_enough_to_fit():
    def normal(y, centre, sd):
        return jax.scipy.stats.norm.logpdf(y, centre, sd)

    y = 6.2e6 + 0.1 * (returns(1) + 10 * states(2))
    fit = sf.fit(sf.ScoreFilter(densities.Custom(normal, {"centre": "real", "sd": "positive"})), y)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(sf.fit(LEVEL, y).log_likelihood, abs=1e-3)


def test_a_second_fit_of_the_same_shape_compiles_nothing():
    with compilations() as first:
        jax.jit(lambda: 0)()
    sf.fit(COUNTS, counts()).summary()
    with compilations() as second:
        sf.fit(sf.ScoreFilter(densities.Poisson(), persistence=0.5), counts(1)).summary()
    assert first
    assert not second


def test_a_batch_gives_each_series_its_own_fit_and_status():
    ys = [counts(0), counts(1)[:400], np.zeros(50), counts(2)[:700], [1, -2, 3], counts(3)]
    with pytest.warns(sf.ConvergenceWarning, match="4 of 6"):
        fits = sf.fit_many(COUNTS, ys, chunk_size=3)
    assert list(fits.converged) == [True, True, False, True, False, True]
    assert "constant" in fits.errors[2]
    assert "row 1" in fits[4].message
    assert np.isnan(fits.log_likelihood[[2, 4]]).all()
    assert "4 of 6 converged" in fits.summary()
    for i in (0, 1, 3, 5):
        alone = sf.fit(COUNTS, np.pad(ys[i], (0, ROWS - len(ys[i])), constant_values=np.nan))
        assert fits.log_likelihood[i] == pytest.approx(alone.log_likelihood, abs=1e-6)
        assert fits.std_errors["mean"][i] == pytest.approx(alone.std_errors["mean"], rel=1e-3)

    with pytest.warns(RuntimeWarning, match="2 series failed"):
        out = sf.filter_many(fits, ys)
    np.testing.assert_allclose(out.log_likelihood, fits.log_likelihood)
    assert list(np.isfinite(out.filtered).sum(axis=1)) == [1000, 400, 0, 700, 0, 1000]


def test_float32_on_request_stays_within_a_small_part_of_a_standard_error():
    ys = np.stack([counts(0), counts(1)])
    with jax.enable_x64(False):
        fits = sf.fit_many(sf.ScoreFilter(densities.Poisson()), ys)
    assert fits.model.mean.dtype == np.float32
    for i, y in enumerate(ys):
        exact = sf.fit(COUNTS, y)
        assert fits.converged[i]
        for name, error in exact.std_errors.items():
            assert abs(fits.parameters[name][i] - exact.parameters[name]) < 0.2 * error
            assert fits.std_errors[name][i] == pytest.approx(error, rel=0.1)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (sf.ScoreFilter(sf.densities.Poisson()), (20,)),
        (sf.ScoreFilter(sf.densities.Normal(("mean", "variance"))), (20,)),
        (sf.bellman.BellmanFilter(sf.densities.Poisson(), design=[1.0, 1.0]), (20,)),
        (sf.kalman.LocalLevel(), (20,)),
        (sf.kalman.DCRW(), (20, 2)),
    ],
)
def test_the_stacked_model_of_a_batch_is_named(model, shape):
    stacked = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), model)
    with pytest.raises(ValueError, match=r"fits\[i\].model"):
        sf.filter(stacked, np.ones(shape))
    with pytest.raises(ValueError, match=r"filter_many\(fits, ys\)"):
        sf.filter_many(stacked, np.ones((2, *shape)))


def test_counts_far_more_dispersed_than_the_family_allows_take_few_steps():
    y = np.random.default_rng(3).poisson(
        counts(level=1e4) * np.random.default_rng(4).gamma(5, 0.2, ROWS)
    )
    fit = sf.fit(COUNTS, y)
    assert fit.converged and fit.steps < 150
    values = [fit.parameters[name] for name in ("mean", "persistence", "learning_rate")]
    assert fit.log_likelihood == pytest.approx(poisson_log_likelihood(y, *values), abs=1e-3)
