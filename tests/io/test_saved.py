import json
from dataclasses import replace
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import scorefilt_jax as sf
from scorefilt_jax import densities, kalman

SAMPLES = Path(__file__).parent / "samples"
NILE = sf.io.nile()[1]


def family(name):
    make = densities.BY_NAME[name]
    return (
        make(3) if isinstance(make, type) and issubclass(make, densities.VectorDensity) else make()
    )


def nudged(model):
    """A model that differs from the defaults in every digit of its positive parameters."""
    rules = model.constraints()
    return model.with_parameters(
        {
            name: np.asarray(value) * np.pi / 3
            for name, value in model.parameters().items()
            if type(rules[name]) is sf.constraints.Positive
        }
    )


MODELS = {name: lambda name=name: sf.ScoreFilter(family(name)) for name in densities.BY_NAME} | {
    "every option": lambda: sf.ScoreFilter(
        densities.StudentT(link="softplus", df=4.5),
        sf.Explicit(0.5),
        initial=0.3,
        fit_initial=True,
        regressors="inside",
        coefficients=[0.1, 0.2],
        regressor_mean=[1.0, 2.0],
        lags=(1, 12),
        score_lags=(2,),
        leverage=0.2,
    ),
    "vector state": lambda: sf.ScoreFilter(
        densities.Normal(("mean", "variance"), link={"mean": sf.constraints.Interval(-2.0, 5.0)}),
        persistence=[[0.5, 0.1], [0.0, 0.7]],
    ),
    "inflated": lambda: sf.ScoreFilter(
        densities.ZeroInflated(densities.Poisson(link="softplus"), "inflation", mean=3.0)
    ),
    "GARCH": lambda: sf.volatility.GARCH("skew-t", gamma=0.04, beta=0.8, initial="long-run"),
    "EGARCH": lambda: sf.volatility.EGARCH("ged", autoregression=[0.2, 0.1], initial=1.5),
    "DCC": lambda: sf.volatility.DCC("t", True, initial="sample"),
    "DCC of three": lambda: sf.volatility.DCC(mean=[0.1, 0.2, 0.3], correlation=0.4, initial=2.0),
    "Kalman rate": lambda: sf.ScoreFilter(densities.Poisson(), learning_rate=sf.KalmanRate(0.2)),
    "Bellman": lambda: sf.bellman.BellmanFilter(densities.Poisson(), estimate="mode"),
    "online": lambda: sf.robust.OnlineFilter(kalman.DCRW(), sf.robust.FastUpdating(np.inf)),
    "level": lambda: kalman.LocalLevel(1.0, [2.0, 3.0], shared=True),
    "trend": kalman.LocalLinearTrend,
    "structural": lambda: kalman.Structural(
        kalman.Trend(damped=True),
        kalman.Season(52.18, 3, name="year"),
        kalman.Season(7, variance=0.3),
        kalman.Cycle(9.0, longest=40),
        kalman.ARMA(ar=[0.5], ma=[0.2], breaks=False),
        kalman.Regressors([0.1, 0.2]),
        observation_variance=None,
    ),
    "seasonal": lambda: kalman.Seasonal(4, slope_variance=0.1),
    "autoregression": lambda: kalman.Autoregression(2, [0.5, 0.2], observation_variance=0.3),
    "regression": lambda: kalman.Regression([0.1, 0.2], intercept=False),
    "DCRW": lambda: kalman.DCRW(0.7, initial_mean=np.arange(4.0)),
    "CTCRW": lambda: kalman.CTCRW(2.0, 3.0, [1.0, 2.0]),
    "matrices": lambda: kalman.LinearGaussian(
        transition=np.eye(2) / 2,
        state_covariance=np.diag([1.0, 0.0]),
        observation=np.ones((5, 1, 2)),
        observation_covariance=1.0,
        varying="observation",
        free=["transition", "state_covariance"],
        constraints={"transition": sf.constraints.Stable()},
    ),
}


def same(first, second):
    return eqx.tree_equal(*jax.device_get((first, second)))


def copied(value, folder, **options):
    sf.save(value, folder / "saved.json")
    return sf.load(folder / "saved.json", **options)


@pytest.mark.parametrize("name", MODELS)
def test_every_built_in_model_comes_back_exactly(name, tmp_path):
    model = MODELS[name]()
    model = model if name == "matrices" else nudged(model)
    assert same(copied(model, tmp_path), model)


def test_every_state_space_model_is_in_the_list_above():
    exported = (getattr(kalman, name) for name in kalman.__all__)
    kinds = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, sf.Model)}
    listed = {type(make()) for name, make in MODELS.items() if name not in densities.BY_NAME}
    assert kinds - listed == {kalman.StateSpaceModel}


def test_a_model_with_code_of_its_own_needs_that_code_again(tmp_path):
    def level(parameters, x):
        return kalman.System(1.0, parameters["q"], 1.0, 1.0)

    model = kalman.LinearGaussian(level, {"q": 0.123})
    with pytest.raises(ValueError, match="pass it as like="):
        copied(model, tmp_path)
    with pytest.raises(ValueError, match="like has the arrays"):
        copied(model, tmp_path, like=kalman.LocalLevel())
    assert same(copied(model, tmp_path, like=kalman.LinearGaussian(level, {"q": 1.0})), model)


def test_the_fit_of_format_1_goes_on_as_if_never_stopped(tmp_path):
    fit = sf.load(SAMPLES / "version1_fit.json")
    np.testing.assert_array_equal(fit.y, np.where(np.arange(80) == 5, np.nan, NILE[:80]))
    result = sf.resume(fit, NILE[80:])
    assert np.sum(result.log_densities[:80]) == pytest.approx(fit.log_likelihood, rel=1e-10)
    model, state = fit.model, float(fit.model.mean)
    gain = model.learning_rate / (model.learning_rate + model.density.variance)
    mean, persistence, gain = map(float, (model.mean, model.persistence, gain))
    for y in [*fit.y, *NILE[80:]]:
        state = mean + persistence * (state - mean)
        state += 0 if np.isnan(y) else gain * (y - state)
    assert result.filtered[-1] == pytest.approx(state, rel=1e-10)
    assert fit.converged
    assert copied(fit, tmp_path).summary() == fit.summary()


def test_the_robust_fit_of_format_1_flags_a_new_outlier(tmp_path):
    fit = sf.load(SAMPLES / "version1_robust.json")
    assert np.flatnonzero(fit.outliers).tolist() == [10]
    assert copied(fit, tmp_path).summary() == fit.summary()
    longer = sf.resume(fit, NILE[80:] + 2000 * (np.arange(20) == 7))
    assert np.flatnonzero(longer.outliers).tolist() == [10, 87]
    assert same(longer.model, fit.model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not complete JSON"),
        (lambda text: "[1]", "not written by scorefilt_jax"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2.*upgrade"),
        (lambda text: text.replace("densities.Normal", "os.getcwd"), "'os.getcwd' is nothing"),
        (lambda text: text.replace('"float64"', '"object"'), "'array' is nothing"),
        (lambda text: text.replace('"steps"', '"stairs"'), "damaged"),
    ],
)
def test_a_file_that_cannot_be_loaded_says_why(change, message, tmp_path):
    (tmp_path / "bad.json").write_text(change((SAMPLES / "version1_fit.json").read_text()))
    with pytest.raises(ValueError, match=message):
        sf.load(tmp_path / "bad.json")


def test_the_file_names_only_public_classes_and_arguments(tmp_path):
    sf.save(kalman.LocalLevel(2.0), tmp_path / "level.json")
    content = json.loads((tmp_path / "level.json").read_text())["content"]
    assert content["type"] == "kalman.LocalLevel"
    assert content["arguments"]["state_variance"]["values"] == [2.0]


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2024-03-01", periods=100, freq="B", tz="America/New_York", name="day"),
        pd.period_range("1871", periods=100, freq="Q"),
        pd.Index(np.arange(1871, 1971)),
        pd.Index([f"row {i}" for i in range(100)]),
    ],
)
def test_pandas_labels_are_saved_and_carried_on(index, tmp_path):
    y = pd.Series(NILE, index, name="flow")
    fit = copied(replace(sf.load(SAMPLES / "version1_fit.json"), y=y[:80]), tmp_path)
    pd.testing.assert_series_equal(fit.y, y[:80])
    assert sf.resume(fit, y[80:]).filtered.index.equals(index)
    if isinstance(index, pd.DatetimeIndex):
        with pytest.raises(ValueError, match="only new rows"):
            sf.resume(fit, y)


def test_constraints_are_saved_or_asked_for_again(tmp_path):
    fit = sf.load(SAMPLES / "version1_fit.json")
    rules = {"persistence": sf.constraints.Interval(0.0, 0.99)}
    loaded = copied(replace(fit, constraints=rules, certified=True), tmp_path)
    assert loaded.constraints == rules and loaded.certified
    own = replace(fit, constraints={"persistence": lambda model: rules["persistence"]})
    with pytest.raises(ValueError, match="again as constraints="):
        sf.forecasting.bootstrap(copied(own, tmp_path))


def test_a_fit_that_failed_is_not_resumed():
    failed = replace(sf.load(SAMPLES / "version1_fit.json"), status=sf.Status.STALLED)
    with pytest.raises(ValueError, match="did not converge"):
        sf.resume(failed, NILE[80:])
