"""An Equinox module with ordinary methods."""

import equinox as eqx


class Module(eqx.Module):
    """Equinox builds a pytree at every method lookup, which costs as much as checking a series.

    Ordinary methods are also hashable, so ``jax.lax.scan(model.step, ...)`` works.
    """

    __getattribute__ = object.__getattribute__
