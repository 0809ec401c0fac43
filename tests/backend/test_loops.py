"""Loops that stop at the true length, and that a CPU runs as one call."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorefilt_jax as sf
from scorefilt_jax._backend import cpu_scan, loop, one_call

on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="about the CPU's loops")
ROWS = np.random.default_rng(0).normal(size=40)


def counted(weight, rows, count, reverse=False):
    """A step that ignores padding, as ``count`` requires."""

    def step(state, row):
        value, is_real = row
        following = jnp.where(is_real, jnp.tanh(weight * state + value), state)
        return following, jnp.where(is_real, following, 0.0)

    last, states = loop.scan(step, 0.3, (rows, jnp.arange(len(rows)) < count), reverse, count)
    return last + jnp.sum(states**2)


def by_hand(weight, rows):
    state, total = 0.3, 0.0
    for value in rows:
        state = np.tanh(weight * state + value)
        total += state**2
    return state + total


@on_cpu
@pytest.mark.parametrize("most_bytes", [300, np.inf], ids=["in blocks", "whole"])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_takes_no_step_beyond_its_count(monkeypatch, most_bytes, reverse):
    monkeypatch.setattr(cpu_scan, "_MOST_BYTES", most_bytes)

    @jax.jit
    def run(count):
        return loop.scan(lambda steps, row: (steps + 1, row), 0.0, ROWS, reverse, count)

    for count in (0, 1, 11, 23, 39, 40):
        steps, seen = run(count)
        assert steps == count
        np.testing.assert_array_equal(seen, np.where(np.arange(40) < count, ROWS, 0))


@pytest.mark.parametrize("reverse", [False, True])
def test_each_series_of_a_batch_has_the_value_and_gradient_of_its_own_rows(reverse):
    counts, order = np.array([0, 7, 23, 40]), -1 if reverse else 1

    def both(count):
        slopes = jax.grad(counted, (0, 1))(0.7, ROWS, count, reverse)
        return counted(0.7, ROWS, count, reverse), *slopes

    results = jax.device_get(jax.jit(jax.vmap(both))(counts))
    for count, value, in_weight, in_rows in zip(counts, *results, strict=True):
        # A complex step gives a derivative to the last digit.
        moves = 1e-20j * np.eye(41)
        exact = [by_hand(0.7 + move[0], (ROWS + move[1:])[:count][::order]) for move in moves]
        assert value == pytest.approx(exact[0].real, rel=1e-12)
        np.testing.assert_allclose([in_weight, *in_rows], np.imag(exact) * 1e20, 1e-10, 1e-14)


def innermost_loops(function, *arguments):
    """For each loop that holds no other, whether XLA runs it inside one call."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%([\w.-]+) (.*?)^}", text))

    def within(name, whole):
        for line in bodies[name].splitlines():
            inside = whole or (" call(" in line and 'xla_cpu_small_call="true"' in line)
            called = [other for other in re.findall(r"%([\w.-]+)", line) if other in bodies]
            found = [each for other in called for each in within(other, inside)]
            yield from found or [whole] * (" while(" in line)

    return list(within(re.search(r"(?m)^ENTRY %([\w.-]+)", text)[1], False))


def track_gradient(y):
    return jax.grad(lambda model: model.log_likelihood(y))(sf.kalman.DCRW())


def volatilities(ys):
    model = sf.ScoreFilter(sf.densities.StudentT("scale"), sf.Explicit())
    return jax.vmap(lambda y: model.filter(y).filtered)(ys)


@on_cpu
@pytest.mark.parametrize(
    ("function", "shape"),
    [(track_gradient, (200_000, 2)), (volatilities, (16, 500)), (volatilities, (16, 50_000))],
)
def test_the_time_loops_compile_as_one_call(function, shape):
    loops = innermost_loops(function, np.zeros(shape))
    assert loops
    assert all(loops)


@on_cpu
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="later versions may do so unasked")
def test_without_the_hint_they_do_not(monkeypatch):
    monkeypatch.setattr(one_call, "set_xla_metadata", lambda value, **_: value)
    assert innermost_loops(volatilities, np.zeros((16, 501))) == [False]


@on_cpu
def test_nor_does_a_loop_that_calls_a_library():
    def factors(matrix):
        return loop.scan(lambda a, row: (jax.lax.linalg.cholesky(a + row), None), matrix, ROWS)[0]

    assert innermost_loops(factors, np.eye(8)) == [False]


@on_cpu
def test_a_small_fit_calls_no_library_as_it_searches():
    model = sf.ScoreFilter(sf.densities.Poisson(), sf.Explicit())
    text = jax.jit(lambda y: sf.fit(model, y).status).lower(np.ones(50)).compile().as_text()
    assert 'xla_cpu_small_call="true"' in text
    assert "lapack" not in text
