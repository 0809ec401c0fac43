"""Robust fits under ``jit``, ``vmap`` and ``grad``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorefilt_jax as sf
from tests.traced_studies import Study, at_rows, used

ROWS, HELD_OUT, OUTLIERS, BREAK = 100, 20, [20, 50, 90], 70
TRUTH = sf.kalman.LocalLevel(0.1, 0.4)
SHIFTS = at_rows(ROWS, [0, 17, 18], np.nan) + at_rows(ROWS, OUTLIERS, 8.0)
SHIFTS_AND_BREAK = SHIFTS + at_rows(ROWS, range(BREAK, ROWS), 9.0)


def fitted(y, given):
    return sf.robust.fit(
        TRUTH.with_parameters(given["start"]),
        y,
        constraints={"state_variance": sf.constraints.Positive(given["bound"])},
        prior=lambda model: -given["strength"] * model.observation_variance,
        penalty=given["penalty"],
    )


def replicate(given):
    y = sf.simulate(TRUTH, ROWS + HELD_OUT, key=jax.random.key(given["seed"].astype(int))).y
    fit = used(fitted(given["scale"] * y[:ROWS] + given["shift"], given), given)
    score = sf.filter(fit.model, y).log_densities[ROWS:].sum()
    rows = fit.fitted + fit.shifts + fit.state_shifts[:, 0]
    loss = score + (fit.log_likelihood + rows @ np.cos(np.arange(ROWS))) / 10
    return loss, {"fit": fit, "y": y, "score": score}


STUDY = Study(
    replicate,
    seed=0,
    scale=1.0,
    shift=SHIFTS_AND_BREAK,
    start={"state_variance": 1.0, "observation_variance": 1.0},
    bound=1e-3,
    strength=3.0,
    penalty=4.0,
    uses=1,
)


@pytest.mark.filterwarnings("ignore::scorefilt_jax.robust.DoubtWarning")
def test_a_compiled_study_has_the_optima_of_plain_fits_at_each_penalty():
    changes = [{"seed": seed, "penalty": p} for seed in range(4) for p in (2.5, 4.0, 30.0)]
    counts = []
    for change, found in zip(changes, STUDY(*changes), strict=True):
        given = jax.tree.map(np.asarray, STUDY.usual | change)
        fit, plain = found["fit"], fitted(found["y"][:ROWS] + SHIFTS_AND_BREAK, given)
        assert fit.converged and fit.penalty == change["penalty"]
        np.testing.assert_array_equal([fit.outliers, fit.breaks], [plain.outliers, plain.breaks])
        assert fit.parameters == pytest.approx(plain.parameters, abs=1e-6)
        np.testing.assert_allclose(fit.fitted, plain.fitted, atol=1e-5)
        score = sf.filter(plain.model, found["y"]).log_densities[ROWS:].sum()
        assert found["score"] == pytest.approx(float(score), abs=1e-4)
        counts.append(fit.outliers.sum())
    low, middle, high = np.reshape(counts, (4, 3)).sum(axis=0)
    assert low > middle > high == 0


@pytest.mark.parametrize("shift", [SHIFTS, SHIFTS_AND_BREAK], ids=["outliers", "break"])
def test_gradients_match_differences_from_cold_and_warm_starts(shift):
    cold = STUDY.check_slopes(["shift", "strength"], shift=shift)
    warm = STUDY.check_slopes(["shift", "strength"], shift=shift, start=cold["fit"].parameters)
    for found in (cold, warm):
        assert np.flatnonzero(found["fit"].outliers).tolist() == OUTLIERS
        assert np.flatnonzero(found["fit"].breaks).tolist() == [BREAK] * (shift is not SHIFTS)
        assert found["slopes"]["penalty"] == 0


def test_an_optimum_on_a_bound_moves_with_it():
    found = STUDY.check_slopes(["bound", "shift"], bound=0.4)
    assert found["fit"].parameters["state_variance"] == pytest.approx(0.4, rel=1e-4)


def test_bad_data_get_a_status_and_spoil_no_other_series():
    bad = [
        {"shift": at_rows(ROWS, [5], np.inf)},
        {"shift": np.full(ROWS, np.nan)},
        {"scale": 0.0, "shift": np.ones(ROWS)},
        {"penalty": np.nan},
        {"penalty": -4.0},
    ]
    alone, (*refused, last) = STUDY({})[0], STUDY(*bad, {})
    for found in refused:
        assert found["fit"].status == sf.Status.BAD_DATA
        assert np.isnan(found["slopes"]["strength"])
    # Left out of a loss, they add nothing to the gradient in a value that all series share.
    for found in STUDY(*(change | {"uses": 0} for change in bad)):
        assert found["slopes"]["strength"] == found["slopes"]["bound"] == 0
    assert last["loss"] == alone["loss"]
    np.testing.assert_allclose(last["slopes"]["shift"], alone["slopes"]["shift"], atol=1e-10)


class JointLevels(sf.kalman.LocalLevel):
    """Two levels that jump together, so that a break has a full covariance."""

    def break_directions(self, x=None):
        return jnp.eye(2)[None]


def test_estimate_has_a_gradient_through_a_break_in_two_directions():
    rng = np.random.default_rng(0)
    y = rng.normal(scale=0.3, size=(60, 2)).cumsum(axis=0) + rng.normal(scale=0.6, size=(60, 2))
    y[10] += 8
    y[30:] += (9, -6)
    settings = sf.robust.Settings(fixed=frozenset({"observation_variance"}))

    def summed(y, noise, start):
        fit = sf.robust.estimate(JointLevels(start, noise), y, settings=settings)
        return fit.model.state_variance.sum() + fit.state_shifts.sum() / 100, fit

    loss = jax.jit(jax.value_and_grad(summed, (0, 1), has_aux=True))
    noise, move, step = np.full(2, 0.36), rng.normal(size=y.shape), 1e-3
    cold = loss(y, noise, np.ones(2))[0][1]
    assert np.flatnonzero(cold.breaks).tolist() == [30]
    for start in (np.ones(2), np.asarray(cold.model.state_variance)):
        slopes = loss(y, noise, start)[1]
        for dy, dnoise in ((move, 0.0), (0.0, 1.0)):
            ends = [loss(y + h * dy, noise + h * dnoise, start)[0][0] for h in (-step, step)]
            slope = np.sum(slopes[0] * dy) + np.sum(slopes[1] * dnoise)
            assert slope == pytest.approx(np.diff(ends).item() / (2 * step), rel=1e-3)


def test_the_published_method_says_that_it_cannot_be_traced():
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda y: sf.robust.fit(TRUTH, y, method="published"))(np.arange(30.0))
