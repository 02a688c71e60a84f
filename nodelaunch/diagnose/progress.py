"""Measures the ranks' progress. The coordinator judges whether it is a hang."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from nodelaunch.control.evidence import Progress, Sample, Stack, waits_for_peers
from nodelaunch.control.news import Work
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.processes import cpu_seconds, descendants, read_process
from nodelaunch.system.rank import Outcome, Rank
from nodelaunch.system.runtime import Runtime

_BUSY = 0.05  # The share of a core that counts as work. Idle threads stay well below it.
_STALE = 3.0  # Seconds after which a sample is ignored. A waiting rank keeps renewing its own.
_MUCH = 0.1  # A rank with this share of its time in sends and receives may be a pipeline stage.


class ProgressMeter:
    """Of one attempt. It goes on after the ranks here have ended, as those elsewhere may not."""

    def __init__(
        self,
        job: NodeJob,
        runtime: Runtime,
        attempt: int,
        ranks: Sequence[Rank],
        first_output: Callable[[], float],
    ) -> None:
        self._first_output = first_output  # On the wall clock; 0 until a rank has printed.
        self._job, self._runtime, self.attempt, self.ranks = job, runtime, attempt, ranks
        # Silence before `_excused_at` is not counted.
        self._excused_at = self._busy_at = time.monotonic()
        self._progress_at, self._was_debugging = 0.0, False
        self._seen_waiting = defaultdict[int, float](float)  # by rank: when its stack said so
        self._cpu: dict[int, tuple[float, float]] = {}  # by rank: when it was read, and its total

    def read(self) -> Progress | None:
        spec, ranks = self._job.spec, self.ranks
        samples = {rank: rank.sample() for rank in ranks}
        live = [rank for rank in ranks if not rank.end]
        work = tuple((r.plan.rank, round(samples[r].work, 2)) for r in live if samples[r].work >= 0)
        if not (spec.watches_for_hangs or work):
            return None
        excuses = [self._runtime.signals.suspended_at, *(rank.excused_at() for rank in ranks)]
        since = max([self._excused_at, *excuses])
        self._progress_at = max([self._progress_at, *(rank.progress_at() for rank in ranks)])
        beats = {rank: rank.last_beat() for rank in ranks}
        moves = (max(beats[rank], rank.saved_at, samples[rank].finished_at) for rank in ranks)
        now = time.monotonic()
        fresh = [rank for rank in live if now - samples[rank].taken_at < _STALE]
        waits = {rank: at for rank in fresh if (at := samples[rank].waiting_since)}
        if spec.learns_timeout:  # CPU use is no sign of work while a rank waits, as NCCL spins.
            self._note_load([r for r in live if not (r in waits and self._job.machine.gpus)], now)
        # A rank that waits for others is not late. Whether they are getting on, quiet_for tells.
        in_step = {
            r: max(samples[r].waited_at, samples[r].finished_at, self._seen_waiting[r.plan.rank])
            for r in live
        }
        silences = {r.plan.rank: now - max(beats[r], in_step[r], since) for r in live if beats[r]}
        late = {r: s for r, s in silences.items() if s >= (spec.hang_timeout or math.inf)}
        return Progress(
            self.attempt,
            quiet_for=now - max(self._progress_at, since),
            unexcused_for=now - since,
            has_shown_any=bool(self._progress_at),
            late_ranks=tuple(late),
            late_for=max(late.values(), default=0),
            stalled_for=now - max([since, *moves]),
            waited_for=now - max(min(waits.values(), default=now), since),
            idle_for=now - self._busy_at,
            collectives=int(max((sample.finished for sample in samples.values()), default=0)),
            work=work,
            lines=tuple((r.plan.rank, _lines(samples[r])) for r in live if samples[r].work >= 0),
            has_transfers=any(sample.transfers >= _MUCH for sample in samples.values()),
        )

    def work(self, stopped: Outcome | None = None) -> Work:
        """For ranks that have `stopped`, what they printed while they did is not counted."""
        restored_at = max((rank.restored_at for rank in self.ranks), default=0)
        work = self._progress_made(stopped)
        return work._replace(restored=restored_at - time.monotonic()) if restored_at else work

    def _progress_made(self, stopped: Outcome | None) -> Work:
        first_output = self._first_output()
        ranks, now, wall_time = self.ranks, time.monotonic(), time.time()
        marks = [mark for rank in ranks for mark in rank.beats()]
        if all(mark.step is None for mark in marks):
            marks += [mark for rank in ranks for mark in rank.saves]
        moved = max((rank.progress_at() for rank in ranks), default=0)
        if stopped:
            moved = stopped.last_progress and stopped.last_progress - wall_time + now
            # The rank's last output was only its timeout, and no progress.
            if stopped.cause and stopped.cause.secondhand:
                moved = max((rank.sample().finished_at for rank in ranks), default=0) or moved
        if not marks:
            began = first_output - wall_time if first_output else moved - now
            return Work("output", began, moved - now) if moved else Work()
        steps = [mark for mark in marks if mark.step is not None]
        began = min(mark.at for mark in steps or marks)
        work = Work("step", began - now, (moved or began) - now)
        if not steps:
            return work
        first, last = min(steps), max(steps)
        return work._replace(first_step=first.step, step=last.step, stepped=last.at - now)

    def _note_load(self, ranks: Sequence[Rank], now: float) -> None:
        """Compiling, evaluating and saving use a CPU or a disk, and a deadlock does not."""
        before, self._cpu = self._cpu, {}
        for rank in ranks:
            pid = rank.process.pid
            family = [*filter(None, [read_process(pid)]), *descendants(pid)]
            total = sum(cpu_seconds(process.pid) for process in family)
            then, earlier = before.get(rank.plan.rank, (now, total))
            # Over a second or more: the kernel counts in ticks of 10 ms.
            is_due = now - then >= 1
            self._cpu[rank.plan.rank] = (now, total) if is_due else (then, earlier)
            # One that is starved of a CPU uses little, and is no more stuck for that.
            is_active = any(process.state in "RD" for process in family)
            if is_active or abs(total - earlier) > _BUSY * max(now - then, 1):
                self._busy_at = now

    def note_stacks(self, stacks: Sequence[Stack]) -> None:
        is_debugging = any(stack.in_debugger for stack in stacks)
        if is_debugging or self._was_debugging:  # Nothing tells when a rank has left the debugger.
            self._excused_at = time.monotonic()
        self._was_debugging = is_debugging
        # A rank is sampled only once it has a process group, so only its stack shows this wait.
        for stack in filter(waits_for_peers, stacks):
            self._seen_waiting[stack.rank] = time.monotonic()


def _lines(sample: Sample) -> tuple[int, ...]:
    return tuple(map(int, (sample.first_line, sample.second_line, sample.third_line)))
