"""The supervisor's end of the line to its delegate, and through that to the store."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Callable

from nodelaunch.elastic.view import View
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.node.channel import LineReader, encode
from nodelaunch.node.kernel import nameless_file
from nodelaunch.node.node import Node
from nodelaunch.node.output.outlet import Outlet
from nodelaunch.node.spawn import own_python, spawn
from nodelaunch.node.watchdog import ProgressNews
from nodelaunch.plan.meeting import Meeting
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import Cause
from nodelaunch.report.secrets import redact_fields
from nodelaunch.wording import endpoint


class Contact:
    """Calls `on_news` whenever one of its public attributes may have changed."""

    def __init__(self, node: Node, meeting: Meeting, on_news: Callable[[], object]) -> None:
        self.view = View()
        self.trouble = ""  # what keeps the delegate from the store, for now
        self.fatal: Cause | None = None  # why this node cannot go on
        self.store = f"the rendezvous store at {endpoint(meeting.host, meeting.port)}"
        self._node, self._meeting, self._on_news = node, meeting, on_news
        self._missed_beats = 0
        self._job_progress = (0, 0)  # a round, and how often any node has reported some in it
        self._progress = ProgressNews(node)
        self._start_delegate()
        node.loop.after(meeting.beat, self._count_silence)

    @property
    def is_cut_off(self) -> bool:
        """Whether the other nodes will have taken this one for lost."""
        return self._missed_beats * self._meeting.beat > self._meeting.lost_after

    def send(self, **message: object) -> None:
        self._out.write(encode(redact_fields(message, self._node.machine.environ)))

    def fail(self, why: str, status: int = LAUNCH_FAILED) -> None:
        self.fatal = self.fatal or Cause.now("launch", status, why)
        self._on_news()

    def _start_delegate(self) -> None:
        node, job = self._node, self._node.job
        self._line, theirs = socket.socketpair()
        self._log = nameless_file()
        with theirs:
            stdio = (theirs.fileno(), theirs.fileno(), self._log)
            argv = own_python("nodelaunch.elastic.delegate")
            node.tree.adopt(spawn(argv, node.machine.environ, stdio), self._on_exit, is_helper=True)
        self._out = Outlet(node.loop, self._line.fileno())
        LineReader(node.loop, self._line.fileno(), self._on_line, lambda: None)
        setup = {"argv": node.spec.argv(), "meeting": self._meeting, "id": job.id}
        about = {"run_id": job.run_id, "host": job.world.host, "ranks": job.world.local_size}
        self._out.write(encode({**setup, **about}))

    def _on_line(self, line: bytes) -> None:
        message = json.loads(line)
        if "beat" in message:
            self._on_beat(*message["beat"])
        elif "view" in message:
            view = View.from_json(message["view"])
            if view.warning and not self.view.warning:
                self._node.console.warning(view.warning)
            self.view = view
        elif "fatal" in message:
            self.trouble = message["fatal"]
            self.fail(message["fatal"], message["status"])
        else:
            self.trouble = message["trouble"]
            if message["gone"] and self._meeting.store_is_a_node:
                self.fail(f"{self.store} has gone with its host's agent")
        self._on_news()

    def _on_beat(self, round: int, progress: int) -> None:
        self._missed_beats, self.trouble = 0, ""
        if progress and (round, progress) != self._job_progress:
            self._job_progress = (round, progress)
            self._node.hear_of_progress(round)
        if (attempt := self._progress.take()) is not None:
            self.send(progressed=attempt)

    def _count_silence(self) -> None:
        """In beats, so that a pause of this whole machine is not held against the store."""
        beat, timeout = self._meeting.beat, self._meeting.store_timeout
        self._node.loop.after(beat, self._count_silence)
        self._missed_beats += self.view.is_known
        if self._missed_beats * beat > timeout:
            self.trouble = self.trouble or "no answer"
            why = "its host is lost, or we are cut off"
            self.fail(f"{self.store} has not answered for {timeout:g} s: {why}")
        elif self.is_cut_off:
            self._on_news()

    def _on_exit(self, code: int, _: object) -> None:
        size = os.fstat(self._log).st_size
        said = last_words(os.pread(self._log, 4000, max(size - 4000, 0))).last_line
        self.trouble = f"the rendezvous helper ended with status {code}: {said}"
        self.fail(self.trouble)
