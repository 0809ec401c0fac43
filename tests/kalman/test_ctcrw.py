from decimal import Decimal, localcontext

import jax
import numpy as np
import pytest
from scipy.linalg import block_diag, expm
from scipy.stats import multivariate_normal

import scorefilt_jax as sf
from scorefilt_jax.kalman import CTCRW

GAPS = np.array([0.0, 0.3, 0.0, 1e-4, 2.0, 0.49, 0.51, 9.0, 1.0])
system = jax.jit(lambda model, x: model.system(x))


def test_the_matrices_solve_the_differential_equation():
    built = system(CTCRW(2.0, 0.7), GAPS)
    drift, noise = np.array([[0, 1], [0, -0.5]]), np.diag([0, 0.7])
    for t, gap in enumerate(GAPS):
        # Van Loan's method gives both matrices from one exponential.
        both = expm(gap * np.block([[-drift, noise], [np.zeros((2, 2)), drift.T]]))
        transition = both[2:, 2:].T
        for got, wanted in [
            (built.transition, transition),
            (built.state_covariance, transition @ both[:2, 2:]),
        ]:
            np.testing.assert_allclose(got[t], np.kron(wanted, np.eye(2)), rtol=1e-9, atol=1e-24)


def test_the_position_noise_keeps_its_digits_at_any_gap():
    gaps = np.array([1e-12, 1e-6, 1e-3, 0.1, 0.2499, 0.2501, 1.0, 1e3, 1e9])
    with localcontext(prec=80):
        exact = [2 * u - 3 + 4 * (-u).exp() - (-2 * u).exp() for u in map(Decimal, gaps)]
    got = system(CTCRW(), gaps).state_covariance[:, 0, 0]
    np.testing.assert_allclose(got, np.array(exact, dtype=float), rtol=1e-13)


def test_the_likelihood_and_its_gradient_match_the_joint_normal():
    rng, n = np.random.default_rng(0), len(GAPS)
    roots = rng.normal(size=(n, 2, 2, 2))
    x = {"gap": GAPS, "error": roots @ roots.swapaxes(2, 3), "known_error": np.full(n, 0.01)}
    y = rng.normal(size=(n, 2)).cumsum(axis=0)

    def joint(tau, variance, *factors):
        def spread(lag):  # the variance of a displacement
            return 2 * variance * tau**2 * (np.abs(lag) / tau + np.expm1(-np.abs(lag) / tau))

        t = GAPS.cumsum()
        moves = (spread(t)[:, None] + spread(t) - spread(t[:, None] - t)) / 2
        errors = np.einsum("k,nkij->nij", factors, x["error"]) + 0.01 * np.eye(2)
        covariance = np.kron(moves, np.eye(2)) + block_diag(*errors)
        steps = np.kron(np.diff(np.eye(n), axis=0), np.eye(2))
        density = multivariate_normal(cov=steps @ covariance @ steps.T)
        return density.logpdf(steps @ y.ravel()) - np.log(2 * np.pi)

    point = np.array([2.0, 0.7, 0.3, 0.1])
    ours = jax.value_and_grad(lambda p: sf.log_likelihood(CTCRW(p[0], p[1], p[2:]), y, x))
    value, gradient = jax.jit(ours)(point)
    assert value == pytest.approx(joint(*point), rel=1e-9)
    slopes = [(joint(*point + h) - joint(*point - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (None, "needs the time since the previous row"),
        (-GAPS, "row 1.*is negative; sort"),
        ({"gap": GAPS, "errors": GAPS}, "no input 'errors'"),
        ({"gap": GAPS, "error": np.ones((9, 2))}, "must have shape"),
        ({"gap": GAPS, "error": np.tile([[1, 2], [2, 1]], (9, 1, 1))}, "not a covariance"),
    ],
)
def test_bad_inputs_are_named(x, message):
    with pytest.raises(ValueError, match=message):
        sf.filter(CTCRW(), np.zeros((9, 2)), x)
