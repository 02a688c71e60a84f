"""Keeps a standby for each local rank: when one starts, what it imports, when to do without."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from nodelaunch.spec.plan import Plan, RankPlan
from nodelaunch.spec.variables import OF_AN_ATTEMPT
from nodelaunch.system.feature import NodeJob, Note
from nodelaunch.system.files import read_fields
from nodelaunch.system.memory import Memory, read_headroom, read_memory
from nodelaunch.system.rank import Rank
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.starting import why_ranks_start_cold
from nodelaunch.warm.compilenotes import read_notes
from nodelaunch.warm.imports import ImportLog, Step, guess_steps, named_steps, usable_steps
from nodelaunch.warm.preload import Preload
from nodelaunch.warm.standby import Standby
from nodelaunch.warm.starts import ColdStarts
from nodelaunch.wording import amount, counted, describe_exit, name_ranks
from nodelaunch.worker.compiling import CPP, INDUCTOR

_INTERVAL = 0.5
_IDLE_INTERVAL = 2.0
_LONGEST_PAUSE = 300.0
_LONGEST_TRACING = 30.0  # For ranks whose steps cannot be seen.
_INTERPRETER = 8 << 20  # bytes, before any import
_MARGIN = 1.25  # Standbys start only with this much more memory, or they would soon be dropped.
_COUNT = "TORCHELASTIC_RESTART_COUNT"
# A spare's standbys do not know their rank. Only Lightning reads it on import, and is told the real
# one later.
_ANY_RANK = {"RANK": "0"}
_UNKNOWN = ("MASTER_PORT", "TORCHELASTIC_ERROR_FILE")


class Standbys(ColdStarts):
    def __init__(self, job: NodeJob, runtime: Runtime, note: Note) -> None:
        self._job, self._runtime, self._note = job, runtime, note
        self._preload = Preload(job, runtime)
        self.enabled = job.spec.wants_standbys and bool(job.state_folder)
        if self.enabled and (why := why_ranks_start_cold(job.spec, job.machine)):
            self.enabled = False
            runtime.console.info(f"no standbys: {why}")
        self._oom_kills = 0  # How many standbys the OOM killer has ended in this attempt.
        self._waiting: dict[int, Standby] = {}  # by local rank, as are the logs
        self._logs: dict[int, ImportLog] = {}
        self._left_out: set[str] = set()  # the modules that standbys cannot import
        self._guessed: dict[int, list[Step]] = {}
        self._compiled: set[str] = set()  # The kinds of code that the ranks compile.
        self._traced_by = 0.0
        self._said: set[str] = set()
        self._given_up = 0  # the bytes that they held when memory was last short
        self._deaths, self._paused_until, self._is_announced = 0, 0.0, False
        self._oom_kills_before, self._was_spare = 0, False
        self._promised: Callable[[], float] = lambda: 0
        # Begun now, to use the wait for other nodes.
        self._preload.warm_up(job.provisional_plan.ranks)

    def prepare(self, ranks: Sequence[RankPlan], unless: Callable[[], object]) -> None:
        """Before an attempt: keep the standbys that fit its ranks, and fork the rest if we can."""
        self._oom_kills, self._deaths, self._paused_until = 0, 0, 0.0
        self._traced_by = time.monotonic() + _LONGEST_TRACING
        if self._was_spare:  # A spare only guessed the imports, so forget what it had to leave out.
            self._left_out, self._was_spare = set(), False
        self._oom_kills_before, self._is_announced = read_memory().oom_kills or 0, False
        mismatches: dict[str, list[int]] = {}
        for rank in ranks:
            if standby := self._waiting.get(rank.local_rank):
                standby.line.read()
                if why := standby.find_mismatch(rank):
                    self._waiting.pop(rank.local_rank).dismiss()
                    mismatches.setdefault(why, []).append(rank.rank)
        for why, numbers in mismatches.items():
            self._runtime.console.info(f"no standby for {name_ranks(numbers)}: {why}")
        missing = [rank for rank in ranks if rank.local_rank not in self._waiting]
        self._keep(self._preload.fork(missing, self._make, unless))
        if self.enabled:
            self._logs = {r.local_rank: ImportLog(f"{r.state_file}.imports") for r in ranks}

    def take(self, rank: RankPlan) -> Standby | None:
        standby = self._waiting.pop(rank.local_rank, None)
        if standby and standby.code is not None:
            standby.dismiss()
            return None
        return standby

    def expect_compiling(self, kinds: Collection[str]) -> None:
        if new := {INDUCTOR, CPP}.intersection(kinds) - self._compiled:
            self._compiled |= new
            self._guessed, self._is_announced = {}, False

    def tend(self, plan: Plan, ranks: Sequence[Rank], unless: Callable[[], object]) -> float:
        """Call it while the plan's ranks run. Returns the seconds until it is due again."""
        self._preload.replace_dead()
        if not self.enabled:
            return (
                _IDLE_INTERVAL if self._job.spec.preload and self._job.spec.recovers else math.inf
            )
        self.catch_up()
        self.expect_compiling([note.kind for note in read_notes(plan.ranks)])
        restarts = str(plan.attempt.restarts + 1)
        # A rank that is quiet may only be waiting for the others to finish their imports.
        ended = {rank.plan.local_rank for rank in ranks if rank.end}
        is_quiet = all(log.is_quiet for n, log in self._logs.items() if n not in ended)
        may_start = is_quiet and not self._is_tracing_again(plan, ranks)
        expected = [
            _expect(rank, _UNKNOWN, {_COUNT: restarts})
            for rank in plan.ranks
            if may_start or rank.local_rank in self._waiting
        ]
        self._provide(expected, _UNKNOWN, lambda r: self._logs[r.local_rank].steps, unless)
        is_settled = len(self._waiting) == len(plan.ranks) and self._are_ready()
        if is_settled and not self._is_announced:
            self._announce()
        return _INTERVAL  # Even ready standbys are tended, to see in time that memory runs short.

    def _is_tracing_again(self, plan: Plan, ranks: Sequence[Rank]) -> bool:
        """After a restart, torch.compile keeps a core busy for each rank until the first step."""
        if not (self._compiled and plan.attempt.number):
            return False
        return time.monotonic() < self._traced_by and not any(rank.has_stepped() for rank in ranks)

    def tend_as_spare(self) -> None:
        """Call it while this node waits for a place in the job."""
        if self.enabled:
            self._was_spare = True
            self._bury_dead()
            expected = [
                _expect(rank, OF_AN_ATTEMPT, _ANY_RANK) for rank in self._job.provisional_plan.ranks
            ]
            self._provide(
                expected, OF_AN_ATTEMPT, self._best_guess, lambda: self._runtime.signals.stop
            )
            if self._waiting and self._are_ready() and not self._is_announced:
                self._announce()

    def catch_up(self) -> None:
        """Take note of dead standbys, and of what the ranks have imported."""
        self._bury_dead()
        for log in self._logs.values():
            log.read()

    def leave_room_for(self, promised: Callable[[], float]) -> None:
        self._promised = promised

    def make_room(self) -> int:
        if freed := self._give_up_memory():
            self._say_once(f"standbys give up {amount(freed)} of memory, which snapshots need")
        return freed

    def without_own_kills(self, before: Memory) -> Memory:
        """So that the OOM kill of a standby is not taken for that of a rank."""
        kills = before.oom_kills
        return before if kills is None else before._replace(oom_kills=kills + self._oom_kills)

    def close(self) -> None:
        """Let them remove their temporary folders. A slow one is killed with the rest."""
        leaving = [*self._waiting.values()]
        self._drop_all()
        self._runtime.loop.run_until(lambda: all(s.code is not None for s in leaving), 0.5)

    def _provide(
        self,
        ranks: Sequence[RankPlan],
        unknown: Collection[str],
        learnt: Callable[[RankPlan], list[Step]],
        unless: Callable[[], object],
    ) -> None:
        wanted = {rank.local_rank: self._choose(rank, learnt(rank)) for rank in ranks}
        if self._runtime.signals.suspended or not self._has_memory(wanted):
            return
        missing = [rank for rank in ranks if rank.local_rank not in self._waiting]
        if missing and time.monotonic() >= self._paused_until:
            self._start(missing, unless)
        for local_rank, standby in list(self._waiting.items()):
            steps, ordered = wanted.get(local_rank, standby.steps or []), standby.steps or []
            # The standby has imported a module that its rank no longer does.
            if _modules(steps)[: len(ordered)] != _modules(ordered):
                self._waiting.pop(local_rank).dismiss()
            elif (
                standby.steps is None
                or len(steps) > len(ordered)
                or standby.compiled != self._compiled
            ):
                standby.order(steps, unknown, self._left_out, self._compiled)

    def _choose(self, rank: RankPlan, learnt: list[Step]) -> list[Step]:
        if modules := self._job.spec.preload:
            learnt = [*named_steps(rank, modules), *learnt]
        steps, why = usable_steps(learnt)
        if why:
            self._say_once(f"standbys stop short of importing {why}")
        return steps

    def _best_guess(self, rank: RankPlan) -> list[Step]:
        if (log := self._logs.get(rank.local_rank)) and log.steps:  # from an earlier attempt
            return log.steps
        if rank.local_rank not in self._guessed:
            self._guessed[rank.local_rank] = guess_steps(rank, bool(self._compiled))
        return self._guessed[rank.local_rank]

    def _start(self, ranks: Sequence[RankPlan], unless: Callable[[], object]) -> None:
        try:
            if self._preload.forks_standbys(ranks):
                self._keep(self._preload.fork(ranks, self._make, unless))
            elif not self._preload.is_importing():
                for rank in ranks:
                    self._keep([standby := self._make(rank)])
                    standby.spawn()
        except OSError as error:
            self._drop_all()
            self._paused_until = time.monotonic() + _LONGEST_PAUSE
            self._say_once(f"no standbys for now: {error.strerror}")

    def _make(self, rank: RankPlan) -> Standby:
        return Standby(self._job, self._runtime, rank, self._on_obstacle, self._on_cold)

    def _on_obstacle(self, modules: list[str], why: str) -> None:
        self._left_out.update(modules)
        if why:
            self._say_once(f"standbys leave out a module, and those that need it: {why}")

    def _on_cold(self, why: str) -> None:
        self._note("cold", reason=why)
        self._say_once(f"a rank starts cold: {why}")

    def _keep(self, standbys: Sequence[Standby]) -> None:
        self._waiting.update({standby.plan.local_rank: standby for standby in standbys})

    def _drop_all(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1].dismiss()

    def _bury_dead(self) -> None:
        for standby in list(self._waiting.values()):
            standby.line.read()
            if standby.has_left:
                self._waiting.pop(standby.plan.local_rank).dismiss()
        dead = [standby for standby in self._waiting.values() if standby.code is not None]
        for standby in dead:
            assert standby.code is not None
            self._waiting.pop(standby.plan.local_rank).dismiss()
            self._say_once(f"a standby {describe_exit(standby.code)}; another takes its place")
            kills = (read_memory().oom_kills or 0) - self._oom_kills_before
            self._oom_kills += standby.code == -signal.SIGKILL and kills > self._oom_kills
        if dead:
            self._paused_until = time.monotonic() + min(2**self._deaths - 1, _LONGEST_PAUSE)
            self._deaths, self._is_announced = self._deaths + 1, False

    def _has_memory(self, wanted: Mapping[int, Sequence[Step]]) -> bool:
        """All or none, as a restart is as slow as its slowest rank."""
        needed = 0
        for local_rank, steps in wanted.items():
            standby = self._waiting.get(local_rank)
            if not (standby and standby.is_ready and len(standby.steps or ()) == len(steps)):
                whole = _INTERPRETER + sum(step["memory"] for step in steps)
                needed += max(whole - (_private_memory(standby) if standby else 0), 0)
        needed = max(needed, 0 if self._waiting else self._given_up)
        headroom = read_headroom(self._job.machine.environ.get("NODELAUNCH_SYSROOT", ""))
        headroom -= self._promised()
        if headroom >= needed * (1 if self._waiting else _MARGIN):
            return True
        if "memory" not in self._said:
            self._said.add("memory")
            short = amount(needed * _MARGIN - headroom)
            self._runtime.console.info(f"no standbys while memory is short, by {short}")
        self._give_up_memory()
        return False

    def _give_up_memory(self) -> int:
        if freed := sum(map(_private_memory, self._waiting.values())):
            self._given_up = freed
        self._drop_all()
        self._is_announced = False
        return freed

    def _are_ready(self) -> bool:
        return all(standby.is_ready for standby in self._waiting.values())

    def _announce(self) -> None:
        self._is_announced = True
        standbys = self._waiting.values()
        memory = sum(map(_private_memory, standbys))
        pids = [standby.process and standby.process.pid for standby in standbys]
        self._note("standby", pids=pids, memory_bytes=memory)
        ready = f"{counted(len(pids), 'standby')} ready, in {amount(memory)}"
        self._runtime.console.info(f"{ready} on {self._job.world.host}, for a quick recovery")

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._runtime.console.info(text)


def _expect(rank: RankPlan, unknown: Collection[str], known: Mapping[str, str] = {}) -> RankPlan:
    # Left empty, so that a library cannot use them to reach the running ranks.
    return rank._replace(env={**rank.env, **dict.fromkeys(unknown, ""), **known})


def _modules(steps: Sequence[Step]) -> list[str]:
    return [step["module"] for step in steps]


def _private_memory(standby: Standby) -> int:
    status = read_fields(f"/proc/{standby.process.pid}/status") if standby.process else {}
    return int(status.get("RssAnon", "0").split()[0]) * 1024
