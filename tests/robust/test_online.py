import jax
import numpy as np
import pytest
from scipy import stats

import scorefilt_jax as sf
from scorefilt_jax.kalman import DCRW, Autoregression, LocalLevel
from scorefilt_jax.robust import (
    FastUpdating,
    InverseMultiquadric,
    Mahalanobis,
    NoiseThreshold,
    OnlineFilter,
    Threshold,
)
from tests.robust import roams_cases

N = 37
TRACK = DCRW(0.8, (0.1, 0.2), (0.4, 0.3), initial_mean=np.zeros(4))
Y = np.random.default_rng(0).normal(scale=0.5, size=(N, 2)).cumsum(axis=0)
Y[[5, 12, 30]] += 9
Y[12, 0] = Y[8, 1] = Y[18:22] = np.nan


def textbook(weigh, inflation=1.0):
    """Filtered means and the last covariance, from ``weigh(error, S, R)``, which gives w²."""
    transition, _, noise, observation, _, error_noise = map(np.asarray, TRACK.system().at(0))
    mean, covariance, means = np.zeros(4), np.zeros((4, 4)), []
    for y in Y:
        mean, covariance = transition @ mean, transition @ covariance @ transition.T + noise
        if (seen := ~np.isnan(y)).any():
            a, r = observation[seen], error_noise[np.ix_(seen, seen)]
            error, spread = y[seen] - a @ mean, a @ covariance @ a.T
            weight = weigh(error, spread + r, r)
            gain = weight * covariance @ a.T @ np.linalg.inv(weight * spread + r)
            mean, covariance = mean + gain @ error, covariance - gain @ a @ covariance
            covariance *= 1.0 if weight else inflation
        means.append(mean)
    return np.array(means), covariance


def square(error, covariance):
    return error @ np.linalg.solve(covariance, error)


def within_chi_square(error, s, r):
    return float(square(error, s) <= stats.chi2.ppf(0.99, len(error)))


@pytest.mark.parametrize(
    ("rule", "weigh", "inflation"),
    [
        (Threshold(), within_chi_square, 1.0),
        (FastUpdating(3.5), lambda e, s, r: float(square(e, s) <= 3.5**2), 2.0),
        (InverseMultiquadric(2.0), lambda e, s, r: 1 / (1 + e @ e / 4), 1.0),
        (Mahalanobis(3.0), lambda e, s, r: 1 / (1 + square(e, r) / 9), 1.0),
        (NoiseThreshold(9.0), lambda e, s, r: float(square(e, r) <= 81), 1.0),
    ],
)
def test_rows_taken_one_at_a_time_match_a_textbook_loop(rule, weigh, inflation):
    online, (means, covariance) = OnlineFilter(TRACK, rule), textbook(weigh, inflation)
    state, flags = sf.kalman.State(np.zeros(4), np.zeros((4, 4)), np.zeros((4, 0))), []
    for y, mean in zip(Y, means, strict=True):
        state, verdict = online.step(state, y)
        np.testing.assert_allclose(state.mean, mean, atol=1e-10)
        flags.append(bool(verdict.outlier))
    np.testing.assert_allclose(state.covariance, covariance, atol=1e-10)
    assert all(flags[t] for t in (5, 12, 30)) and not any(flags[18:22])


def out_inflating_on_missing_rows(online, y, out):
    """The package also doubles the covariance on a missing row, so do that here by hand."""
    state = sf.kalman.State(online.model.initial_mean, np.zeros((4, 4)), np.zeros((4, 0)))
    out = jax.tree.map(np.array, out)
    for t, row in enumerate(y):
        state, verdict = jax.device_get(online.step(state, row))
        state = state._replace(covariance=state.covariance * (1 + np.isnan(row).any()))
        out.forecasts[t], out.filtered[t] = verdict.forecast.mean, state.mean
    return out


@pytest.mark.parametrize("name", ["cluster_n100", "fixed_n200", "polar_bear_daily"])
def test_forecasts_and_flags_match_roams(reference, name):
    stored, _, y = roams_cases.load(reference, name)
    block = stored["test_block"]
    threshold = block["threshold"]
    for key, rule in {
        "classical_kalman": FastUpdating(np.inf),
        "roams_kalman": FastUpdating(np.inf),
        "roams_threshold": FastUpdating(threshold, inflation=1.0),
        "roams_fast_updating": FastUpdating(threshold),
    }.items():
        model = roams_cases.walk(stored[key.split("_")[0]]["parameters"], block["x0_mean"])
        out = jax.device_get(sf.filter(OnlineFilter(model, rule), roams_cases.padded(y, N)))
        if key == "roams_fast_updating" and np.isnan(y).any():
            out = out_inflating_on_missing_rows(OnlineFilter(model, rule), y, out)
        errors = np.sum((y - out.forecasts[: len(y)]) ** 2, axis=1)
        assert np.flatnonzero(out.outliers).tolist() == block[key]["flagged"]
        assert np.nanmean(errors) == pytest.approx(block[key]["msfe"], rel=1e-9)
        expected = block[key]["last_filtered_position"]
        np.testing.assert_allclose(out.filtered[len(y) - 1, :2], expected, atol=1e-9)


def test_a_gap_inflates_nothing_and_a_wild_value_spoils_nothing():
    y = np.zeros((N, 2))
    y[5:25], y[30] = np.nan, 1e200
    with pytest.warns(RuntimeWarning, match="row 30"):
        out = jax.device_get(sf.filter(OnlineFilter(TRACK, FastUpdating(3.0)), y))
    plain = sf.filter(OnlineFilter(TRACK, FastUpdating(np.inf)), np.where(y > 0, np.nan, y))
    np.testing.assert_allclose(
        out.forecast_covariance[:31], np.asarray(plain.forecast_covariance)[:31]
    )
    assert np.flatnonzero(out.outliers).tolist() == [30] and not out.filtered.any()


def test_a_smooth_threshold_is_tuned_by_gradient():
    rng = np.random.default_rng(1)
    level = 1e4 + rng.normal(scale=0.3, size=300).cumsum()
    y = level + rng.normal(scale=0.6, size=300) + 10 * (np.arange(300) % 10 == 5)
    model = LocalLevel(0.09, 0.36)
    online = OnlineFilter(model, Mahalanobis(30.0))
    tuned = sf.tune(online, y, truth=level, fixed=model.parameters(), steps=60)

    def error(threshold):
        mean, variance, squares = y[0], 0.36, (y[0] - level[0]) ** 2
        for value, truth in zip(y[1:], level[1:], strict=True):
            gain = (variance + 0.09) / (variance + 0.45 + ((value - mean) / threshold) ** 2)
            mean, variance = mean + gain * (value - mean), (1 - gain) * (variance + 0.09)
            squares += (mean - truth) ** 2
        return squares / 300

    assert tuned.loss == pytest.approx(error(float(tuned.model.rule.threshold)), rel=1e-9)
    assert tuned.loss < 1.001 * min(map(error, np.geomspace(0.5, 30, 60))) < error(30.0) / 2


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Threshold(0.0), "threshold must be"),
        (lambda: Mahalanobis(np.nan), "threshold must be"),
        (lambda: FastUpdating(inflation=0.5), "inflation must be"),
        (lambda: OnlineFilter(TRACK).step(None, [1.0, 2.0, 3.0]), "2 columns"),
        (lambda: OnlineFilter(Autoregression(), Mahalanobis(3.0)).step(None, 1.0), "has none"),
    ],
)
def test_bad_input_is_named(attempt, cause):
    with pytest.raises(ValueError, match=cause):
        attempt()
