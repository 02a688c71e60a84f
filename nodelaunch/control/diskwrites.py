"""The coordinator's side of writing snapshots to disk: one write at a time, across all nodes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from nodelaunch.control.commands import Alert, Command
from nodelaunch.control.membership import Membership
from nodelaunch.control.snapshotmessages import NO_COPY, Copy, DiskState, Prune, Write, Written
from nodelaunch.wording import duration

_RETRY_AFTER = 60.0
_WRITERS_TO_TRY = 3  # A write of replicated state has failed once so many nodes have tried it.


class DiskWrites:
    def __init__(
        self, state: DiskState, membership: Membership, send: Callable[[Command], object]
    ) -> None:
        self.state, self._membership, self._send = state, membership, send
        self._answers: dict[str, Written] = {}  # By agent, for the write that is under way.
        self._writers: Sequence[str] = ()
        self._awaited: set[str] = set()
        self._fallbacks: list[str] = []  # The nodes to try next, should this writer fail.

    def start(self, copy: Copy, holders: Sequence[str], is_urgent: bool, with_guests: bool) -> None:
        live = [agent for agent in holders if self._membership.is_live(agent)] or [holders[0]]
        writer, *self._fallbacks = [""] if copy.world else live[:_WRITERS_TO_TRY]
        self._order(Write(0, copy, writer, is_urgent, with_guests), holders)

    def resume(self, holders: Sequence[str]) -> None:
        """Await the answers to the write that is under way. Agents repeat them to a successor."""
        if write := self.state.write:
            self._expect([write.writer] if write.writer else holders)

    def on_written(self, agent: str, written: Written) -> None:
        if agent in self._awaited and written.serial == self.state.serial:
            self._answers[agent] = written
            self._awaited.discard(agent)

    def forget(self, agent: str) -> None:
        self._awaited.discard(agent)

    def advance(self, used_by: int, may_delete: bool, now: float) -> bool:
        """Whether the state has changed. `used_by` and `may_delete` are as in Prune."""
        write = self.state.write
        if not write or self._awaited:
            return False
        problem = next(filter(None, map(self._problem_of, self._writers)), "")
        if write.with_guests:
            problem = "" if self._has_every_shard(write.copy) else problem or "it lacks some shards"
        if answer := next(iter(self._answers.values()), None):
            self.state = self.state._replace(
                folder=answer.folder, is_own_folder=answer.is_own_folder
            )
        if problem and self._fallbacks:
            self._order(write._replace(writer=self._fallbacks.pop(0)), ())
            self.advance(used_by, may_delete, now)
        elif problem:
            self._fail(write.copy, problem, now)
        else:
            self._succeed(write, used_by, may_delete)
        return True

    def _has_every_shard(self, copy: Copy) -> bool:
        written = 0
        for answer in self._answers.values():
            written |= int(answer.shards or "0", 16)
        return written.bit_count() == copy.world

    def _order(self, write: Write, holders: Sequence[str]) -> None:
        serial = self.state.serial + 1
        self.state = self.state._replace(serial=serial, write=write._replace(serial=serial))
        self.resume(holders)

    def _expect(self, writers: Sequence[str]) -> None:
        self._writers, self._answers = writers, {}
        self._awaited = set(filter(self._membership.is_live, writers))

    def _problem_of(self, agent: str) -> str:
        host = self._membership.host(agent)
        if agent not in self._answers:
            return f"{host} has gone with its part"
        problem = self._answers[agent].problem
        return f"{problem}, on {host}" if problem and len(self._membership.agents) > 1 else problem

    def _fail(self, copy: Copy, problem: str, now: float) -> None:
        state = self.state
        if problem != state.problem and all(agent in self._answers for agent in self._writers):
            text = (
                f"cannot write the snapshot of step {copy.step} to {state.folder} ({problem}); the "
                "older ones there are whole, and the one in memory is kept"
            )
            self._send(Alert("write_failed", text))
        due = min(state.due, now + _RETRY_AFTER)
        # A check of a written step has failed.
        newest = NO_COPY if state.newest == copy else state.newest
        self.state = state._replace(write=None, problem=problem, due=due, newest=newest)

    def _succeed(self, write: Write, used_by: int, may_delete: bool) -> None:
        state, answers = self.state, self._answers.values()
        news = state.folder if write.copy != state.newest else ""
        prune = Prune(write.serial, write.copy, used_by, news, may_delete)
        self.state = state._replace(write=None, prune=prune, newest=write.copy, problem="")
        self._send(prune)
        slowest = max(answers, key=lambda answer: answer.seconds)
        if 0 < slowest.warning_time < slowest.seconds:
            self._warn_once(
                "slow_write",
                f"writing the snapshot of step {write.copy.step} took {duration(slowest.seconds)}, "
                f"and --warning_time leaves {slowest.warning_time:g} s, so the last one may not "
                "reach the disk before the time limit; submit with a longer --warning_time, or "
                "send the warning earlier yourself with nodelaunch signal",
            )
        if len({answer.folder_id for answer in answers}) > 1:
            self._warn_once(
                "folder_not_shared",
                f"the nodes do not share {state.folder}, so its shards can be loaded only by the "
                "same nodes in the same order; name a shared folder with --snapshot_dir",
            )

    def _warn_once(self, event: str, text: str) -> None:
        if event not in self.state.told:
            self.state = self.state._replace(told=(*self.state.told, event))
            self._send(Alert(event, text))
