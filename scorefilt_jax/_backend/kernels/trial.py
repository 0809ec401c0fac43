"""A small filter with its gradient, to show that kernels give XLA's own results on a device."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from scorefilt_jax._backend import jaxprs
from scorefilt_jax._backend.scanning import Loop, by_xla

# The series fill one block of threads and part of another.
SERIES, ROWS = 40, 25
MOST_STEPS, TOLERANCE = 20, 1e-11


def _filter(parameters: Array, state: Array, y: Array) -> Array:
    """An implicit Poisson step. The state is the log mean, and the log-likelihood so far."""
    (persistence, rate), count = parameters, jnp.nan_to_num(y)
    predicted = persistence * state[0]

    def newton(point: Array) -> Array:
        pull = rate * jnp.exp(point)
        return point - (point - predicted - rate * count + pull) / (1 + pull)

    # A faulty kernel may never converge.
    root = jax.lax.while_loop(
        lambda at: (at[0] < MOST_STEPS) & (jnp.abs(newton(at[1]) - at[1]) > 1e-9),
        lambda at: (at[0] + 1, newton(at[1])),
        (0, predicted),
    )[1]
    term = count * predicted - jnp.exp(predicted) - jax.lax.lgamma(count + 1)
    updated = jnp.stack([newton(root), state[1] + term])
    return jnp.where(jnp.isnan(y), jnp.stack([predicted, state[1]]), updated)


def _step(parameters: Array, state: Array, slopes: Array, y: Array) -> list[Array]:
    def along(direction: Array, slope: Array) -> tuple[Array, Array]:
        return jax.jvp(partial(_filter, y=y), (parameters, state), (direction, slope))

    state, slopes = jax.vmap(along, out_axes=(None, 0))(jnp.eye(2), slopes)
    return [state, slopes, state[0]]


def check(as_kernel: Callable[..., list[Array]]) -> None:
    """Raise ``RuntimeError`` unless ``as_kernel`` agrees with ``by_xla``, in float64."""
    counts = np.random.default_rng(0).poisson(2.0, (SERIES, ROWS)).astype(float)
    counts[::3, 4] = np.nan
    shared = np.array([0.9, 0.1]), np.zeros(2), np.zeros((2, 2))
    with jax.enable_x64(True):
        loop = Loop(
            step=jaxprs.opened(jax.make_jaxpr(_step)(*shared, counts[0, 0]))[0],
            n_constants=1,
            n_states=2,
            length=ROWS,
            reverse=False,
            differentiable=by_xla,
            batch=(SERIES,),
            mapped=((False,), (False,), (False,), (True,)),
            counted=False,
        )
        both = jax.jit(lambda *given: [run(*given, loop=loop) for run in (as_kernel, by_xla)])
        found, expected = jax.device_get(both(*shared, counts))
    if not all(
        np.allclose(*pair, TOLERANCE, TOLERANCE) for pair in zip(found, expected, strict=True)
    ):
        raise RuntimeError("a trial kernel gave a wrong answer")
