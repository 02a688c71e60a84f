"""The hosts' output on the driver's console. A slow reader slows the ranks, and nothing else."""

from __future__ import annotations

import os

from nodelaunch.config.runspec import RunSpec
from nodelaunch.output.console import Console
from nodelaunch.output.screen import CYAN
from nodelaunch.remote.fleet import Fleet, Peer
from nodelaunch.transport.frames import Output
from nodelaunch.transport.messages import Credit


def window_for(hosts: int) -> int:
    return min(max((16 << 20) // hosts, 1 << 16), 1 << 20)


class Relay:
    """An agent gets its credit back only while the console has room."""

    def __init__(self, spec: RunSpec, fleet: Fleet, console: Console) -> None:
        self._fleet, self._console = fleet, console
        self._adds_prefix = spec.log_prefix is None
        self._lump = window_for(len(fleet.peers)) // 2
        self._writers = {peer: (object(), object()) for peer in fleet.peers}
        self._owed: dict[tuple[Peer, int], int] = {}

    def show(self, peer: Peer, output: Output) -> None:
        fd, data = output
        screen = self._console.screens[fd - 1]
        prefix = os.fsencode(f"{peer.name}: ") if self._adds_prefix else b""
        screen.write(self._writers[peer][fd - 1], data, screen.coloured(prefix, CYAN))
        self._owed[peer, fd] = self._owed.get((peer, fd), 0) + len(data)
        self._repay(peer, fd)

    def _repay(self, peer: Peer, fd: int) -> None:
        outlet = self._console.screens[fd - 1].outlet
        if outlet.full:
            outlet.await_room(self._repay_all)
        elif self._owed[peer, fd] >= self._lump:
            self._fleet.send(Credit(fd, self._owed.pop((peer, fd))), peer)

    def _repay_all(self) -> None:
        for peer, fd in list(self._owed):
            self._repay(peer, fd)
