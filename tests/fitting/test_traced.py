"""``fit`` under ``jit``, ``vmap`` and ``grad``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import scorefilt_jax as sf
from tests.traced_studies import Study, at_rows, used

ROWS, HELD_OUT = 120, 20
GAPS = at_rows(ROWS, [0, 17, 18, ROWS - 1], np.nan)
TRUTH = {
    "score": sf.ScoreFilter(
        sf.densities.Gamma(shape=4.0), sf.Explicit(), mean=0.5, persistence=0.8, learning_rate=0.1
    ),
    "kalman": sf.kalman.Autoregression(1, mean=9.0, coefficients=[0.8], observation_variance=0.5),
}
# For each model: a parameter to fix, one with a prior, and one with a lower bound.
ROLES = {
    "score": ("density.shape", "mean", "learning_rate"),
    "kalman": ("observation_variance", "mean", "state_variance"),
}
ACTIVE_BOUND = {"score": 0.2, "kalman": 2.0}


def fitted(family, y, given):
    held, shrunk, bounded = ROLES[family]

    def prior(model):
        return -given["ridge"] * (model.parameters()[shrunk] - given["centre"]) ** 2

    return sf.fit(
        TRUTH[family].with_parameters(given["start"]),
        y,
        fixed={held: given["held"]},
        constraints={bounded: sf.constraints.Positive(given["bound"])},
        prior=prior,
        max_steps=jnp.asarray(given["steps"], int),
    )


def study_of(family):
    truth = TRUTH[family]

    def replicate(given):
        y = sf.simulate(truth, ROWS + HELD_OUT, key=jax.random.key(given["seed"].astype(int))).y
        fit = used(fitted(family, given["scale"] * y[:ROWS] + given["shift"], given), given)
        score = sf.filter(fit.model, y).log_densities[ROWS:].sum()
        found = {"fit": fit, "y": y, "score": score}
        if family == "score":
            return score + fit.log_likelihood / 10, found
        ahead = sf.forecast(fit, 3).mean
        return score + fit.log_likelihood / 10 + ahead.sum(), found | {"ahead": ahead}

    values = {name: np.asarray(value) for name, value in truth.parameters().items()}
    held, shrunk, _ = ROLES[family]
    options = {"held": values[held], "centre": values[shrunk] + 1, "ridge": 2.0}
    data = {"seed": 0, "scale": 1.0, "shift": GAPS}
    return Study(replicate, **data, **options, start=values, bound=1e-3, steps=200, uses=1)


STUDIES = {family: study_of(family) for family in TRUTH}
each_family = pytest.mark.parametrize("family", STUDIES)


@each_family
def test_a_compiled_study_has_the_optima_and_scores_of_plain_fits(family):
    study = STUDIES[family]
    for found in study(*({"seed": seed} for seed in range(12))):
        plain = fitted(family, found["y"][:ROWS] + GAPS, jax.tree.map(np.asarray, study.usual))
        assert found["fit"].converged
        assert found["fit"].log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-4)
        for name, error in plain.std_errors.items():
            np.testing.assert_allclose(
                found["fit"].parameters[name], plain.parameters[name], atol=1e-4
            )
            np.testing.assert_allclose(found["fit"].std_errors[name], error, rtol=1e-2)
        score = sf.filter(plain.model, found["y"]).log_densities[ROWS:].sum()
        assert found["score"] == pytest.approx(float(score), abs=1e-3)
        if "ahead" in found:
            np.testing.assert_allclose(found["ahead"], sf.forecast(plain, 3).mean, rtol=1e-5)


@each_family
def test_gradients_match_differences_from_cold_and_warm_starts(family):
    study, names = STUDIES[family], ["shift", "held", "ridge", "centre"]
    cold = study.check_slopes(names)
    warm = study.check_slopes(names, start=cold["fit"].parameters)
    for found in (cold, warm):
        assert np.all(found["slopes"]["shift"][np.isnan(GAPS)] == 0)
        assert all(np.all(slope == 0) for slope in found["slopes"]["start"].values())
        assert abs(found["slopes"]["bound"]) < 1e-3


@each_family
def test_an_optimum_on_a_bound_moves_with_it(family):
    study, bound, names = STUDIES[family], ACTIVE_BOUND[family], ["bound", "shift", "held"]
    cold = study.check_slopes(names, bound=bound)
    assert cold["fit"].parameters[ROLES[family][2]] == pytest.approx(bound, rel=1e-4)
    study.check_slopes(names, bound=bound, start=cold["fit"].parameters)


@each_family
def test_bad_data_get_a_status_and_spoil_no_other_series(family):
    bad = [
        {"shift": at_rows(ROWS, [5], np.inf)},
        {"shift": np.full(ROWS, np.nan)},
        {"shift": at_rows(ROWS, range(2, ROWS), np.nan)},
        {"scale": 0.0, "shift": np.ones(ROWS)},
        *[{"shift": at_rows(ROWS, [5], -1e3)}] * (family == "score"),  # outside the support
    ]
    alone, (first, *refused, last) = STUDIES[family]({})[0], STUDIES[family]({}, *bad, {})
    for found in refused:
        assert found["fit"].status == sf.Status.BAD_DATA
        assert np.isnan(found["slopes"]["ridge"])
        assert np.isnan(np.hstack([found["fit"].aic, *found["fit"].parameters.values()])).all()
    # Left out of a loss, they add nothing to the gradient in a value that all series share.
    for found in STUDIES[family](*(change | {"uses": 0} for change in bad)):
        assert found["slopes"]["ridge"] == found["slopes"]["bound"] == 0
    for found in (first, last):
        assert found["loss"] == pytest.approx(alone["loss"], rel=1e-8)
        np.testing.assert_allclose(found["slopes"]["shift"], alone["slopes"]["shift"], atol=1e-7)


def test_a_failed_fit_has_no_derivative_and_no_forecast():
    (failed,) = STUDIES["score"]({"steps": 1})
    assert failed["fit"].status == sf.Status.STEP_LIMIT and np.isfinite(failed["loss"])
    assert np.isnan([failed["slopes"]["centre"], failed["slopes"]["held"]]).all()
    assert np.isnan(STUDIES["kalman"]({"steps": 1})[0]["ahead"]).all()


def test_an_optimum_on_a_corner_has_no_derivative():
    y = np.random.default_rng(0).laplace(size=101)
    model = sf.ScoreFilter(sf.densities.Laplace(varying="scale"), sf.Explicit(), 0.0, 0.9, 0.01)

    def location(y):
        fit = sf.fit(model, y, fixed=["mean", "persistence", "learning_rate"])
        return fit.parameters["density.location"], fit.converged

    (value, converged), slopes = jax.jit(jax.value_and_grad(location, has_aux=True))(y)
    assert converged and np.abs(y - value).min() < 1e-4
    assert np.isnan(slopes).all()


def level_log_likelihood(y, step, noise):
    """Of the differences, which are a moving average."""
    n = len(y) - 1
    covariance = (step + 2 * noise) * np.eye(n) - noise * (np.eye(n, k=1) + np.eye(n, k=-1))
    changes = np.diff(y)
    return -(changes @ np.linalg.solve(covariance, changes) + np.linalg.slogdet(covariance)[1]) / 2


def test_a_prior_gives_the_mode_that_scipy_finds_and_its_second_derivative():
    rng = np.random.default_rng(0)
    y = rng.normal(scale=0.3, size=60).cumsum() + rng.normal(scale=0.6, size=60)

    def mode(strength):
        def cost(logs):
            return strength * logs[0] ** 2 - level_log_likelihood(y, *np.exp(logs))

        found = optimize.minimize(cost, np.zeros(2), jac="3-point", options={"gtol": 1e-8})
        return np.exp(found.x[0])

    def estimate(strength):
        def prior(model):
            return -strength * jnp.log(model.state_variance) ** 2

        return sf.fit(sf.kalman.LocalLevel(), y, prior=prior).model.state_variance

    def with_slope(strength):
        value, slope = jax.value_and_grad(estimate)(strength)
        return slope, value

    slope, bend, value = jax.jit(lambda s: jax.jvp(with_slope, (s,), (1.0,), has_aux=True))(2.0)
    below, middle, above = map(mode, (1.96, 2.0, 2.04))
    assert middle > 1.5 * mode(0.0)
    assert value == pytest.approx(middle, rel=1e-5)
    assert slope == pytest.approx((above - below) / 0.08, rel=1e-3)
    assert bend == pytest.approx((above - 2 * middle + below) / 0.04**2, rel=1e-3)
