"""Measures the ranks' progress. The coordinator judges whether it is a hang."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.rank import Rank
from nodelaunch.host.processes import cpu_seconds, descendants, read_process
from nodelaunch.protocol.cause import Cause
from nodelaunch.protocol.events import Examined
from nodelaunch.protocol.evidence import Progress, Sample, Stack
from nodelaunch.protocol.operating import RankState, Work
from nodelaunch.report.blame import lost_peer
from nodelaunch.report.outcome import Outcome, describe_exit
from nodelaunch.report.places import waits_for_peers
from nodelaunch.runtime.runtime import Runtime

_BUSY = 0.05  # of a core; torch's idle threads and our sampler stay well below it
_STALE = 3.0  # a rank that waits lets go of the GIL, so its sample is renewed
_LATELY = 20.0
_MUCH = 0.1


class ProgressMeter:
    """Of one attempt. It goes on after the ranks here have ended, as those elsewhere may not."""

    def __init__(self, job: NodeJob, runtime: Runtime, attempt: int, ranks: Sequence[Rank]) -> None:
        self._job, self._runtime, self.attempt, self._ranks = job, runtime, attempt, ranks
        self._excused_at = self._busy_at = time.monotonic()  # no silence before the first counts
        self._progress_at, self._was_debugging = 0.0, False
        self._seen_waiting = defaultdict[int, float](float)  # by rank: when its stack said so
        self._cpu: dict[int, tuple[float, float]] = {}  # by rank: when it was read, and its total

    def read(self) -> Progress | None:
        spec, ranks = self._job.spec, self._ranks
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
        if spec.learns_timeout:  # NCCL spins while it waits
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

    def work(self, first_output: float, stopped: Outcome | None = None) -> Work:
        """`first_output` is on the wall clock. What `stopped` ranks have printed since is none."""
        ranks, now, wall_time = self._ranks, time.monotonic(), time.time()
        marks = [mark for rank in ranks for mark in rank.beats()]
        if all(mark.step is None for mark in marks):
            marks += [mark for rank in ranks for mark in rank.saves]
        moved = max((rank.progress_at() for rank in ranks), default=0)
        if stopped:
            moved = stopped.last_progress and stopped.last_progress - wall_time + now
            if stopped.cause and stopped.cause.secondhand:  # it has only printed its timeout
                moved = max((rank.sample().finished_at for rank in ranks), default=0) or moved
        if not marks:
            began = first_output - wall_time if first_output else moved - now
            return Work("output", began, moved - now) if moved else Work()
        began, steps = min(mark.at for mark in marks), [m for m in marks if m.step is not None]
        work = Work("step", began - now, (moved or began) - now)
        if not steps:
            return work
        first, last = min(steps), max(steps)
        return work._replace(first_step=first.step, step=last.step, stepped=last.at - now)

    def survey(self, then: Callable[[tuple[RankState, ...]], object]) -> None:
        from nodelaunch.system.background import in_background

        def measure() -> Sequence[RankState]:
            from nodelaunch.monitors.usage import measure_ranks

            ranks = [
                (_state_of(r), 0 if r.end else r.process.pid, r.plan.devices) for r in self._ranks
            ]
            return measure_ranks(ranks, self._job.machine.environ)

        in_background(self._runtime.tree, measure, lambda states: then(tuple(states or ())))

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

    def take_stacks(
        self, then: Callable[[tuple[Stack, ...]], object], failure: Cause | None = None
    ) -> None:
        """After a `failure` it must be quick, and so does without py-spy."""
        from nodelaunch.system.background import in_background

        def take() -> Sequence[Stack]:
            from nodelaunch.monitors.stacks import take_stacks

            live, environ = [rank.live for rank in self._ranks], self._job.machine.environ
            # An abort closes its connections at once, which fails what any rank was waiting in.
            is_abort = bool(failure and not failure.secondhand)
            ends = [rank.state() for rank in self._ranks] if failure else []
            failed = [end.rank for end in ends if is_abort or end.code or lost_peer(end)]
            return take_stacks(live, environ, failed, may_trace=not failure)

        def on_taken(stacks: Sequence[Stack] | None) -> None:
            is_debugging = any(stack.in_debugger for stack in stacks or ())
            if is_debugging or self._was_debugging:  # nothing tells when it left the debugger
                self._excused_at = time.monotonic()
            self._was_debugging = is_debugging
            for stack in filter(waits_for_peers, stacks or ()):  # before any group, nothing samples
                self._seen_waiting[stack.rank] = time.monotonic()
            then(tuple(stacks or ()))

        in_background(self._runtime.tree, take, on_taken)

    def examine(self, number: int, then: Callable[[Examined], object]) -> None:
        """Look for why that rank is slow, and for who could be waiting for it, if it runs here."""
        from nodelaunch.system.background import in_background

        def find(rank: Rank) -> Examined:
            from nodelaunch.monitors.collectives import read_groups
            from nodelaunch.monitors.slowness import find_clues

            clues, is_hardware = find_clues(
                rank.process.pid, rank.plan.devices, self._job.machine.environ
            )
            groups = read_groups(rank.plan.state_file, can_answer=True, has_failed=False)
            busy = (g for g in groups or () if g.idle_for is not None and g.idle_for < _LATELY)
            return Examined(number, tuple(clues), tuple(busy) or None, is_hardware)

        if rank := next((rank for rank in self._ranks if rank.plan.rank == number), None):
            in_background(
                self._runtime.tree, lambda: find(rank), lambda e: then(e or Examined(number))
            )


def _lines(sample: Sample) -> tuple[int, ...]:
    return tuple(map(int, (sample.first_line, sample.second_line, sample.third_line)))


def _state_of(rank: Rank) -> RankState:
    now, moved, waiting_since = time.monotonic(), rank.progress_at(), rank.sample().waiting_since
    steps = [mark.step for mark in (*rank.saves, *rank.beats()) if mark.step is not None]
    state = "in a collective" if 0 < waiting_since < now - 1 else "running"
    if rank.end and rank.end.code is not None:
        state = describe_exit(rank.end.code)
    return RankState(
        rank.plan.rank, state, steps[-1] if steps else None, now - moved if moved else None
    )
