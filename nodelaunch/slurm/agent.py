"""What an agent does because a batch script of ours has started it.

The coordinator decides how the job ends, and whether it returns to the queue. The agents leave
those decisions in the job's folder, and the batch script carries them out, since Slurm's commands
may be missing in a container. The script runs on the first node. If the job goes on without that
node, the agents take over the script's work: the log, the warning, the requeue and the release.

    warned          the script: the time limit is near
    verdict         an agent: the job's exit status
    requeue         an agent: why the job returns to the queue
    excluded/NODE   that node's agent: a requeue should leave it out
    released        an agent: the allocation was cancelled because the job is over
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from nodelaunch.control import commands as do
from nodelaunch.control.causes import status_for
from nodelaunch.control.events import Warned
from nodelaunch.control.lifecycle import Exit
from nodelaunch.control.restarts import NO_REQUEUES, TIME_LIMIT, Requeues
from nodelaunch.record.formats import JOB_RECORD
from nodelaunch.record.history import Event
from nodelaunch.record.reading import read_job_record
from nodelaunch.record.runrecord import write_verdict
from nodelaunch.slurm.commands import seconds_left
from nodelaunch.slurm.script import requeue_command
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.variables import BATCH_LIMITS, JOB_LOG, RESULT_FOLDER
from nodelaunch.system.console import PATIENCE
from nodelaunch.system.feature import Feature, NodeJob, Reporter, Starter
from nodelaunch.system.files import write_json, write_whole
from nodelaunch.system.programs import ask
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import in_background

_LOOK_EVERY = 10.0  # Seconds between two questions to Slurm, or more in a large job.
_EARLY = 60.0  # Slurm may send the warning up to so many seconds early.


def describe_starter(spec: Spec, environ: Mapping[str, str]) -> Starter:
    results, id = environ.get(RESULT_FOLDER, ""), environ.get("SLURM_JOB_ID", "")
    nodes = int(environ.get("SLURM_STEP_NUM_NODES", 1))
    # Each step has a coordinator of its own, also after a requeue.
    step = ".".join(environ.get(f"SLURM_{name}", "0") for name in ("RESTART_COUNT", "STEP_ID"))
    is_role = spec.log_dir == f"{os.path.dirname(environ.get(JOB_LOG, ''))}/{spec.role}"
    earlier = _earlier_events(environ)
    return Starter(
        job_id=id,
        nodes=nodes,
        elections_folder=f"{results}/rendezvous/{step}" if results else "",
        cache_folder=f"{results}/compile-caches" if results else "",
        # A requeue is the same job, since a lost node may keep its lock on a network file system.
        snapshot_lock=f"slurm {id}",
        owns_job_folder=not is_role,
        narrators="speaker",
        requeues=_count_requeues(earlier, environ),
        earlier_attempts=sum(event.get("event") == "attempt" for event in earlier),
    )


def _earlier_events(environ: Mapping[str, str]) -> list[Event]:
    """The job's events before this allocation. A faster agent may already have added later ones."""
    events: list[Event] = []
    if environ.get("SLURM_RESTART_COUNT", "0") != "0":
        with contextlib.suppress(FileNotFoundError):
            events += read_job_record(f"{environ.get(RESULT_FOLDER)}/{JOB_RECORD}")
    allocations = [n for n, event in enumerate(events) if event.get("event") == "allocated"]
    return events[: allocations[-1]] if allocations else events


def _count_requeues(earlier: Sequence[Event], environ: Mapping[str, str]) -> Requeues:
    if not (limits := _limits(environ)):
        return NO_REQUEUES
    for_time = sum(event.get("reason") == TIME_LIMIT for event in earlier)
    return Requeues(
        limits["requeues"],
        limits["failure_requeues"],
        limits["stop_after"],
        used_for_time=for_time,
        used_for_failures=int(environ.get("SLURM_RESTART_COUNT", 0)) - for_time,
    )


def _limits(environ: Mapping[str, str]) -> dict[str, Any]:
    return dict(json.loads(environ.get(BATCH_LIMITS, "{}")))


class SubmittedJob(Feature):
    needs_beats = True  # The coordinator stops the ranks some time after a warning.

    def __init__(self, job: NodeJob, runtime: Runtime, report: Reporter) -> None:
        self._job, self._runtime, self._report = job, runtime, report
        self._environ = environ = job.machine.environ
        self._folder = environ.get(RESULT_FOLDER, "")
        # The last task of an array has the array's own id, which would name all of its tasks.
        task = [environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        self._id = "_".join(filter(None, task)) or job.starter.job_id
        self._is_out_of_time = self._has_lost_script = self._has_complained = False
        self._to_carry_out: do.Finish | None = None

    def start(self) -> None:
        self._runtime.signals.listen(lambda _: None, self._on_signal)
        if os.path.exists(f"{self._folder}/warned"):  # It came before this agent could hear it.
            self._on_warning()

    def on_order(self, order: do.Order) -> None:
        match command := order.command:
            case do.Heartbeat() | do.Prepare() | do.Finish() if 0 in command.lost:
                if self._job.spec.recovers and not self._has_lost_script:
                    self._take_over_from_script()
            case do.Alert() if command.agent == self._job.name:
                if command.event in ("node_dropped", "node_kept"):
                    self._exclude_this_node(command.text)
                elif command.event == "node_reinstated":
                    self._exclude_this_node("")

    def finish(self, exit: Exit) -> None:
        finish, writer, folder = exit.finish, self._runtime.writer, self._folder
        for node in finish.dropped:
            if node.agent == self._job.name:
                self._exclude_this_node(node.why)
        if finish.speaker not in ("", self._job.name):
            return
        writer.run(folder, partial(write_verdict, folder))
        requeue = finish.requeue
        if exit.is_decided:
            self._to_carry_out = finish
        else:
            requeue = self._job.starter.requeues.reason(self._is_out_of_time)
        if requeue:
            writer.run(folder, partial(write_whole, f"{folder}/requeue", requeue))

    def close(self) -> None:
        """srun would wait for ever for a lost node, so one agent ends the allocation."""
        if not ((finish := self._to_carry_out) and finish.releases_nodes):
            return
        self._runtime.console.flush(PATIENCE)
        has_script = 0 not in finish.lost
        was_cancelled = self._runtime.signals.stop
        if finish.requeue and not (has_script or was_cancelled) and self._requeue(finish.requeue):
            return
        with contextlib.suppress(OSError):
            write_json(f"{self._folder}/released", True)
            if not has_script:
                write_json(f"{self._folder}/status", status_for(finish.cause))
        # SIGURG has the script kill srun, and then end the job as usual.
        options = ["--batch", "--signal=URG"] if has_script else []
        ask(["scancel", *options, self._id], self._environ)

    def _on_signal(self, signum: int) -> None:
        if self._runtime.signals.warned_at:
            self._on_warning()

    def _on_warning(self) -> None:
        if self._job.starter.requeues.for_time and not self._is_out_of_time:
            self._is_out_of_time = True
            self._report(Warned())

    def _exclude_this_node(self, why: str) -> None:
        """An empty `why` takes the mark away. Each agent writes its own, as only it knows the name
        that Slurm has for its node.
        """
        name = self._environ.get("SLURMD_NODENAME") or os.uname().nodename
        path = f"{self._folder}/excluded/{name}"

        def write() -> None:
            if why:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                write_json(path, why)
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)

        self._runtime.writer.run(path, write)

    # In the place of a lost batch script

    def _take_over_from_script(self) -> None:
        self._has_lost_script = True
        with contextlib.suppress(OSError, KeyError):
            self._runtime.console.divert(self._environ[JOB_LOG])
        if _limits(self._environ).get("warning_time"):
            self._ask_for_time_left()

    def _ask_for_time_left(self) -> None:
        """Slurm sends the warning only to the script, so each agent now times its own. It asks
        again and again, since the time limit can be changed.
        """
        ask_slurm = partial(seconds_left, self._id, self._environ)
        in_background(self._runtime.tree, ask_slurm, self._on_time_left)

    def _on_time_left(self, left: float | None) -> None:
        signals, lead = self._runtime.signals, _limits(self._environ)["warning_time"]
        pause = max(_LOOK_EVERY, self._job.starter.nodes)
        if left is None and not self._has_complained:
            self._has_complained = True
            self._runtime.console.warning(
                "the batch script is lost with its node, and squeue does not answer here; until it "
                "does, the ranks get no warning before the time limit"
            )
        if left is None or left > lead:
            wait = pause if left is None else min(pause, left - lead)
            self._runtime.loop.after(wait, self._ask_for_time_left)
        elif not signals.warned_at or time.monotonic() - signals.warned_at > lead + _EARLY:
            signals.obey(signal.SIGWINCH)

    def _requeue(self, reason: str) -> bool:
        job_folder = os.path.dirname(self._environ[JOB_LOG])
        answer = ask(requeue_command(self._id, job_folder, self._folder, reason), self._environ)
        for line in answer.err.splitlines():
            self._runtime.console.info(line.removeprefix("nodelaunch: "))
        return not answer.problem
