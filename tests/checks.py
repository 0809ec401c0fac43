"""Independent numerical references shared by the tests."""

import contextlib

import jax
import numpy as np


def differences(function, point, step=1e-6):
    """The derivative of ``function`` at a vector by central differences, one row per entry."""
    point = np.asarray(point, dtype=float)
    moves = step * np.eye(len(point))
    return np.array([(function(point + m) - function(point - m)) / (2 * step) for m in moves])


@contextlib.contextmanager
def compilations(stage="jaxpr_to_mlir_module"):
    """A list that gains an entry whenever JAX lowers a program, or reaches another ``stage``."""
    events = []

    def record(name, seconds, **_):
        if name.endswith(f"{stage}_duration"):
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(record)
