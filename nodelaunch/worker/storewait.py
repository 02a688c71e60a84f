"""Lets a warm rank find rank 0's store as soon as that listens.

Warm ranks all call the store within milliseconds. Torch sleeps for half a second or more after a
call that comes too early, which is longer than the rest of a warm restart.
"""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATIENCE = 30.0  # After so many seconds, the waiting and its messages are left to torch.
_SHORTEST_PAUSE = 0.005
_CALLS_A_SECOND = 10_000  # The most from all ranks together.


def await_store_first(rendezvous: Any) -> None:
    """Patches torch.distributed.rendezvous."""
    if not (create := getattr(rendezvous, "_create_c10d_store", None)):
        return

    def _create_c10d_store(
        hostname: str, port: int, rank: int, world_size: int, timeout: Any, *args: Any, **more: Any
    ) -> Any:
        if rank:
            pause = max(_SHORTEST_PAUSE, world_size / _CALLS_A_SECOND)
            _await_listener(hostname, port, pause, min(_PATIENCE, timeout.total_seconds() / 2))
        return create(hostname, port, rank, world_size, timeout, *args, **more)

    rendezvous._create_c10d_store = _create_c10d_store


def _await_listener(host: str, port: int, pause: float, patience: float) -> None:
    import socket

    deadline = time.monotonic() + patience
    try:
        addresses = {str(found[4][0]) for found in socket.getaddrinfo(host, port)}
    except (OSError, ValueError, OverflowError):  # Torch will say what is wrong.
        return
    while addresses and time.monotonic() < deadline:
        for address in sorted(addresses):
            try:
                socket.create_connection((address, port), timeout=1).close()
                return
            except ConnectionRefusedError:
                time.sleep(pause)
            except OSError:
                addresses.remove(address)
