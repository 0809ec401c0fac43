"""GARCH fits of series so long that the search begins on their first rows."""

import jax
import numpy as np
import pytest
from scipy import optimize, signal

import scorefilt_jax as sf

ROWS = 40_000
GARCH = sf.ScoreFilter(
    sf.densities.Normal("variance", link="identity"),
    sf.Explicit(scaling=1),
    mean=1.0,
    initial="long-run",
)


def returns(seed, rows=ROWS):
    random = np.random.default_rng(seed)
    log_scale = signal.lfilter([0.08], [1, -0.98], random.normal(size=rows))
    return np.exp(log_scale) * random.standard_t(8, rows)


def minus_log_likelihood(values, y):
    """In the usual ω, α and β, starting from the long-run variance."""
    mean, persistence, rate = values
    omega, alpha, beta = mean * (1 - persistence), persistence * rate, persistence * (1 - rate)
    later = signal.lfilter([1], [1, -beta], omega + alpha * y[:-1] ** 2, zi=[beta * mean])[0]
    variances = np.append(mean, later)
    return np.sum(np.log(2 * np.pi * variances) + y**2 / variances) / 2


SERIES = {
    "steady": returns(0),
    "first rows without movement": np.append(
        np.random.default_rng(1).normal(size=5000), returns(1, ROWS - 5000)
    ),
    "first rows far calmer": returns(2) * np.where(np.arange(ROWS) < 4000, 0.1, 1.0),
}


@pytest.mark.parametrize("case", SERIES)
def test_the_first_rows_do_not_decide_the_optimum(case):
    y = SERIES[case]
    fit = sf.fit(GARCH, y, fixed={"density.mean": 0.0})
    found = np.array([fit.parameters[name] for name in ("mean", "persistence", "learning_rate")])
    bounds = [(1e-3, 100), (0.5, 1 - 1e-12), (1e-4, 0.9)]
    options = {"xatol": 1e-7, "fatol": 1e-7, "maxiter": 2000}
    reference = min(
        optimize.minimize(
            minus_log_likelihood, start, y, "Nelder-Mead", bounds=bounds, options=options
        ).fun
        for start in ([y.var(), 0.95, 0.1], [y[:100].var(), 0.999, 0.05])
    )
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(-minus_log_likelihood(found, y), abs=1e-4)
    assert fit.log_likelihood > -reference - 1e-3


def test_missing_rows_after_the_first_change_nothing_but_the_route():
    y = returns(3, ROWS + 3000)
    y[1:3000] = np.nan
    fit = sf.fit(GARCH, y, fixed={"density.mean": 0.0})
    again = sf.fit(fit.model, y, fixed=["density.mean"], starts="model")
    assert fit.converged and again.converged
    assert again.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-4)


def test_no_free_value_makes_the_long_run_variance_negative():
    view = sf.unconstrained(GARCH, y=returns(0, 100))
    assert 0 < jax.tree.map(lambda free: free - 20, view).model.mean < 1e-6
