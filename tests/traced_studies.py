"""A study and its gradient as one compiled batch, which many tests of traced fits can share."""

import jax
import jax.numpy as jnp
import numpy as np

BATCH = 12


class Study:
    """``replicate(given)`` gives a loss, and a dict of whatever else the tests look at."""

    def __init__(self, replicate, **usual):
        self.usual = usual
        self.compiled = jax.jit(jax.vmap(jax.value_and_grad(replicate, has_aux=True)))

    def __call__(self, *changes):
        """For each change to the usual values: that dict, with the ``loss`` and its ``slopes``."""
        given = [self.usual | change for change in changes]
        given += given[:1] * (BATCH - len(given))
        (loss, found), slopes = self.compiled(jax.tree.map(lambda *v: np.array(v, float), *given))
        found = jax.device_get(found | {"loss": loss, "slopes": slopes})
        return [jax.tree.map(lambda rows, i=i: rows[i], found) for i in range(len(changes))]

    def check_slopes(self, names, step=1e-3, **change):
        """Against central differences: for an array, along a random direction."""
        at, rng = self.usual | change, np.random.default_rng(0)
        moves = {n: rng.normal(size=np.shape(at[n])) if np.ndim(at[n]) else at[n] for n in names}
        ends = [at | {n: at[n] + sign * step * moves[n]} for n in names for sign in (1, -1)]
        found, *ends = self(at, *ends)
        assert found["fit"].converged
        for name, above, below in zip(names, ends[::2], ends[1::2], strict=True):
            expected = (above["loss"] - below["loss"]) / (2 * step)
            slope = np.sum(found["slopes"][name] * moves[name])
            assert abs(expected) > 1e-4, name
            np.testing.assert_allclose(slope, expected, rtol=1e-3, err_msg=name)
        return found


def used(fit, given):
    """The fit, which a loss leaves out if ``given["uses"]`` is 0."""

    def masked(leaf):
        moves = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.where(given["uses"] > 0, leaf, jax.lax.stop_gradient(leaf)) if moves else leaf

    return jax.tree.map(masked, fit)


def at_rows(size, rows, value):
    return np.where(np.isin(np.arange(size), rows), value, 0.0)
