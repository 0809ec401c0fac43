"""What the host adds to real fits: padding, slices, Ctrl-C and progress."""

import signal
import threading

import jax
import numpy as np
import pytest

import scorefilt_jax as sf
from scorefilt_jax._host import driver
from scorefilt_jax._host.progress import Progress
from tests.checks import compilations

LEVEL, NILE = sf.kalman.LocalLevel(), sf.io.nile()[1]
FITS = {
    "fit": lambda **options: sf.fit(LEVEL, NILE, **options),
    "fit_many": lambda **options: sf.fit_many(LEVEL, [NILE, NILE[:70], NILE[9:]], **options),
    "robust.fit": lambda **options: sf.robust.fit(LEVEL, NILE, **options),
}


def assert_same(fit, other):
    jax.tree.map(np.testing.assert_array_equal, fit, other)


@pytest.mark.parametrize("verb", FITS)
def test_a_fit_in_the_smallest_slices_is_the_same_to_the_last_digit(verb, monkeypatch, capsys):
    monkeypatch.setattr(driver, "SLICE_SECONDS", 1e6)
    FITS[verb]()
    whole = FITS[verb]()
    assert not capsys.readouterr().err
    monkeypatch.setattr(driver, "SLICE_SECONDS", 0.0)
    assert_same(FITS[verb](progress=True), whole)
    bar = capsys.readouterr().err
    assert "3/3" in bar if whole.is_batch else not bar.split("\r")[-1].startswith("0round")
    assert bar


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="signals one thread")
@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("verb", FITS)
def test_ctrl_c_ends_a_fit_and_the_next_is_unharmed(verb, monkeypatch):
    expected, update = FITS[verb](), Progress.update

    def press(bar, done):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        update(bar, done)

    with monkeypatch.context() as patch:
        # The key is pressed when the first part of the work is reported.
        patch.setattr(driver, "SLICE_SECONDS", 0.0)
        patch.setattr(Progress, "update", press)
        with pytest.raises(KeyboardInterrupt):
            FITS[verb]()
    assert_same(FITS[verb](), expected)


def test_new_lengths_and_bounds_compile_nothing_and_give_the_unpadded_fit():
    model = sf.ScoreFilter(sf.densities.Normal(), sf.Explicit())

    def fit(y, upper):
        return sf.fit(model, y, constraints={"persistence": sf.constraints.Interval(0, upper)})

    fit(NILE, 0.99)
    with compilations() as events:
        fits = [fit(NILE[:length], upper) for length, upper in ((90, 1), (77, 0.5))]
    assert not events
    assert fits[0].parameters["persistence"] > 0.6 > 0.5 >= fits[1].parameters["persistence"]
    exact = jax.device_get(jax.jit(fit)(NILE[:77], 0.5))
    assert fits[1].log_likelihood == pytest.approx(exact.log_likelihood, abs=1e-6)
    for name, value in exact.parameters.items():
        assert fits[1].parameters[name] == pytest.approx(value, rel=1e-4)
