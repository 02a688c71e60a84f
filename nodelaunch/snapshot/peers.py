"""Gloo groups of our own, for bytes between nodes. They touch neither the job's collectives nor its
GPUs, and move memory that is already mapped without copying it.
"""

from __future__ import annotations

import os
import pickle
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import PrefixStore, ProcessGroupGloo, Store, TCPStore

from nodelaunch.system.network import address_towards

# For a peer to connect, and for each piece. A transfer that moves at all is never given up.
_TIMEOUT = timedelta(seconds=120)
FOREVER = timedelta(days=3650)
_PIECE = 8 << 20


def serve_store(master: str) -> TCPStore:
    """On a free port of this host, which `master` names."""
    return TCPStore(master, 0, is_master=True, timeout=_TIMEOUT, wait_for_workers=False)


def join_store(master: str, port: int) -> TCPStore:
    return TCPStore(master, port, timeout=_TIMEOUT)


class Peers:
    """Each of the `size` members makes one, with the same `store` and `name`."""

    def __init__(self, store: Store, name: str, rank: int, size: int, master: str) -> None:
        gloo: Any = ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._threads = _TIMEOUT, 1
        if names := os.environ.get("GLOO_SOCKET_IFNAME"):
            options._devices = [gloo.create_device(interface=names.split(",")[0])]
        else:  # Gloo's own choice is whatever the host's name resolves to, often loopback.
            options._devices = [gloo.create_device(hostname=address_towards(master))]
        self._group = gloo(PrefixStore(name, store), rank, size, options)

    def send(self, peer: int, tensor: torch.Tensor) -> list[Any]:
        """Starts to send a contiguous tensor. Give the result to `wait`."""
        return [self._group.send([piece], peer, 0) for piece in _pieces(tensor)]

    def receive(self, peer: int, tensor: torch.Tensor, patience: timedelta = _TIMEOUT) -> None:
        wait([self._group.recv([piece], peer, 0) for piece in _pieces(tensor)], patience)

    def send_bytes(self, peer: int, data: bytes) -> list[Any]:
        tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return [*self.send(peer, torch.tensor([len(data)], device="cpu")), *self.send(peer, tensor)]

    def receive_bytes(self, peer: int, patience: timedelta = _TIMEOUT) -> bytes:
        self.receive(peer, size := torch.tensor([0], device="cpu"), patience)
        data = bytearray(int(size))
        self.receive(peer, torch.frombuffer(data, dtype=torch.uint8))
        return bytes(data)

    def exchange(self, value: object, to: int, source: int) -> Any:
        """Sends one peer a value, and returns another's. Peers may be slow to get here."""
        sending = self.send_bytes(to, pickle.dumps(value))
        received = pickle.loads(self.receive_bytes(source, FOREVER))
        wait(sending, FOREVER)
        return received


def wait(transfers: list[Any], patience: timedelta = _TIMEOUT) -> None:
    for transfer in transfers:
        transfer.wait(patience)


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if not tensor.numel():
        return ()
    return tuple(tensor.view(-1).view(torch.uint8).split(_PIECE))  # type: ignore[no-untyped-call]


def describe_error(error: Exception) -> str:
    """Without the source file that gloo puts first, and the advice that it puts last."""
    line = str(error).strip().partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line).partition(". ")[0][:200]
