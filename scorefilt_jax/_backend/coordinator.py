"""The key-value store that ``jax.distributed`` keeps for a group of processes.

JAX has no public name for it. Its public collectives would open more ports, on addresses that the
user did not choose.
"""

from typing import Any, Self

import jax
from jax._src.distributed import global_state

_POLL_MILLISECONDS = 2000  # a wait cannot be interrupted, so it is cut into short ones


class Board:
    """Text by name, which every process can read."""

    def __init__(self, client: Any) -> None:
        self._client = client

    @classmethod
    def shared(cls) -> Self | None:
        """That of this process's group; ``None`` if it is alone."""
        alone = jax.process_count() == 1 or global_state.client is None
        return None if alone else cls(global_state.client)

    def post(self, name: str, text: str) -> None:
        self._client.key_value_set(name, text)

    def remove(self, name: str) -> None:
        self._client.key_value_delete(name)

    def wait_for(self, name: str) -> str:
        while True:
            try:
                return self._client.blocking_key_value_get(name, _POLL_MILLISECONDS)
            except jax.errors.JaxRuntimeError as error:
                if "DEADLINE_EXCEEDED" not in str(error):
                    raise
