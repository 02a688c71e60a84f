"""The driver: hosts the coordinator, and shows the agents' output and the job's reports."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping

from nodelaunch.config.spec import Spec
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.errors import LAUNCH_FAILED
from nodelaunch.monitors.live import LiveJob
from nodelaunch.monitors.stackrequests import answer_request, take_requests
from nodelaunch.operating.recorder import Recorder
from nodelaunch.operating.requests import Requests
from nodelaunch.plan.rendezvous import is_open_to_others, under_driver
from nodelaunch.protocol import commands as do
from nodelaunch.protocol import events as on
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.operating import Answer, Asked, JobEvent, Status
from nodelaunch.protocol.snapshots import Prune, Resume
from nodelaunch.remote.fleet import Fleet, Peer
from nodelaunch.remote.inputs import Launch
from nodelaunch.remote.observer import Observer
from nodelaunch.remote.relay import Relay
from nodelaunch.report.hosts import name_hosts
from nodelaunch.report.narrator import Narrator
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.keptpackage import keep_package
from nodelaunch.transport.frames import Output
from nodelaunch.transport.messages import Go


class Driver:
    def __init__(
        self,
        launch: Launch,
        agent: Spec,
        fleet: Fleet,
        runtime: Runtime,
        live: LiveJob,
        record: str,
    ) -> None:
        """`record` is the folder for the job record, if there is a lasting one."""
        spec, self._folder = launch.spec, live.folder
        self._fleet, self._runtime, self._console = fleet, runtime, runtime.console
        self._relay, self._narrator = Relay(spec, fleet, runtime.console), Narrator(spec, spec)
        rendezvous = under_driver(agent, len(fleet.peers), spec.lost_timeout)
        self._beat = rendezvous.beat
        self._coordinator: Coordinator | Observer = (
            Observer(fleet.by_token, spec.lost_timeout, self._beat)
            if is_open_to_others(spec, len(fleet.peers))
            else Coordinator(agent, rendezvous, time.monotonic(), time.time())
        )
        self._events: deque[on.Event] = deque()  # of our own
        self._exits: dict[Peer, Cause | None] = {}
        self._succeeded: set[Peer] = set()  # in this attempt
        self._attempt = 0
        self._said: deque[str] = deque(maxlen=256)
        self._requests = Requests(runtime, self._on_asked)
        self._recorder = Recorder(spec, spec.rdzv_id or live.id, record, runtime, launch.secrets)
        if isinstance(self._coordinator, Coordinator) and launch.job_folder:
            self._requests.poll(launch.job_folder)
        elif isinstance(self._coordinator, Coordinator):
            self._requests.listen(live.folder)
            live._replace(record=record or live.folder).save()

    def run(self) -> Cause | None:
        fleet, events, signals = self._fleet, self._events, self._runtime.signals
        fleet.send(Go())
        keep_package()
        fleet.inbox += [(peer, None) for peer in fleet.peers if peer.closed]
        signals.listen(
            lambda cause: events.append(on.StopAsked(cause, signals.stop_signal)),
            lambda signum: events.append(on.SignalAsked(signum)),
        )
        take_requests(self._folder, self._runtime.loop, lambda: events.append(on.StacksAsked()))
        self._tick()
        while not self._coordinator.is_over:
            self._runtime.loop.run_until(lambda: fleet.inbox or events)
            if fleet.inbox:
                self._on_message(*fleet.inbox.popleft())
            else:
                self._handle(events.popleft())
        lost = {p.name: "" if p in self._exits else p.closed or "silent" for p in fleet.peers}
        fleet.close(patience=0 if any(lost.values()) else 5)
        self._recorder.finish()
        return self._report(lost)

    def _on_asked(self, asked: Asked) -> None:
        self._recorder.write_to(self._folder)
        self._events.append(asked)

    def _tick(self) -> None:
        self._runtime.loop.after(self._beat, self._tick)
        self._events.append(on.Tick())

    def _on_message(self, peer: Peer, message: object) -> None:
        match message:
            case Output():
                self._relay.show(peer, message)
                self._handle(on.Heard(peer.token))
            case do.Notice(level, text):
                self._say(peer, level, text)
            case on.Report(_, _, event):
                self._observe(peer, event)
                self._handle(message._replace(agent=peer.token))
            case None:
                said = f" ({peer.noise[-1]})" if peer.noise else ""
                may_live = str(peer.closed).endswith(" 255")  # ssh's own status
                self._handle(on.LinkLost(peer.token, peer.name, f"{peer.closed}{said}", may_live))

    def _observe(self, peer: Peer, event: on.AgentEvent) -> None:
        if isinstance(event, on.Exited):
            self._exits[peer] = event.cause
        elif isinstance(event, on.Stopped) and event.attempt == self._attempt:
            self._narrator.stopped(peer.name, event, time.time())
            self._succeeded |= {peer} if event.succeeded else set()

    def _handle(self, event: on.Event) -> None:
        for decision in self._coordinator.handle(event, time.monotonic()):
            match decision:
                case do.Order(agent, _, _, attempt, command):
                    if isinstance(command, do.Prepare) and attempt > self._attempt:
                        self._attempt, self._succeeded = attempt, set()
                        for notice in self._narrator.restarting(command):
                            self._console.tell(notice)
                    elif isinstance(command, Resume):
                        for notice in self._narrator.resumed(command):
                            self._console.tell(notice)
                    elif isinstance(command, Prune):
                        for notice in self._narrator.written(command):
                            self._console.tell(notice)
                    elif isinstance(command, do.Alert):
                        self._console.warning(command.text)
                    self._fleet.send(decision, self._fleet.by_token.get(agent))
                case do.Notice():
                    self._console.tell(decision)
                case do.Stacks(text):
                    answer_request(self._folder, text)
                case Answer():
                    self._requests.answer(decision)
                case JobEvent() | Status():
                    self._recorder.take(decision)

    def _say(self, peer: Peer, level: str, text: str) -> None:
        """Every host says much the same, so one speaks for all."""
        if level == "info":
            is_news = peer is next((peer for peer in self._fleet.peers if not peer.closed), None)
        else:
            is_news = text not in self._said
            self._said.append(text)
        if is_news:
            self._console.say(level, f"{peer.name}: {text}")

    def _report(self, lost: Mapping[str, str]) -> Cause | None:
        finish = self._coordinator.finish
        assert finish
        if not finish.cause:
            finish = finish._replace(cause=self._spoilt_success())
        if finish.cause:
            self._console.catch_up(self._runtime.signals)
        for notice in self._narrator.finished(finish, lost):
            self._console.tell(notice)
        return finish.cause

    def _spoilt_success(self) -> Cause | None:
        if hosts := sorted(peer.name for peer in self._succeeded - self._exits.keys()):
            why = f"the ranks succeeded, but the last output of {name_hosts(hosts)} is lost"
            return Cause.now("launch", LAUNCH_FAILED, why)
        causes = (self._exits[peer] for peer in self._succeeded)
        return next((cause for cause in causes if cause and cause.kind == "launch"), None)
