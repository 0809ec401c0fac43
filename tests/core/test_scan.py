"""The time loop against ``lax.scan``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from scorefilt_jax._backend import cpu_scan, loop

RANDOM = np.random.default_rng(0)


def smooth(scan, weight, first, rows, reverse=False):
    def step(state, row):
        level, total = state
        return (jnp.tanh(weight * level[::-1] + row), total + level[0]), (level, row > 0)

    return scan(step, (first, 0.0), rows, reverse=reverse)


def assert_same(work, *arguments):
    ours, theirs = (jax.jit(work, static_argnums=0)(s, *arguments) for s in (loop.scan, lax.scan))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-12, strict=True), ours, theirs)


@pytest.mark.parametrize("most_bytes", [100, 5000, np.inf])
def test_blocks_of_any_size_give_the_same_result_in_either_direction(monkeypatch, most_bytes):
    monkeypatch.setattr(cpu_scan, "_MOST_BYTES", most_bytes)

    def work(scan, weights, first, rows):
        def both(*given):
            return [smooth(scan, *given, reverse) for reverse in (False, True)]

        return jax.vmap(jax.vmap(both, (0, None, 1)), (None, None, 3))(weights, first, rows)

    assert_same(work, *(RANDOM.normal(size=shape) for shape in ((3,), (2,), (47, 3, 2, 4))))


def test_results_that_go_unused_are_dropped_without_changing_the_rest():
    given = 0.5, np.ones(2), RANDOM.normal(size=(9, 2))
    for pick in (lambda r: r[0][0], lambda r: r[0][1], lambda r: r[1][0], lambda r: r[1][1]):
        assert_same(lambda scan, *given, pick=pick: pick(smooth(scan, *given)), *given)
    signs = jax.jit(lambda *given: smooth(loop.scan, *given)[1][1]).lower(*given).as_text()
    assert "tanh" not in signs


def test_derivatives_and_random_keys_pass_through():
    def draws(scan, key):
        def step(key, scale):
            key, drawn = jax.random.split(key)
            return key, scale * jax.random.gamma(drawn, 2.0)

        return scan(step, key, np.arange(9.0))[1]

    def bend(scan, *given):
        return jax.hessian(lambda weight: smooth(scan, weight, *given)[0][1])(0.5)

    assert_same(draws, jax.random.key(0))
    assert_same(bend, np.ones(2), RANDOM.normal(size=(9, 2)))


@pytest.mark.parametrize(
    "operation",
    [
        lambda a: a @ a,
        lambda a: (a[:3] @ a[:, :3])[0, 1] + a,
        lambda a: jnp.linalg.qr(a)[1],
        jnp.sort,
        lambda a: jnp.convolve(a[0], a[1], "same") + a,
        lambda a: jnp.sum(a.reshape(-1, 1, 1) * a, axis=0) + a.sum(),
    ],
)
def test_a_step_may_call_on_a_library(operation):
    def work(scan, matrix):
        def run(matrix):
            return scan(lambda a, row: (jnp.tanh(operation(a) + row), None), matrix, np.ones(5))[0]

        return run(matrix), jax.jvp(run, (matrix,), (matrix,))

    assert_same(work, RANDOM.normal(size=(8, 8)) / 8)
