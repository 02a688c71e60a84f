"""An agent's link to its driver. Output shares the pipe with the reports, but needs credit from
the driver, so that a slow reader never keeps a report waiting.
"""

from __future__ import annotations

import errno
import math
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.control.commands import Notice, Order
from nodelaunch.control.events import Joined, Report
from nodelaunch.control.silence import Silence
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.spec.flags import Spec
from nodelaunch.system.channel import Inbox, LineReader
from nodelaunch.system.console import PATIENCE, Console
from nodelaunch.system.loop import Loop, never
from nodelaunch.system.outlet import Outlet, open_outlet
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.signals import Signals
from nodelaunch.system.spawn import in_background
from nodelaunch.system.terminal import Screen
from nodelaunch.transport.frames import Output, decoder, frame
from nodelaunch.transport.link import Link, Listener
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
        setup: Setup,
        spec: Spec,
        secrets: Mapping[str, str],
        loop: Loop,
    ) -> None:
        self.token, self.is_orphaned = token, False
        self._terminal = setup.terminal
        self.on_orphaned: Callable[[], object] = never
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
        self.on_orphaned()

    def finish(self, succeeded: bool, signals: Signals) -> None:
        self._loop.run_until(lambda: not self._pipe.backlog or self.is_orphaned)

    def _show(self, level: str, text: str) -> None:
        self.send(Notice(level, text))


class DriverPipe:
    """Both directions of the connection. It notices when the driver has gone, or is silent."""

    def __init__(self, runtime: Runtime, inbox: Inbox, lost_timeout: float) -> None:
        assert isinstance(runtime.console, RelayedConsole)
        self._runtime, self.console, self._inbox = runtime, runtime.console, inbox
        self._lost_timeout, self._interval = lost_timeout, ping_interval(lost_timeout)
        self._silence = Silence(self._interval, time.monotonic())

    def open(self, on_message: Callable[[object], object], on_lost: Callable[[], object]) -> None:
        loop, console, inbox = self._runtime.loop, self.console, self._inbox
        self._on_message = on_message

        def listen() -> None:
            console.on_orphaned = on_lost
            if console.is_orphaned:
                on_lost()
            LineReader(loop, inbox.fd, self._on_line, console.lose_driver, unread=inbox.unread)

        loop.after(0, listen)  # What has come already must wait until the agent has joined.
        loop.after(self._interval, self._count_silence)

    def close(self, exited: Report, succeeded: bool) -> None:
        """The driver takes our exit to mean that it has all of our output."""
        console, signals = self.console, self._runtime.signals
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
        self._silence.reset(time.monotonic())
        if isinstance(message, To) and message.token == self.console.token:
            message = message.message
        if isinstance(message, Credit):
            self.console.streams[message.fd - 1].grant(message.size)
        else:
            self._on_message(message)

    def _count_silence(self) -> None:
        self._runtime.loop.after(self._interval, self._count_silence)
        silence, lose = self._silence.count(time.monotonic()), self.console.lose_driver
        missed_pings = int(silence / self._interval)
        if silence > self._lost_timeout:
            lose()
        elif missed_pings % 3 == 2 and "SLURM_SRUN_COMM_PORT" in os.environ:
            in_background(self._runtime.tree, _is_srun_dead, lambda is_dead: is_dead and lose())


class StdioLink(Link):
    """To a coordinator in the driver."""

    name = "the driver"

    def __init__(self, pipe: DriverPipe, host: str, addresses: tuple[str, str]) -> None:
        """`addresses` are this host's own and the endpoint's, for the Joined report."""
        self._pipe, self._host, self._addresses = pipe, host, addresses

    def open(self, listener: Listener) -> None:
        def on_message(message: object) -> None:
            if isinstance(message, Order):
                listener.on_order(message)

        why = f"{self._host} has lost its driver"
        self._pipe.open(on_message, lambda: listener.on_link_lost(why, LAUNCH_FAILED))

    def send(self, report: Report) -> None:
        if isinstance(joined := report.event, Joined):
            own, endpoint = self._addresses
            report = report._replace(event=joined._replace(address=own, endpoint_address=endpoint))
        self._pipe.console.send(report)

    def close(self, exited: Report, succeeded: bool) -> None:
        self._pipe.close(exited, succeeded)


def _is_srun_dead() -> bool:
    """Slurm does not end our stdin when srun is killed, but its port closes."""
    where = os.environ.get("SLURM_SRUN_COMM_HOST", ""), int(os.environ["SLURM_SRUN_COMM_PORT"])
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex(where) == errno.ECONNREFUSED
