import jax
import numpy as np
import pytest

from scorefilt_jax.robust import simulators

KEY = jax.random.key(0, impl="unsafe_rbg")  # the generator that compiles fastest


def lengths(sample):
    return np.linalg.norm(np.asarray(sample.y) - np.asarray(sample.clean), axis=-1)


def test_shares_are_exact_and_nested_and_test_rows_continue_the_track():
    @jax.jit
    def replicate(share):
        return simulators.study(KEY, 2000, share, kind="multi-level", test_outliers=(4, 14))

    train, test = jax.tree.map(lambda *rows: np.stack(rows), *map(replicate, (0.0, 0.05, 0.1)))
    assert train.outliers.sum(axis=1).tolist() == [0, 100, 200]
    assert np.all(train.outliers[1] <= train.outliers[2]) and not train.outliers[:, 0].any()
    sizes, counts = np.unique(lengths(train)[2].round(6), return_counts=True)
    assert (sizes.tolist(), counts.tolist()) == ([0, 3, 5, 7], [1800, 66, 66, 68])
    np.testing.assert_allclose(lengths(test)[0], 5 * np.isin(range(20), (4, 14)), atol=1e-9)
    steps = np.diff(np.concatenate([train.signal[0], test.signal[0]]), axis=0)
    pushes = steps[1:] - 0.8 * steps[:-1]
    assert pushes.var() == pytest.approx(0.1, rel=0.1) and np.abs(pushes).max() < 1.6
    assert (train.clean - train.signal).var() == pytest.approx(0.4, rel=0.1)


def test_designs_hold_what_their_names_say(monkeypatch):
    # Each design changes a track. A flat one shows the change, and spares compiling the walk.
    zeros, none = np.zeros((200, 2)), np.zeros(200, bool)
    flat = simulators.Sample(zeros, zeros, zeros, none, None)
    monkeypatch.setattr(simulators, "track", lambda *_: flat)

    def draw(key):
        names = "four runs of 5", "30% partly missing", "jump of 15", "sharp turn"
        cluster = simulators.contaminate(key, flat, kind="cluster")
        return cluster, *(simulators.DESIGNS[name](key) for name in names)

    cluster, runs, partly, jump, turn = jax.device_get(jax.jit(draw)(KEY))
    np.testing.assert_allclose(cluster.y[cluster.outliers].mean(axis=0), 20, atol=1.5)
    np.testing.assert_allclose(lengths(runs)[runs.outliers], np.full(20, 8.0))
    assert np.sum(np.diff(runs.outliers.astype(int)) == 1) == 4
    assert np.bincount(np.isnan(partly.y).sum(axis=1)).tolist() == [140, 60]
    for sample, expected in ((jump, [0, 15, 0, 0]), (turn, [0, 5, 4, 3.2])):
        steps = np.linalg.norm(np.diff(sample.signal, axis=0), axis=1)
        np.testing.assert_allclose(steps[98:102], expected, atol=1e-9)


@pytest.mark.parametrize("name", ["sharp turn", "40-row gap", "seasonal, 5 series"])
def test_designs_can_be_traced(name):
    sample = jax.eval_shape(simulators.DESIGNS[name], KEY)
    assert sample.y.shape == sample.signal.shape == (200, 5 if "series" in name else 2)
