"""Certificates and error bounds that take their constants from the regressors."""

import jax
import numpy as np
import pytest

import scorefilt_jax as sf
from scorefilt_jax.bounds import Correct, Misspecified
from scorefilt_jax.densities import Bernoulli, Binomial, Normal, Poisson
from scorefilt_jax.experiments import regression
from tests.checks import differences

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(20, 6, 2))
POWERS = np.linalg.eigvalsh(X.mT @ X)


def moving(density, update=None, persistence=0.9, rate=0.1):
    return sf.ScoreFilter(density, update, 0.0, persistence, rate, regressors="moving")


def test_the_rate_of_a_certificate_is_that_of_the_worst_row():
    implicit = sf.bounds.stability(moving(Normal(variance=2.0), persistence=1.0), x=X)
    assert implicit.certified
    assert implicit.rate == pytest.approx(1 / (1 + 0.1 * POWERS.min() / 2))
    inputs = {"regressors": X, "trials": np.tile([8.0, 1, 1, 1, 1, 1], (20, 1))}
    explicit = sf.bounds.stability(moving(Binomial(), sf.Explicit()), x=inputs)
    assert explicit.rate == pytest.approx(0.9 * (0.1 * 2 * POWERS.max() - 1))


def test_a_direction_that_a_row_leaves_open_is_not_certified_to_shrink():
    model, x = moving(Normal(), persistence=1.0, rate=1e9), X.copy()
    x[3, :, 1] = x[3, :, 0] / 3
    assert not sf.bounds.stability(model, x=x).certified


@pytest.mark.parametrize("update", [sf.Implicit(), sf.Explicit(1)])
def test_the_bound_is_exact_for_orthogonal_regressors(update):
    x = np.linalg.qr(X)[0] * 3**0.5
    gain = 0.15 / 1.15 if isinstance(update, sf.Implicit) else 0.3
    exact = 2 * ((1 - gain) ** 2 * 0.05 + gain**2 * 2 / 3) / (1 - (0.9 * (1 - gain)) ** 2)
    bound = sf.bounds.mse(moving(Normal(variance=2.0), update), Correct(0.05), x=x)
    assert bound.asymptotic == pytest.approx(exact)


def test_counts_take_their_information_from_the_law_of_the_state():
    spread, inputs = 0.01 / (1 - 0.81), {"regressors": X, "offset": np.full(20, 1.5)}
    lengths = np.sum(X**2, axis=2)
    noise = 0.1**2 * np.sum(lengths * np.exp(1.5 + spread * lengths / 2), axis=1).max()
    bound = sf.bounds.mse(moving(Poisson()), Correct(0.01), x=inputs)
    assert bound.asymptotic == pytest.approx((noise + 0.02) / (1 - 0.81))
    assert "score" in sf.bounds.mse(moving(Poisson()), Misspecified(0.1, 1.0), x=X).reason
    assert "needed as x" in sf.bounds.mse(moving(Bernoulli()), Correct(0.01)).reason


def test_the_bound_has_exact_derivatives():
    def bound(v):
        model = moving(Normal(variance=v[0]), rate=v[1:3])
        return sf.bounds.mse(model, Correct(v[3]), x=X).asymptotic

    point, both = np.array([2.0, 0.1, 0.3, 0.05]), jax.jit(jax.value_and_grad(bound))
    np.testing.assert_allclose(both(point)[1], differences(lambda v: both(v)[0], point), 1e-6)


def test_the_noise_of_moving_coefficients_is_estimated_from_rows_of_full_rank():
    x = RANDOM.normal(size=(500, 12, 2))
    y = RANDOM.normal(np.einsum("tnk,tk->tn", x, RANDOM.normal(0, [0.5, 0.25], (500, 2)).cumsum(0)))
    y[::7, 1:] = np.nan
    found = sf.bounds.estimate(moving(Normal(), persistence=1.0), y, x, keep_persistence=True)
    np.testing.assert_allclose(np.diag(found.correct.state_covariance), [0.25, 0.0625], rtol=0.25)


def test_the_study_stays_under_its_bounds_where_the_explicit_filter_fails(monkeypatch):
    small = {"COEFFICIENTS": 3, "OBSERVATIONS": 6, "LEARNING_RATES": (0.02, 3.0)}
    for name, value in (small | {"STATE_NOISE": (1 - 0.99**2) / 3}).items():
        monkeypatch.setattr(regression, name, value)
    for name in ("bound", "_regressors"):
        monkeypatch.setattr(regression, name, getattr(regression, name).__wrapped__)
    results = regression.study(progress=False)
    rows = regression.table(results).set_index(["problem", "method", "learning_rate"])
    assert rows.loc[("least squares", "explicit", 3.0), "failed"] == 8
    bounded = rows[np.isfinite(rows["bound"])]
    assert len(bounded) == 6 and (bounded["mean"] < bounded["bound"]).all()
    assert [axes.get_title() for axes in sf.plots.study(results).axes] == list(regression.PROBLEMS)
