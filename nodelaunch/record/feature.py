"""Records as the agent sees them: what it tells the user, what it writes, and the owner's
requests. Where the coordinator runs on this node, that includes the job record.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from nodelaunch.control import commands as do
from nodelaunch.control.events import Asked, Stopped
from nodelaunch.control.lifecycle import Exit
from nodelaunch.control.news import Answer, JobEvent, News
from nodelaunch.control.snapshotmessages import Prune, Resume
from nodelaunch.record.jobrecord import JobRecordWriter
from nodelaunch.record.narrator import Narrator
from nodelaunch.record.plans import describe_start
from nodelaunch.record.requests import Requests
from nodelaunch.record.runrecord import RunRecord, leave_result, leave_termination_message
from nodelaunch.spec.plan import Plan
from nodelaunch.system.feature import Feature, NodeJob
from nodelaunch.system.rank import Outcome, Rank
from nodelaunch.system.runtime import Runtime


class Records(Feature):
    def __init__(self, job: NodeJob, runtime: Runtime, pass_on: Callable[[Asked], object]) -> None:
        """`pass_on` takes the owner's requests to the coordinator."""
        self._job, self._runtime, self._pass_on = job, runtime, pass_on
        spec, environ = job.spec, job.machine.environ
        self.run = RunRecord(job.log_folder, runtime.writer, environ)
        self._narrator = Narrator(spec, job.starter.typed)
        if job.is_partial and job.world.node_rank:
            # Each agent of such a job is its own coordinator, and only the first one is heard.
            spec = spec.replace(on_event=None, metrics_file=None)
        id, earlier = job.id if job.run_id == "none" else job.run_id, job.starter.earlier_attempts
        self._job_record = JobRecordWriter(spec, id, job.record_folder, runtime, environ, earlier)
        self._requests = Requests(runtime, self._on_asked)
        self.needs_beats = bool(job.owned_folder or spec.metrics_file)
        self._plan: Plan | None = None  # Of the latest attempt on this node.
        self._noted_resume: Resume | None = None
        if job.state_folder and not job.starter.hosts_coordinator:
            self._requests.listen(job.state_folder)

    # The course of the job

    def begin_attempt(self, plan: Plan, start: do.Start, ranks: Sequence[Rank]) -> None:
        job, console = self._job, self._runtime.console
        environ = job.machine.environ if job.starter.logs_variables else {}
        headline, *details = describe_start(job.spec, plan, environ)
        console.info(headline)
        if not self._plan:
            for line in details:
                console.info(line)
            for warning in (*job.warnings, *plan.warnings):
                console.warning(warning)
        self._plan = plan

    def on_order(self, order: do.Order) -> None:
        plan = self._plan
        match command := order.command:
            case do.Alert():
                self.run.alerted(order.attempt, command)
                self._tell(self._narrator.heard(command), self._is_speaker(command.speaker))
            case Resume() if plan and plan.attempt.number == order.attempt:
                if command.action == "use" and command != self._noted_resume:
                    self._noted_resume = command
                    self.run.resumed(order.attempt, command)
                self._tell(self._narrator.heard(command), plan.world.node_rank == 0)
            case Prune() if plan:
                self._tell(self._narrator.heard(command), plan.world.node_rank == 0)
            case Answer():
                status = command.status and self._job_record.renumbered(command.status)
                self._requests.answer(command._replace(status=status))

    def end_attempt(self, outcome: Outcome) -> None:
        self.run.stopped(outcome)

    def on_stopped(self, stopped: Stopped) -> None:
        self._narrator.stopped(self._job.world.host, stopped)

    def on_restart(self, prepare: do.Prepare) -> None:
        self.run.end_attempt(prepare.last)
        self._tell(self._narrator.restarting(prepare), self._is_speaker(prepare.speaker))

    def finish(self, exit: Exit) -> None:
        job, writer, finish = self._job, self._runtime.writer, exit.finish
        self.run.end_attempt(finish.last)
        self._job_record.finish()
        self._tell(self._narrator.finished(finish), self._is_speaker(finish.speaker))
        self.run.finish(job.run_id, job.machine.host, finish.cause)
        leave_result(writer, job.result_folder, job.machine.environ, finish.cause, exit.is_decided)
        leave_termination_message(writer, job.spec, job.machine.environ, finish.cause)

    def close(self) -> None:
        self._job_record.finish()  # A coordinator on this node may have ended the job meanwhile.

    def _is_speaker(self, speaker: str) -> bool:
        return speaker in ("", self._job.name)

    def _tell(self, notices: Iterable[do.Notice], is_speaker: bool) -> None:
        notices, console = list(notices), self._runtime.console
        narrators = self._job.starter.narrators
        if narrators == "all" or (narrators == "speaker" and is_speaker):
            if any(notice.level == "error" for notice in notices):
                console.catch_up(self._runtime.signals)
            for notice in notices:
                console.tell(notice)

    # The coordinator's news, and the owner's requests

    def on_news(self, news: News) -> None:
        self._job_record.take(news)
        if self._job.owned_folder and isinstance(news, JobEvent):
            self._requests.poll(self._job.owned_folder)

    def _on_asked(self, asked: Asked) -> None:
        self._job_record.write_to(self._job.state_folder)
        for request in asked.requests:
            if request.action in ("restart", "drain") and self._job.is_partial:
                why = "its agents have no rendezvous, and cannot restart as one; see --max_restarts"
                self._requests.answer(Answer(request.id, why, False))
                return
        self._pass_on(asked)
