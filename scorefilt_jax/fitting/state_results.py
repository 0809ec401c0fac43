"""The results of a ``Fit`` that are about the states of a Kalman model."""

import functools
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from jax import Array

from scorefilt_jax._backend.host import Numbers

if TYPE_CHECKING:
    from scorefilt_jax.fitting.results import Fit
    from scorefilt_jax.fitting.states import StateDraws, States
    from scorefilt_jax.kalman.results import Band, Components

Effects = dict[str, Numbers]


class StateResults:
    """Each is worked out when it is first read."""

    def _findings(self) -> dict[str, Any]:
        """The fields of ``states.Findings`` that it has."""
        return {}

    def _states(self) -> "States":
        from scorefilt_jax.fitting import states  # which loads the Kalman models

        fit = cast("Fit", self)
        if fit.is_batch:
            raise TypeError("states are those of one fit; take it from the batch, as fits[i]")
        if fit.errors or fit.y is None:
            raise ValueError(
                f"this fit has no data to smooth: {fit.errors.get(0, 'none were kept')}"
            )
        return states.States(fit.model, fit.y, fit.x, states.Findings(**self._findings()))

    @functools.cached_property
    def components(self) -> "Components":
        """The smoothed path and band of each component of a structural model, by name."""
        return self._states().components()

    @property
    def signal(self) -> "Band":
        """The same for a Kalman model's whole signal, without observation noise."""
        return self._states().signal()

    def draws(self, count: int = 100, key: Array | int = 0) -> "StateDraws":
        """Paths of a Kalman model's states and components, drawn given the data."""
        return self._states().draws(count, key)

    @functools.cached_property
    def _effects(self) -> tuple[Effects, Effects]:
        fit = cast("Fit", self)
        has_inputs = fit.x is not None and hasattr(fit.model, "effects")
        if not (has_inputs and fit.model.effects(["x"])) or (fit.errors and not fit.is_batch):
            return {}, {}
        if not fit.is_batch:
            return self._states().effects()
        each = [one._effects for one in fit]
        names = dict.fromkeys(name for effects, _ in each for name in effects)
        means, errors = (
            {name: fit._arrays.stack([one.get(name, np.nan) for one in found]) for name in names}
            for found in zip(*each, strict=True)
        )
        return means, errors

    @property
    def effects(self) -> Effects:
        """Each regression effect of a Kalman model by name; one that drifts, at the last row."""
        return self._effects[0]

    @property
    def effect_std_errors(self) -> Effects:
        """The standard errors of ``effects``."""
        return self._effects[1]
