"""The hosts' output on the driver's console. A slow reader slows the ranks, and nothing else."""

from __future__ import annotations

import os

from nodelaunch.node.output.console import Console
from nodelaunch.node.output.outlet import BACKLOG
from nodelaunch.node.output.screen import CYAN
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.remote.fleet import Fleet, Peer

_MOST = 16 * BACKLOG


class Relay:
    """When the console is full, the agents are asked to hold their output, and we go on reading
    their messages. Only if what was already under way is too much do we stop reading.
    """

    def __init__(self, spec: RunSpec, fleet: Fleet, console: Console) -> None:
        self._fleet, self._console = fleet, console
        self._adds_prefix = spec.log_prefix is None
        self._holding = self._paused = False
        self._dropped = 0
        self._writers = {peer: (object(), object()) for peer in fleet.peers}
        self.stopping = False

    def show(self, peer: Peer, fd: int, data: bytes) -> None:
        screen = self._console.screens[fd - 1]
        if screen.outlet.backlog > _MOST and self.stopping:
            self._dropped += len(data)
            return
        prefix = os.fsencode(f"{peer.name}: ") if self._adds_prefix else b""
        screen.write(self._writers[peer][fd - 1], data, screen.coloured(prefix, CYAN))
        if screen.outlet.full and not self._holding:
            self._hold(True)
            screen.outlet.waiting.append(lambda: self._hold(False))
        if screen.outlet.backlog > _MOST and not self.stopping:
            self._pause(True)

    def is_paused(self) -> bool:
        if self.stopping:
            self._pause(False)
        return self._paused

    def finish(self) -> None:
        self._console.dropped(self._dropped)

    def _hold(self, on: bool) -> None:
        self._holding = on
        self._fleet.send({"is": "hold", "on": on})
        self._pause(False)

    def _pause(self, on: bool) -> None:
        if on != self._paused:
            self._paused = on
            for reader in self._fleet.readers:
                reader.pause() if on else reader.resume()
