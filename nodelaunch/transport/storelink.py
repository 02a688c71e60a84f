"""The supervisor's end of the line to its store client, and through that to the coordinator."""

from __future__ import annotations

import os
import socket

from nodelaunch.control.codec import encode
from nodelaunch.control.commands import Notice, Order
from nodelaunch.control.events import Report
from nodelaunch.control.lastwords import last_words
from nodelaunch.control.news import JobEvent, Status
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.spec.rendezvous import StoreSpec
from nodelaunch.system.channel import LineReader
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.outlet import PipeOutlet
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import own_python, spawn
from nodelaunch.system.tree import nameless_file
from nodelaunch.transport.frames import decoder
from nodelaunch.transport.link import Link
from nodelaunch.transport.messages import ClientSetup, Problem, Released, Trouble

_GOODBYE_WAIT = 0.5


class StoreLink(Link):
    def __init__(self, runtime: Runtime, job: NodeJob, store: StoreSpec) -> None:
        self.name, self._runtime, self._rendezvous = store.name, runtime, job.rendezvous
        self._is_needed = False  # Whether the client still has work that others depend on.
        setup = ClientSetup(
            job.name, job.run_id, job.spec.argv(), job.rendezvous, store, job.starter.requeues
        )
        self._line, theirs = socket.socketpair()
        self._log = nameless_file()
        # Before 2.4, torch's stores allocate without the GIL, which only libc's allocator bears.
        environ = {**job.machine.environ, "PYTHONMALLOC": "malloc"}
        with theirs:
            stdio = (theirs.fileno(), theirs.fileno(), self._log)
            pid = spawn(own_python("nodelaunch.transport.storeclient"), environ, stdio)
            runtime.tree.adopt(pid, self._on_exit, is_helper=True)
        self._out = PipeOutlet(runtime.loop, self._line.fileno())
        self._out.write(encode(setup) + b"\n")
        LineReader(runtime.loop, self._line.fileno(), self._on_line, lambda: None)

    def send(self, report: Report) -> None:
        self._out.write(encode(report) + b"\n")

    def close(self, exited: Report, succeeded: bool) -> None:
        signals, stop = self._runtime.signals, self._runtime.signals.stop
        self.send(exited)
        patience = min(self._rendezvous.required_node_timeout, 120) + 3 * self._rendezvous.beat
        self._runtime.loop.run_until(
            lambda: not self._is_needed or signals.stop is not stop,
            _GOODBYE_WAIT if stop else patience,
        )

    def _on_line(self, line: bytes) -> None:
        match message := decoder.decode(line):
            case Order():
                self.trouble, self._is_needed = "", True
                self._listener.on_order(message)
            case JobEvent() | Status():
                self._listener.on_news(message)
            case Notice():
                self._runtime.console.tell(message)
            case Trouble(text):
                self.trouble = text
            case Released():
                self._is_needed = False
            case Problem(text, status):
                self._fail(text, status)

    def _on_exit(self, code: int, _: object) -> None:
        size = os.fstat(self._log).st_size
        said = last_words(os.pread(self._log, 4000, max(size - 4000, 0))).last_line
        self._fail(f"the store client has ended with status {code}: {said}", LAUNCH_FAILED)

    def _fail(self, why: str, status: int) -> None:
        self._is_needed = False
        self._listener.on_link_lost(why, status)
