"""The driver: connects to the hosts, hosts the coordinator, and shows the agents' output and the
job's reports.

A job that agents from elsewhere may join has its coordinator at a store instead. Its driver then
only passes the user's signals and requests on to its agents, and waits for them to exit.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterable

from nodelaunch.control import commands as do
from nodelaunch.control import events as on
from nodelaunch.control.causes import Cause, best_claim, claim_about_job
from nodelaunch.control.coordinator import Coordinator
from nodelaunch.control.news import Answer, JobEvent, Status
from nodelaunch.control.silence import Silence
from nodelaunch.errors import LAUNCH_FAILED, NOT_FOUND, LaunchError
from nodelaunch.record.jobrecord import JobRecordWriter
from nodelaunch.record.narrator import Narrator
from nodelaunch.record.plans import show_plan
from nodelaunch.record.requests import Requests
from nodelaunch.record.runrecord import leave_result, leave_termination_message, result_folder_in
from nodelaunch.remote.fleet import Fleet, Peer, Relay
from nodelaunch.remote.hosts import Launch
from nodelaunch.remote.launchers import PROGRAMS
from nodelaunch.remote.preflight import Interrupted, Preflight
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.rendezvous import is_open_to_others, under_driver
from nodelaunch.system.keptpackage import keep_package
from nodelaunch.system.logs import check_metrics_file
from nodelaunch.system.programs import which
from nodelaunch.system.runtime import Runtime, run_with_runtime
from nodelaunch.system.signals import cause_now
from nodelaunch.system.statefolder import LiveJob, own_state_folder
from nodelaunch.transport.frames import Output
from nodelaunch.transport.messages import Go
from nodelaunch.wording import counted, name_hosts


def run_fleet(launch: Launch) -> int:
    spec, environ = launch.spec, launch.environ
    if not which(program := PROGRAMS[spec.launcher], environ):
        problem = f"--launcher {spec.launcher} needs {program}, which is not on PATH"
        raise LaunchError(f"{problem}; install it, or choose another launcher", NOT_FOUND)
    if spec.metrics_file and not spec.dry_run:
        check_metrics_file(spec.metrics_file)
    id = os.urandom(4).hex()

    def drive(runtime: Runtime) -> int:
        (live := LiveJob(id, folder, spec.words[0], None, runtime.launchers)).save()
        cause = _drive(launch, runtime, live)
        leave_result(runtime.writer, result_folder_in(environ), environ, cause)
        leave_termination_message(runtime.writer, spec, launch.secrets, cause)
        runtime.writer.finish(runtime.signals)
        return cause.status if cause else 0

    with contextlib.ExitStack() as undo:
        folder = undo.enter_context(own_state_folder(environ, id))
        return run_with_runtime(drive, spec, launch.secrets, undo)


def _drive(launch: Launch, runtime: Runtime, live: LiveJob) -> Cause | None:
    spec, console, signals = launch.spec, runtime.console, runtime.signals
    fleet = Fleet(launch, runtime, live.folder)
    try:
        agent, plans = Preflight(spec, fleet, runtime).run(live.id, launch)
    except (LaunchError, Interrupted, OSError) as error:
        status = error.status if isinstance(error, LaunchError) else LAUNCH_FAILED
        refusal = signals.stop or cause_now("launch", status, str(error))
        fleet.close(patience=0.2)
        console.error(refusal.summary)
        return refusal

    if spec.dry_run:
        rows, ranks = [r for p in plans for r in p.rows], [r for p in plans for r in p.ranks]
        console.out.write(console, os.fsencode(show_plan(rows, ranks, spec.json) + "\n"))
        fleet.close(patience=2)
        return None
    ranks_in_all = counted(sum(plan.size for plan in plans), "rank")
    console.info(f"{ranks_in_all} on {counted(len(plans), 'host')}, by {spec.launcher}")
    launch.on_start()
    record = launch.job_folder or _record_folder(spec, live.id, plans[0].log_folder)
    return Driver(launch, agent, fleet, runtime, live, record).run()


def _record_folder(spec: RunSpec, id: str, first_hosts: str | None) -> str:
    """Where the --log_dir is shared, it gains no folder: programs take each for a node's."""
    if not (spec.log_dir and first_hosts):
        return ""
    if os.path.isdir(first_hosts):
        return first_hosts
    name = f".{(spec.rdzv_id or id).replace('/', '-')}_driver"
    with contextlib.suppress(OSError):
        os.makedirs(path := os.path.abspath(os.path.join(spec.log_dir, name)), exist_ok=True)
        return path
    return ""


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
        self._beat, self._lost_timeout, now = rendezvous.beat, spec.lost_timeout, time.monotonic()
        self._coordinator: Coordinator | None = None
        self._awaited: dict[str, Silence] = {}  # With no coordinator: the agents yet to exit.
        if is_open_to_others(spec, len(fleet.peers)):
            self._awaited = {token: Silence(self._beat, now) for token in fleet.by_token}
        else:
            self._coordinator = Coordinator(agent, rendezvous, now, time.time())
        self._events: deque[on.Event] = deque()  # Those that come from this process itself.
        self._exits: dict[Peer, on.Exited] = {}
        self._attempt, self._succeeded = 0, set[Peer]()  # The hosts whose ranks succeeded in it.
        self._said: deque[str] = deque(maxlen=256)
        id = spec.rdzv_id or live.id
        self._job_record = JobRecordWriter(spec, id, record, runtime, launch.secrets)
        self._requests = Requests(runtime, self._on_asked)
        self._requests.listen(live.folder)
        if self._coordinator and launch.job_folder:
            self._requests.poll(launch.job_folder)
        elif self._coordinator:
            live = live._replace(record=record or live.folder)
        live._replace(has_peers=True).save()

    def run(self) -> Cause | None:
        fleet, events, signals = self._fleet, self._events, self._runtime.signals
        fleet.send(Go())
        keep_package()
        fleet.inbox += [(peer, None) for peer in fleet.peers if peer.closed]
        signals.listen(
            lambda cause: events.append(on.StopAsked(cause, signals.stop_signal)),
            lambda signum: events.append(on.SignalAsked(signum)),
        )
        self._tick()
        while self._awaited or (self._coordinator and not self._coordinator.is_over):
            self._runtime.loop.run_until(lambda: fleet.inbox or events)
            if fleet.inbox:
                self._on_message(*fleet.inbox.popleft())
            else:
                self._handle(events.popleft())
        lost = {p.name: "" if p in self._exits else p.closed or "silent" for p in fleet.peers}
        fleet.close(patience=0 if any(lost.values()) else 5)
        self._job_record.finish()
        finish = self._finish()
        if finish.cause:
            self._console.catch_up(signals)
        self._tell(self._narrator.finished(finish, lost))
        return finish.cause

    def _on_asked(self, asked: on.Asked) -> None:
        self._job_record.write_to(self._folder)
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
            case Answer():
                self._requests.answer(message)
            case on.Report(_, _, event):
                if isinstance(event, on.Exited):
                    self._exits[peer] = event
                elif isinstance(event, on.Stopped) and event.attempt == self._attempt:
                    self._narrator.stopped(peer.name, event)
                    if event.succeeded:
                        self._succeeded.add(peer)
                self._handle(message._replace(agent=peer.token))
            case None:
                said = f" ({peer.noise[-1]})" if peer.noise else ""
                may_live = str(peer.closed).endswith(" 255")  # That is ssh's own status.
                self._handle(on.LinkLost(peer.token, peer.name, f"{peer.closed}{said}", may_live))

    def _handle(self, event: on.Event) -> None:
        if not self._coordinator:
            self._forward(event)
            return
        for decision in self._coordinator.handle(event, time.monotonic()):
            match decision:
                case do.Order(agent, _, _, attempt, command):
                    if isinstance(command, do.Prepare) and attempt > self._attempt:
                        self._attempt, self._succeeded = attempt, set()
                        self._tell(self._narrator.restarting(command))
                    self._tell(self._narrator.heard(command))
                    self._fleet.send(decision, self._fleet.by_token.get(agent))
                case do.Notice():
                    self._console.tell(decision)
                case Answer():
                    self._requests.answer(decision)
                case JobEvent() | Status():
                    self._job_record.take(decision)

    def _forward(self, event: on.Event) -> None:
        """For a job whose coordinator is at a store. `WatchedLink` is the other end."""
        fleet, awaited, now = self._fleet, self._awaited, time.monotonic()
        match event:
            case on.StopAsked() | on.SignalAsked():
                fleet.send(event)
            case on.Asked():
                fleet.send(event, fleet.by_token[min(awaited, key=lambda t: awaited[t].seconds)])
            case on.Report(token, _, on.Exited(cause, is_decided)):
                awaited.pop(token, None)
                if is_decided:  # An agent that has not yet joined would wait for the job in vain.
                    fleet.send(do.Finish(cause))
            case on.Report(token) | on.Heard(token) if token in awaited:
                awaited[token].reset(now)
            case on.LinkLost(token):
                awaited.pop(token, None)
            case on.Tick():
                limit = self._lost_timeout
                self._awaited = {t: s for t, s in awaited.items() if s.count(now) <= limit}

    def _finish(self) -> do.Finish:
        """The coordinator's word, with what only the driver can know added to it."""
        finish = self._coordinator.finish if self._coordinator else None
        finish = finish or do.Finish(self._cause_by_exits())
        if finish.cause:
            return finish
        causes = [self._exits[peer].cause for peer in self._succeeded & self._exits.keys()]
        causes = [cause for cause in causes if cause and cause.kind == "launch"]
        if hosts := sorted(peer.name for peer in self._succeeded - self._exits.keys()):
            why = f"the ranks succeeded, but the last output of {name_hosts(hosts)} is lost"
            causes.append(cause_now("launch", LAUNCH_FAILED, why))
        claims = (claim_about_job(cause, is_decided=True) for cause in (None, *causes))
        return finish._replace(cause=best_claim(claims).cause)

    def _cause_by_exits(self) -> Cause | None:
        exits, stop = list(self._exits.values()), self._runtime.signals.stop
        if stop:  # Agents then leave one by one, and their own causes tell only of each other.
            exits = [on.Exited(stop, is_decided=False), *(e for e in exits if e.is_decided)]
        if not exits:
            return cause_now("launch", LAUNCH_FAILED, "every host is lost")
        return best_claim(claim_about_job(*exit) for exit in exits).cause

    def _say(self, peer: Peer, level: str, text: str) -> None:
        """Every host says much the same, so one speaks for all."""
        if level == "info":
            is_news = peer is next((peer for peer in self._fleet.peers if not peer.closed), None)
        elif level == "debug":  # Two hosts may well measure the same, and both lines count.
            is_news = True
        else:
            is_news = text not in self._said
            self._said.append(text)
        if is_news:
            self._console.say(level, f"{peer.name}: {text}")

    def _tell(self, notices: Iterable[do.Notice]) -> None:
        for notice in notices:
            self._console.tell(notice)
