"""Moving coefficients with many observations a row."""

import jax
import numpy as np
import pytest
from scipy import optimize, special, stats

import scorefilt_jax as sf
from scorefilt_jax import densities
from tests.checks import differences

T = 12


def panel(n, k, draw=lambda random, signal: random.normal(signal), rows=T):
    random = np.random.default_rng(10 * n + k)
    x = random.normal(size=(rows, n, k)) / np.sqrt(k)
    truth = 0.5 + 0.1 * random.normal(size=(rows, k)).cumsum(axis=0)
    y = draw(random, np.einsum("tnk,tk->tn", x, truth)).astype(float)
    y[2, 0] = y[4] = np.nan
    x[6, 1] = x[6, 0]  # A design need not have full rank.
    return y, x, truth


def counts(random, signal):
    return random.poisson(np.exp(signal))


def moving(density, update=None, rate=0.7, **options):
    return sf.ScoreFilter(density, update, 0.2, 0.9, rate, regressors="moving", **options)


@pytest.mark.parametrize(("n", "k"), [(5, 2), (3, 11), (14, 10)])
def test_a_gaussian_mean_follows_the_textbook_recursion(n, k):
    y, x, _ = panel(n, k)
    rate = 0.3 * np.eye(k) + 0.1
    variances = np.linspace(0.5, 2, T * n).reshape(T, n)
    state, expected, total = np.full(k, 0.2), [], 0.0
    for row, design, variance in zip(y, x, variances, strict=True):
        seen = ~np.isnan(row)
        state, z = 0.2 + 0.9 * (state - 0.2), design[seen]
        total += stats.norm.logpdf(row[seen], z @ state, variance[seen] ** 0.5).sum()
        innovation = z @ rate @ z.T + np.diag(variance[seen])
        state = state + rate @ z.T @ np.linalg.solve(innovation, row[seen] - z @ state)
        expected.append(state)
    out = sf.filter(
        moving(densities.Normal(), rate=rate), y, {"regressors": x, "variance": variances}
    )
    np.testing.assert_allclose(out.filtered, expected, atol=1e-12)
    assert out.log_likelihood == pytest.approx(total)


SCORES = {
    "poisson": (densities.Poisson(), counts, lambda y, s: y - np.exp(s)),
    "binomial": (
        densities.Binomial(trials=4),
        lambda random, s: random.binomial(4, special.expit(s)),
        lambda y, s: y - 4 * special.expit(s),
    ),
    "student": (
        densities.StudentT("location", df=3.0),
        lambda random, s: s + random.standard_t(3, s.shape),
        lambda y, s: 4 * (y - s) / (3 + (y - s) ** 2),
    ),
}


@pytest.mark.parametrize(
    ("family", "n", "k", "update", "rate"),
    [
        ("poisson", 12, 9, sf.Implicit(), 1e3),
        ("binomial", 2, 4, sf.Implicit(), 50.0),
        ("student", 6, 2, sf.Implicit(), 20.0),
        ("poisson", 3, 2, sf.Implicit(0.5), 0.5),
        ("poisson", 3, 2, sf.Explicit(0.5), 0.1),
    ],
)
def test_updates_meet_their_equation(family, n, k, update, rate):
    density, draw, score = SCORES[family]
    y, x, _ = panel(n, k, draw)
    out = sf.filter(moving(density, update, rate), y, x)
    at = out.filtered if isinstance(update, sf.Implicit) else out.predicted
    scores = np.nan_to_num(score(y, np.einsum("tnk,tk->tn", x, at)))
    scores *= np.exp(-update.scaling * out.signal)
    push = rate * np.einsum("tnk,tn->tk", x, scores)
    np.testing.assert_allclose(out.filtered - out.predicted, push, atol=1e-7)


def test_a_heavy_tail_takes_the_higher_of_two_peaks():
    model = sf.ScoreFilter(
        densities.StudentT("location", df=3.0), None, 0, 0, 20, regressors="moving"
    )
    y = np.array([[19.0, np.nan], [22.0, np.nan]])
    out = sf.filter(model, y, np.ones((2, 2, 1)))
    np.testing.assert_allclose(out.filtered[:, 0], [18.158238, 4.536311], atol=1e-6)


def test_several_parameters_move_through_a_design_of_any_rank():
    y, x, _ = panel(2, 3)
    y, x[7, 1] = y[:, 1], 0.0
    out = sf.filter(moving(densities.Normal(("mean", "variance"))), y, x)
    for t in (0, 6, 7):

        def cost(state, t=t):
            mean, log_variance = x[t] @ state
            penalty = np.sum((state - np.asarray(out.predicted[t])) ** 2) / 1.4
            return penalty - stats.norm.logpdf(y[t], mean, np.exp(log_variance / 2))

        np.testing.assert_allclose(
            out.filtered[t], optimize.minimize(cost, np.zeros(3)).x, atol=1e-5
        )


@pytest.mark.parametrize(("n", "k"), [(3, 2), (2, 9)])
def test_first_and_second_derivatives_match_differences(n, k):
    y, x, _ = panel(n, k, counts)

    def total(v):
        model = sf.ScoreFilter(densities.Poisson(), None, v[0], v[1], v[2], regressors="moving")
        return sf.log_likelihood(model, y, v[3] * x)

    @jax.jit
    def along(v, direction):
        return jax.jvp(jax.value_and_grad(total), (v,), (direction,))

    point = np.array([0.3, 0.8, 0.6, 1.1])
    slope = differences(lambda v: along(v, v)[0][0], point)
    hessian = differences(lambda v: along(v, v)[0][1], point)
    np.testing.assert_allclose(along(point, point)[0][1], slope, atol=1e-6)
    np.testing.assert_allclose([along(point, d)[1][1] for d in np.eye(4)], hessian, atol=1e-5)


def test_the_kalman_rate_gives_the_kalman_filter():
    y, x, _ = panel(4, 2)
    rule = sf.KalmanRate(0.1, initial_covariance=1.0)
    state, spread, expected = np.full(2, 0.2), np.eye(2), []
    for row, design in zip(y, x, strict=True):
        seen = ~np.isnan(row)
        state, z = 0.2 + 0.9 * (state - 0.2), design[seen]
        spread = np.linalg.inv(np.linalg.inv(0.81 * spread + 0.1 * np.eye(2)) + z.T @ z)
        state = state + spread @ z.T @ (row[seen] - z @ state)
        expected.append(state)
    out = sf.filter(moving(densities.Normal(), rate=rule), y, x)
    np.testing.assert_allclose(out.filtered, expected, atol=1e-12)


def test_steps_draws_and_forecasts_agree_with_the_filter():
    _, x, _ = panel(3, 2)
    model, x = moving(densities.Poisson()), {"regressors": x, "offset": np.log(np.full((T, 3), 9))}
    drawn = sf.simulate(model, T, key=0, x=x)
    out, last = sf.filter(model, drawn.y, x), {name: rows[-1] for name, rows in x.items()}
    np.testing.assert_allclose(out.predicted, drawn.states, atol=1e-10)
    past = {name: rows[:-1] for name, rows in x.items()}
    state = sf.filter(model, drawn.y[:-1], past).state
    np.testing.assert_allclose(model.step(state, drawn.y[-1], last)[1].filtered, out.filtered[-1])
    means = 9 * np.exp(x["regressors"][-1] @ out.predicted[-1])
    np.testing.assert_allclose(
        model.predictive(state, last).quantile(0.9), stats.poisson.ppf(0.9, means)
    )
    ahead = {name: rows[-1:].repeat(2, axis=0) for name, rows in x.items()}
    forecast = sf.forecast(model, 2, y=drawn.y[:-1], x=past, future_x=ahead, paths=200)
    np.testing.assert_allclose(forecast.mean[0], means)
    assert np.isfinite(forecast.mean).all()


def test_a_fit_tracks_the_coefficients_in_any_units_and_can_be_saved(tmp_path):
    y, x, truth = panel(30, 2, rows=100)
    model = sf.ScoreFilter(densities.Normal(), regressors="moving")
    fit, rescaled = sf.fit(model, y, x), sf.fit(model, 1e3 * y, x * [1e-3, 1e2])
    assert fit.converged and rescaled.converged
    shift = np.isfinite(y).sum() * np.log(1e3)
    assert rescaled.log_likelihood + shift == pytest.approx(fit.log_likelihood, abs=1e-3)
    assert np.mean((sf.filter(fit.model, y, x).filtered - truth) ** 2) < 0.035  # 2 / 30 row by row
    sf.save(fit, tmp_path / "fit.json")
    loaded = sf.load(tmp_path / "fit.json")
    assert sf.log_likelihood(loaded.model, loaded.y, loaded.x) == pytest.approx(fit.log_likelihood)


def test_bad_panels_are_named():
    y, x, _ = panel(3, 2, counts)
    model = moving(densities.Binomial())
    trials = np.full((T, 3), 99.0)
    y[5, 2] = 100
    for rows, inputs, message in [
        (y[:, :2], x, r"shape \(rows, 3\)"),
        (y, x[:, 0], r"x needs the shape \(rows, n, coefficients\)"),
        (y, {"regressors": x, "trials": trials}, "row 5, column 2 .*more than the trials"),
        (y, {"regressors": x, "offset": trials[:, :2]}, r"x\['offset'\] must have shape"),
        (y / 200, x, "column"),
    ]:
        with pytest.raises(ValueError, match=message):
            sf.filter(model, rows, inputs)
    with pytest.raises(ValueError, match=r"column 1 of x .*collinear"):
        sf.fit(moving(densities.Poisson()), y, x[..., [0, 0]])
    with pytest.raises(ValueError, match="one observation a row"):
        sf.robust.fit(moving(densities.Poisson()), y, x)
