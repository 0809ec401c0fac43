"""Several processes that share one experiment, through ``jax.distributed``."""

import contextlib
import itertools
import json
import socket
from collections.abc import Callable, Iterator
from typing import Any

import jax

from scorefilt_jax._backend.coordinator import Board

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
    count, own, board = jax.process_count(), jax.process_index(), Board.shared()
    if board is None:
        yield lambda value: [value]
        return
    prefix, turns = f"scorefilt/{next(_RUNS)}", itertools.count()

    def post(message: dict[str, Any]) -> int:
        turn = next(turns)
        board.post(f"{prefix}/{turn}/{own}", json.dumps(message))
        return turn

    def receive(turn: int, process: int) -> Any:
        message = json.loads(board.wait_for(f"{prefix}/{turn}/{process}"))
        if "error" in message:
            raise ValueError(f"process {process} stopped: {message['error']}")
        return message["value"]

    def gather(value: Any) -> list[Any]:
        turn = post({"value": value})
        values = [receive(turn, process) for process in range(count)]
        if turn:  # whoever has posted for this turn has read the last one
            board.remove(f"{prefix}/{turn - 1}/{own}")
        return values

    try:
        yield gather
    except BaseException as error:
        post({"error": str(error) or type(error).__name__})
        raise
