"""Several processes that share one experiment, through ``jax.distributed``."""

import contextlib
import itertools
import json
import socket
from collections.abc import Callable, Iterator
from typing import Any

import jax

# JAX has no public name for the coordinator's key-value store. Its public collectives would open
# more ports, on addresses that the user did not choose.
from jax._src.distributed import global_state

_POLL_MILLISECONDS = 2000  # a wait cannot be interrupted, so it is cut into short ones
_RUNS = itertools.count()


def connect(coordinator: str, processes: int, process_id: int) -> None:
    """Join other processes, so that ``run`` shares its work with them.

    Call it in every process, before anything is computed with JAX. It returns when all have.

    Args:
        coordinator: ``"address:port"`` of process 0, which listens on that address and no other.
            Nothing checks who connects, so use an address on a network that you trust.
        processes: How many there are.
        process_id: This one's number, from 0.
    """
    host, _, port = coordinator.rpartition(":")
    if not (host.strip("[]") and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(f"the coordinator must be ADDRESS:PORT, but it is {coordinator!r}")
    if not 0 <= process_id < processes:
        raise ValueError(f"there is no process {process_id} among {processes}, counted from 0")
    if process_id == 0:
        _check_free(host, int(port))
    jax.config.update("jax_cpu_collectives_implementation", None)  # they would listen too
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
    )


def _check_free(host: str, port: int) -> None:
    """JAX ends the whole process if it cannot listen."""
    try:
        family, kind, *_, address = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_STREAM
        )[0]
        with socket.socket(family, kind) as trial:
            trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            trial.bind(address)
    except OSError as error:
        raise ValueError(f"process 0 cannot listen on {host}:{port}: {error.strerror}") from None


@contextlib.contextmanager
def gathering() -> Iterator[Callable[[Any], list[Any]]]:
    """A function that takes a JSON value from each process and gives all of them to each.

    If one process leaves the block with an error, the others raise it instead of waiting.
    """
    count, own, client = jax.process_count(), jax.process_index(), global_state.client
    if count == 1 or client is None:
        yield lambda value: [value]
        return
    prefix, turns = f"scorefilt/{next(_RUNS)}", itertools.count()

    def post(message: dict[str, Any]) -> int:
        turn = next(turns)
        client.key_value_set(f"{prefix}/{turn}/{own}", json.dumps(message))
        return turn

    def receive(turn: int, process: int) -> Any:
        message = json.loads(_wait_for(client, f"{prefix}/{turn}/{process}"))
        if "error" in message:
            raise ValueError(f"process {process} stopped: {message['error']}")
        return message["value"]

    def gather(value: Any) -> list[Any]:
        turn = post({"value": value})
        values = [receive(turn, process) for process in range(count)]
        if turn:  # whoever has posted for this turn has read the last one
            client.key_value_delete(f"{prefix}/{turn - 1}/{own}")
        return values

    try:
        yield gather
    except BaseException as error:
        post({"error": str(error) or type(error).__name__})
        raise


def _wait_for(client: Any, key: str) -> str:
    while True:
        try:
            return client.blocking_key_value_get(key, _POLL_MILLISECONDS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
