import jax
import numpy as np
import pytest
from scipy import optimize

import scorefilt_jax as sf
from scorefilt_jax.kalman import DCRW, Autoregression, LocalLevel
from tests.robust import roams_cases
from tests.robust.roams_cases import flat, padded

LONGEST = 329
RNG = np.random.default_rng(0)
LEVEL = RNG.normal(scale=0.3, size=100).cumsum()
BAD = np.arange(100) % 12 == 7
Y = LEVEL + RNG.normal(scale=0.6, size=100) + 8 * BAD
Y[40] = np.nan
TRACK = padded(RNG.normal(size=(60, 2)).cumsum(axis=0) + RNG.normal(size=(60, 2)), LONGEST)


def published(y, model=None, **options):
    return sf.robust.fit(model or DCRW(), padded(y, LONGEST), method="published", **options)


@pytest.mark.parametrize("name", roams_cases.NAMES)
def test_published_method_matches_roams_along_the_whole_path(reference, name):
    stored, y, _ = roams_cases.load(reference, name)
    settings, expected = stored["settings"], stored["roams"]
    model = roams_cases.walk(
        settings["start"], settings["x0_mean"], settings["x0_cov_times_identity"]
    )
    # The other cases use the authors' usual prior and start, which are the defaults.
    fit = published(y, model, start=model.parameters()) if "cluster" in name else published(y)
    assert fit.converged and np.flatnonzero(fit.outliers).tolist() == expected["flagged"]
    assert fit.penalty == pytest.approx(expected["lambda"], abs=1e-3)
    assert fit.path.iterations[fit.path.selected] == expected["iterations"]
    np.testing.assert_allclose(flat(fit.model), list(expected["parameters"].values()), rtol=1e-3)
    path = {key: [point[key] for point in expected["path"]] for key in expected["path"][0]}
    assert fit.path.n_outliers.tolist() == path["n_flagged"]
    assert fit.path.converged.tolist() == path["converged"]
    np.testing.assert_allclose(fit.path.criterion, path["bic"], atol=0.01)
    assert fit.path.log_likelihood[fit.path.selected] == pytest.approx(fit.log_likelihood)
    rows = np.genfromtxt(reference / "robust" / f"{name}_fit.csv", delimiter=",", skip_header=1)
    np.testing.assert_allclose(fit.fitted[: len(y)], rows[:, -2:], atol=2e-3)


def test_published_options(reference):
    stored, y, _ = roams_cases.load(reference, "polar_bear_daily")
    fine = published(y, grid_size=50)
    assert fine.penalty == pytest.approx(stored["roams_50_lambdas"]["lambda"], abs=1e-3)
    assert published(y, select=0.02).outliers.sum() == 6
    with pytest.warns(sf.ConvergenceWarning, match="still changing"):
        assert published(y, penalty=2.0).outliers.sum() == 85


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (TRACK * 1000, {}, "flags half the rows"),
        (np.tile([[0.0], [1], [-1], [1.2], [-1.2]], (12, 2)), {}, "grid of penalties"),
        (np.roll(TRACK, 1, axis=0), {}, "first row"),
        (np.repeat(TRACK[:60], 3, axis=0), {}, "half the steps"),
        (np.where(np.arange(LONGEST)[:, None] % 2, np.nan, TRACK), {}, "adjacent"),
        (TRACK, {"grid_size": 1}, "grid_size"),
        (TRACK, {"select": "default"}, "select must be"),
        (TRACK, {"start": {"persistence": 2.0}}, "persistence must be"),
    ],
)
def test_published_method_says_why_it_fails(y, options, cause):
    with pytest.raises(ValueError, match=cause):
        published(y, **options)


def test_a_published_batch_keeps_each_failure_apart():
    ys = [TRACK * 1000, TRACK, np.roll(TRACK, 1, axis=0)]
    with pytest.warns(sf.ConvergenceWarning, match="only 1 of 3"):
        fits = sf.robust.fit_many(DCRW(), ys, method="published", grid_size=4, chunk_size=1)
    assert fits.status.tolist() == [sf.Status.HALF_FLAGGED, 0, sf.Status.BAD_DATA]
    assert "first row" in fits.message(2)
    np.testing.assert_array_equal(fits[1].fitted, published(TRACK, grid_size=4).fitted)


@pytest.mark.parametrize("name", ["cluster_n100", "fixed_n200"])
def test_objectives_match_roams(reference, name):
    stored, y, _ = roams_cases.load(reference, name)
    values, spread = stored["fixed_parameters"], stored["settings"]["x0_cov_times_identity"]
    expected = values["crevits_croux"]
    model = roams_cases.walk(values["parameters"], expected["x0_mean"], spread)
    for objective, key in [
        (sf.robust.huber_objective, "huber_objective"),
        (sf.robust.trimmed_objective, "trimmed_objective_alpha_0.1"),
    ]:
        value = float(objective(model, padded(y, 200))) * 200 / len(y)
        assert value == pytest.approx(expected[key], rel=1e-12)


@pytest.mark.parametrize("method", ["huber", "trimmed"])
def test_weighted_estimators_reach_their_minimum_in_any_units(method):
    objective = getattr(sf.robust, f"{method}_objective")
    fit = sf.robust.fit(LocalLevel(), Y, method=method)
    peer = optimize.minimize(
        lambda free: float(objective(LocalLevel(*np.exp(free)), Y)), [-2, -1], method="Nelder-Mead"
    )
    assert fit.converged and fit.method == method and fit.outliers[BAD].all()
    assert objective(fit.model, Y) < peer.fun + 1e-6
    assert np.sqrt(np.mean((fit.fitted - LEVEL) ** 2)) < 0.6
    ys = [1e-5 * Y + 3, Y[:70]]
    fits = sf.robust.fit_many(LocalLevel(), ys, method=method, chunk_size=1)
    assert fits.converged.all() and len(fits[1].outliers) == 70
    np.testing.assert_array_equal(fits[0].outliers, fit.outliers)
    np.testing.assert_allclose(flat(fits[0].model), 1e-10 * flat(fit.model), rtol=1e-2)


def test_the_matrix_root_has_right_derivatives_where_variances_coincide():
    def root(t):
        return sf.robust.huber._square_roots(np.eye(2) + t * np.array([[0.0, 1], [1, 0]]))[0]

    slope, bend = jax.jit(lambda t: jax.jvp(jax.jacfwd(root), (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(slope, [[0, 0.5], [0.5, 0]], atol=1e-12)
    np.testing.assert_allclose(bend, -np.eye(2) / 4, atol=1e-12)


def test_classical_and_oracle_are_maximum_likelihood():
    classical = sf.robust.fit(LocalLevel(), Y, method="classical")
    assert not classical.outliers.any() and classical.path is None
    np.testing.assert_allclose(flat(classical.model), flat(sf.fit(LocalLevel(), Y).model))
    flags = [BAD, BAD[:50]]
    with pytest.warns(sf.ConvergenceWarning, match="each of the 100 rows"):
        fits = sf.robust.fit_many(LocalLevel(), [Y, Y], method="oracle", outliers=flags)
    oracle, plain = fits[0], sf.fit(LocalLevel(), np.where(BAD, np.nan, Y))
    assert oracle.log_likelihood == pytest.approx(plain.log_likelihood)
    np.testing.assert_allclose(oracle.shifts, np.where(BAD, Y - oracle.fitted, 0.0))
    assert "oracle estimator" in oracle.summary()


@pytest.mark.parametrize(
    ("model", "y", "options", "cause"),
    [
        (LocalLevel(), Y, {"method": "oracle"}, "needs outliers="),
        (LocalLevel(), Y, {"method": "oracle", "outliers": np.flatnonzero(BAD)}, "true or false"),
        (LocalLevel(), Y, {"method": "trimmed", "share": 0.5}, "share must"),
        (Autoregression(), Y, {"method": "huber"}, "observation noise"),
        (DCRW(), np.where(np.eye(2)[BAD * 1], np.nan, Y[:, None]), {"method": "huber"}, "complete"),
    ],
)
def test_bad_input_is_named(model, y, options, cause):
    with pytest.raises(ValueError, match=cause):
        sf.robust.fit(model, y, **options)
