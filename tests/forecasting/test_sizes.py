"""Lengths, horizons and numbers of paths within a size class share their programs."""

import dataclasses
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scorefilt_jax as sf
from scorefilt_jax import densities, kalman
from scorefilt_jax.cli.fit import _paths
from tests.checks import compilations

RANDOM = np.random.default_rng(0)
COUNTS, INPUTS = RANDOM.poisson(3, 120).astype(float), RANDOM.uniform(0.5, 1, (120, 1))
MODELS = {
    "score": sf.ScoreFilter(densities.Poisson(), sf.Explicit(), 1.0),
    "linear score": sf.ScoreFilter(densities.Normal()),
    "kalman": kalman.Regression(),
    "bellman": sf.bellman.BellmanFilter(densities.Poisson(), 1.0),
    "online": sf.robust.OnlineFilter(kalman.Regression(), sf.robust.Mahalanobis(3.0)),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_new_sizes_compile_nothing_and_change_no_path(model):
    def forecast(n, horizon, paths):
        given = {"y": COUNTS[:n], "x": INPUTS[:n], "future_x": INPUTS[:horizon]}
        return sf.forecast(model, horizon, paths=paths, **given)

    def use(n, horizon, paths):
        forecast(n, horizon, paths).summary()
        rows = sf.forecasting.predictive(model, COUNTS[:n], INPUTS[:n])
        rows.backtest(0.1)
        return forecast(n, horizon, paths).paths

    first = use(40, 3, 100)
    with compilations() as events:
        use(57, 9, 1234)
    assert not events
    assert_allclose(forecast(40, 20, 700).paths[:100, :3], first, rtol=1e-12)


def test_figures_and_tables_of_a_new_length_compile_nothing():
    fit = sf.fit(MODELS["score"], COUNTS)
    level = kalman.LocalLevel()
    robust = {
        n: sf.robust.fit(level, y, method="oracle", outliers=y > 6)
        for n, y in ((40, COUNTS[:40]), (57, COUNTS[:57]))
    }

    def use(n):
        short = dataclasses.replace(fit, y=COUNTS[:n])
        sf.plots.filtered(short)
        sf.plots.state_band(sf.filter(MODELS["bellman"], short.y))
        sf.forecasting.compare([short])
        _paths(short, short.y)
        sf.plots.value_at_risk(robust[n])
        sf.plots.fan(sf.forecast(robust[n], n // 10))

    use(40)
    with compilations() as events:
        use(57)
    assert not events


def test_a_student_t_forecast_loads_no_slow_module():
    script = """
import sys, scorefilt_jax as sf
model = sf.ScoreFilter(sf.densities.StudentT(), sf.Explicit())
sf.forecast(model, 2, y=[0.1, -0.4], paths=100).summary()
assert not {"scipy.stats", "scipy.sparse", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
