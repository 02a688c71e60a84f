"""An agent's part in operating the job: the owner's requests and, where the coordinator runs,
its news.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.progress import ProgressMeter
from nodelaunch.operating.recorder import Recorder
from nodelaunch.operating.requests import Requests
from nodelaunch.protocol.operating import Answer, Asked, JobEvent, News, RankState, Survey, Surveyed
from nodelaunch.runtime.runtime import Runtime


class Operations:
    def __init__(
        self,
        job: NodeJob,
        runtime: Runtime,
        pass_on: Callable[[Asked], object],
        send: Callable[[Surveyed], object],
    ) -> None:
        self._job, self._signals, self._pass_on, self._send = job, runtime.signals, pass_on, send
        spec, environ = job.spec, job.machine.environ
        if job.is_partial and job.world.node_rank:  # every agent has a coordinator, and one speaks
            spec = spec.replace(on_event=None, metrics_file=None)
        id = job.id if job.run_id == "none" else job.run_id
        self._recorder = Recorder(spec, id, job.record_folder, runtime, environ)
        self._requests = Requests(runtime, self._on_asked)
        self._surveyed = ""
        self._reply: Surveyed | None = None
        self.is_watched = bool(job.owned_folder or spec.metrics_file)
        if job.takes_requests and job.state_folder:
            self._requests.listen(job.state_folder)

    def take(self, news: News) -> None:
        self._recorder.take(news)
        if self._job.owned_folder and isinstance(news, JobEvent):
            self._requests.poll(self._job.owned_folder)

    def answer(self, answer: Answer) -> None:
        status = answer.status and self._recorder.renumbered(answer.status)
        self._requests.answer(answer._replace(status=status))

    def survey(
        self, survey: Survey, meter: ProgressMeter, deliver: Callable[[int], Sequence[int]]
    ) -> None:
        """It comes again until the coordinator has our reply, but is carried out once."""

        def reply(ranks: Sequence[RankState]) -> None:
            self._reply = Surveyed(survey.request, tuple(ranks))
            self._send(self._reply)

        if survey.request != self._surveyed:
            self._surveyed = survey.request
            if survey.signal:
                reply([RankState(rank) for rank in deliver(survey.signal)])
            else:
                meter.survey(reply)
        elif self._reply and self._reply.request == survey.request:
            self._send(self._reply)

    def finish(self) -> None:
        self._recorder.finish()

    def _on_asked(self, asked: Asked) -> None:
        self._recorder.write_to(self._job.state_folder)
        for request in asked.requests:
            if request.action in ("restart", "drain") and (why := self._why_no_restart()):
                self.answer(Answer(request.id, why, False))
                return
        self._pass_on(asked)

    def _why_no_restart(self) -> str:
        if self._job.is_partial:
            return "its agents have no rendezvous, and cannot restart as one; see --max_restarts"
        return "it is about to return to the queue; try again then" * self._signals.is_out_of_time
