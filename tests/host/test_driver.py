"""Slices, batches, Ctrl-C and progress, on a job that costs almost nothing to compile."""

import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorefilt_jax as sf
from scorefilt_jax._core.job import Job, Series, Task
from scorefilt_jax._host import driver, progress

MODEL = sf.kalman.LocalLevel()
FOR_EVER = 1e18


class Iteration(Job):
    """Iterates a chaotic map ``extra`` times, so a round too many or too few shows."""

    def task(self, series):
        return Iterating(series)

    def __call__(self, series):
        task = self.task(series)
        return task.result(task.last())

    def suits_lanes(self, series):
        return True


class Iterating(Task):
    def __init__(self, series):
        self.series = series

    def first(self):
        return jnp.zeros(()), jnp.nansum(self.series.y)

    def advance(self, state):
        return state[0] + 1, (state[1] ** 2 + 1) % 1_000_003

    def is_done(self, state):
        return state[0] >= self.series.extra

    def result(self, state):
        return {"value": state[1], "rows": self.series.y}


def series(length, rounds):
    return Series(MODEL, np.ones(length), extra=np.float64(rounds))


def by_hand(length, rounds):
    for _ in range(rounds):
        length = (length**2 + 1) % 1_000_003
    return length


@pytest.fixture(params=["a round a slice", "as usual"])
def slices(request, monkeypatch):
    if request.param != "as usual":
        monkeypatch.setattr(driver, "SLICE_SECONDS", 0.0)


@pytest.mark.usefixtures("slices")
@pytest.mark.parametrize("rounds", [0, 1, 4, 37])
def test_slices_do_not_change_the_result(rounds):
    assert driver.run(Iteration(), series(9, rounds))["value"] == by_hand(9, rounds)


@pytest.mark.usefixtures("slices")
@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_batch_keeps_its_order_through_size_classes_chunks_and_slices(chunk_size):
    cases = np.random.default_rng(0).integers((1, 0), (128, 30), (40, 2)).tolist()
    cases[3], cases[7], cases[39] = (200, 5), None, (130, 0)
    found = driver.run_many(Iteration(), [case and series(*case) for case in cases], chunk_size)
    np.testing.assert_array_equal(found["value"], [by_hand(*c) if c else np.nan for c in cases])
    assert np.isfinite(found["rows"]).sum(axis=1).tolist() == [c[0] if c else 0 for c in cases]


def test_an_error_in_one_thread_of_a_batch_reaches_the_caller():
    def work(one):
        return 1 / (len(one.y) - 30)

    with pytest.raises(ZeroDivisionError):
        driver.for_each(work, [series(length, 0) for length in range(1, 60)], False)


def test_the_threads_of_a_batch_keep_the_callers_precision():
    with jax.enable_x64(False):
        kinds = driver.for_each(lambda one: jnp.asarray(one.y).dtype, [series(3, 0)] * 3, False)
    assert kinds == [np.float32] * 3


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="signals one thread")
@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("count", [None, 3, 100], ids=["one", "a few", "many"])
def test_ctrl_c_ends_endless_work_and_its_threads(count):
    def run(rounds):
        if count is None:
            return driver.run(Iteration(), series(9, rounds))["value"]
        return driver.run_many(Iteration(), [series(9, rounds)] * count)["value"]

    run(5)
    before = set(threading.enumerate())
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        run(FOR_EVER)
    for thread in set(threading.enumerate()) - before:
        thread.join(120)  # only so that a failure does not hang
        assert not thread.is_alive()
    assert np.all(run(5) == by_hand(9, 5))


@pytest.mark.usefixtures("slices")
def test_a_bar_counts_series_or_rounds_when_asked(capsys):
    driver.run_many(Iteration(), [series(9, 3)] * 5, progress=True)
    assert "5/5" in capsys.readouterr().err
    driver.run(Iteration(), series(9, 30), progress=True)
    assert "round" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("asked", "terminal", "patience", "shown"),
    [
        (None, True, -1.0, True),
        (None, True, np.inf, False),
        (None, False, -1.0, False),
        (False, True, -1.0, False),
    ],
)
def test_unasked_it_shows_only_for_long_work_that_is_watched(
    asked, terminal, patience, shown, capsys, monkeypatch
):
    monkeypatch.setattr(progress, "PATIENCE", patience)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    monkeypatch.delitem(progress.sys.modules, "ipykernel", raising=False)
    driver.run_many(Iteration(), [series(9, 3)] * 5, progress=asked)
    assert bool(capsys.readouterr().err) == shown
