"""An agent's link to its driver. Output shares the pipe with the reports, but needs credit from
the driver, so that a slow reader never keeps a report waiting.
"""

from __future__ import annotations

import errno
import math
import os
import socket
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.config.spec import Spec
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.output.console import PATIENCE, Console
from nodelaunch.output.outlet import Outlet, open_outlet
from nodelaunch.output.screen import Screen
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.commands import Notice, Order
from nodelaunch.protocol.events import Joined, Report
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.background import in_background
from nodelaunch.system.channel import Inbox, LineReader
from nodelaunch.system.loop import Loop
from nodelaunch.system.signals import Signals
from nodelaunch.transport.frames import Output, decoder, frame
from nodelaunch.transport.link import Link, OnOrder
from nodelaunch.transport.messages import Credit, Setup, To


def ping_interval(lost_timeout: float) -> float:
    return min(1.0, lost_timeout / 5)


class _CreditOutlet(Outlet):
    def __init__(self, fd: int, credit: float, send: Callable[[Output], object]) -> None:
        super().__init__()
        self._fd, self._credit, self._send = fd, credit, send

    def grant(self, credit: float) -> None:
        self._credit += credit
        self._pump()

    def _pump(self) -> None:
        while self._queue and self._credit > 0:
            block = bytes(self._queue.popleft())
            self._credit -= len(block)
            self._send(Output(self._fd, block))
            self._taken(len(block))


class RelayedConsole(Console):
    """Everything goes to the driver's."""

    def __init__(
        self,
        token: str,
        host: str,
        setup: Setup,
        spec: Spec,
        secrets: Mapping[str, str],
        loop: Loop,
        signals: Signals,
    ) -> None:
        self.token, self.is_orphaned = token, False
        self._host, self._terminal, self._signals = host, setup.terminal, signals
        self._pipe = open_outlet(loop, 1, self.lose_driver)
        self.streams = out, err = [_CreditOutlet(fd, setup.window, self.send) for fd in (1, 2)]
        super().__init__(loop, (Screen(out), Screen(err)), spec.verbosity, secrets)

    @property
    def stderr_size(self) -> Sequence[int] | None:
        return self._terminal

    def send(self, message: object) -> None:
        if not self.is_orphaned:
            self._pipe.write(frame(self.token, message))

    def lose_driver(self) -> None:
        self.is_orphaned = True
        for stream in self.streams:
            stream.grant(math.inf)
        why = f"{self._host} has lost its driver"
        self._signals.end_job(Cause.now("launch", LAUNCH_FAILED, why))

    def finish(self, succeeded: bool, signals: Signals) -> None:
        self._loop.run_until(lambda: not self._pipe.backlog or self.is_orphaned)

    def _show(self, level: str, text: str) -> None:
        self.send(Notice(level, text))


class StdioLink(Link):
    name = "the driver"

    def __init__(
        self,
        runtime: Runtime,
        inbox: Inbox,
        setup: Setup,
        on_order: OnOrder,
        addresses: tuple[str, str],
        at_store: Link | None,
    ) -> None:
        """With a link `at_store`, the coordinator is there, and the driver only watches."""
        assert isinstance(runtime.console, RelayedConsole)
        self._runtime, self._console, self._on_order = runtime, runtime.console, on_order
        self._addresses, self._at_store = addresses, at_store
        self._lost_timeout, self._silence = setup.lost_timeout, 0.0
        self.name = at_store.name if at_store else self.name

        def listen() -> None:
            LineReader(
                runtime.loop,
                inbox.fd,
                self._on_line,
                self._console.lose_driver,
                unread=inbox.unread,
            )

        runtime.loop.after(0, listen)  # what has come already must wait until the agent has joined
        self._count_silence()

    @property
    def is_broken(self) -> bool:
        return self._at_store.is_broken if self._at_store else self._console.is_orphaned

    def send(self, report: Report) -> None:
        if self._at_store:
            self._at_store.send(report)
        elif isinstance(joined := report.event, Joined):
            own, endpoint = self._addresses
            report = report._replace(event=joined._replace(address=own, endpoint_address=endpoint))
        self._console.send(report)

    def close(self, exited: Report, succeeded: bool) -> None:
        """The driver takes our exit to mean that it has all of our output."""
        console, signals = self._console, self._runtime.signals
        if self._at_store:
            self._at_store.close(exited, succeeded)
        console.flush(math.inf if succeeded else PATIENCE, unless=lambda: signals.stop)
        if signals.stop:
            console.catch_up(signals)
        console.dropped(sum(stream.backlog for stream in console.streams))
        console.send(exited)

    def _on_line(self, line: bytes) -> None:
        try:
            message = decoder.decode(line)
        except ValueError:  # cut short, by a driver that died
            return
        self._silence = 0
        if isinstance(message, To) and message.token == self._console.token:
            message = message.message
        if isinstance(message, Order):
            self._on_order(message)
        elif isinstance(message, Credit):
            self._console.streams[message.fd - 1].grant(message.size)

    def _count_silence(self) -> None:
        """In steps, so that a pause of ours is not held against the driver."""
        interval = ping_interval(self._lost_timeout)
        self._runtime.loop.after(interval, self._count_silence)
        self._silence += interval
        if self._silence > self._lost_timeout:
            self._console.lose_driver()
        elif round(self._silence / interval) % 3 == 0 and "SLURM_SRUN_COMM_PORT" in os.environ:
            lose = self._console.lose_driver
            in_background(self._runtime.tree, _is_srun_dead, lambda is_dead: is_dead and lose())


def _is_srun_dead() -> bool:
    """Slurm does not end our stdin when srun is killed, but its port closes."""
    where = os.environ.get("SLURM_SRUN_COMM_HOST", ""), int(os.environ["SLURM_SRUN_COMM_PORT"])
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(where) == errno.ECONNREFUSED
