"""The coordinator's view of the job's snapshots: which is complete, which nodes hold it, when it
goes to disk, and what each load gets.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from nodelaunch.control import lineage as rollback
from nodelaunch.control import snapshotmessages as m
from nodelaunch.control import snapshottexts as say
from nodelaunch.control.commands import Alert, Command
from nodelaunch.control.diskwrites import DiskWrites
from nodelaunch.control.lineage import candidates, choose, lineage_after
from nodelaunch.control.membership import Membership
from nodelaunch.control.snapshotmessages import NO_COPY, Choice, Copy, Lineage, Snapshot


class SnapshotTracker:
    """It lasts for the job, and leaves its commands in `outbox`. A successor rebuilds it from the
    last `history` and the agents' latest reports.
    """

    def __init__(
        self,
        history: m.SnapshotHistory,
        members: Sequence[str],
        membership: Membership,
        interval: float,
    ) -> None:
        self.outbox: list[Command] = []
        # True when the history has changed in a way that a successor could not learn from reports.
        self.must_save = False
        self._history, self._membership, self._interval = history, membership, interval
        self._disk = DiskWrites(history.disk, membership, self.outbox.append)
        self._disk.resume(history.holders)
        self._reset(members)
        self._is_running, self._has_folder = bool(members), False
        self._sent = self._commit
        membership.required_nodes = history.nodes

    def _reset(self, members: Sequence[str]) -> None:
        self._members, self._floor, self._urgency = tuple(members), NO_COPY, 0
        self._reports: dict[str, m.Saved] = {}
        self._holding: Counter[Copy] = Counter()  # For each copy, how many members hold it.
        self._offers: dict[str, m.Offered] = {}
        self._is_write_urgent = self._has_advanced = False
        self._skipped = 0

    @property
    def history(self) -> m.SnapshotHistory:
        return self._history._replace(disk=self._disk.state)

    @property
    def newest(self) -> Copy:
        return self._history.newest.copy

    @property
    def repeated(self) -> list[Command]:
        """The commands to send again with each tick."""
        commit = self._commit if self.newest or self._floor else None
        return list(filter(None, (self._history.resume, self._disk.state.prune, commit)))

    @property
    def status(self) -> m.SnapshotStatus:
        history, disk = self._history, self._disk.state
        is_safe = history.newest.is_in_source or disk.newest == self.newest
        return m.SnapshotStatus(
            step=self.newest.step,
            step_on_disk=disk.newest.step,
            folder="" if history.newest.is_in_source else disk.folder,
            is_own_folder=disk.is_own_folder,
            problem="" if is_safe else disk.problem,
            skipped=history.skipped + self._skipped,
            why_skipped=history.why_skipped,
        )

    @property
    def _commit(self) -> m.Commit:
        disk = self._disk.state
        return m.Commit(self._history.origin, self.newest, self._floor, disk.newest, disk.write)

    # Attempts

    def begin(self, members: Sequence[str], wall_time: float) -> m.Baseline:
        self._reset(members)
        origin = max(int(wall_time * 1000), self._history.origin + 1)
        lineage = Lineage(unloaded_since=origin)  # Replaced if the ranks call load().
        self._update(job=self._history.job or origin, origin=origin, lineage=lineage, resume=None)
        self._disk.state = self._disk.state._replace(tried=NO_COPY)
        self._is_running, self._sent = True, self._commit
        return m.Baseline(self._history.job, lineage, self._sent)

    def close(self, has_succeeded: bool, signature: str) -> None:
        """End an attempt. `signature` is that of its failure, or empty if a node was to blame."""
        history = self._history
        if has_succeeded and self._floor > self.newest and not self._skipped:
            self._note_skipped(1, say.STEPS_DIFFER)
        self._update(
            furthest=self._floor.step if self._floor else max(history.furthest, self.newest.step),
            skipped=history.skipped + self._skipped,
            resume=None,
        )
        self._is_running, self._skipped = False, 0
        if not has_succeeded:
            has_loaded = history.resume and history.resume.action == "use"
            state, newest = rollback.after_attempt(
                history.rollback,
                history.newest,
                self._has_advanced,
                signature if has_loaded else "",
            )
            self._update(rollback=state, newest=newest)
            if (
                newest != history.newest
            ):  # A return to the state before a rollback, which is on disk.
                self._disk.state = self._disk.state._replace(newest=newest.copy)

    def forget(self, agent: str) -> None:
        self._disk.forget(agent)

    # Saving

    def on_saved(self, agent: str, saved: m.Saved, now: float) -> None:
        if before := self._reports.get(agent):
            self._holding -= Counter([before.held])
        self._reports[agent] = saved
        self._holding[saved.held] += 1
        self._has_folder |= saved.has_folder
        if saved.held >= self._floor and self._holding[saved.held] == len(self._members):
            self._complete(saved.held, now)
        self._complete(saved.complete, now)
        if saved.begun.origin == self._history.origin:
            self._floor = max(self._floor, saved.begun)
        if saved.skipped > self._skipped:
            self._note_skipped(saved.skipped, saved.why_skipped)
        if saved.urgency > self._urgency:
            self._urgency, self._is_write_urgent = saved.urgency, True

    def _complete(self, copy: Copy, now: float) -> None:
        history, before = self._history, self.newest
        if copy.origin != history.origin or copy <= before:
            return
        if before and history.lineage.unloaded_since == copy.origin != before.origin:
            # The script has not loaded the state before this one, which is about to be overwritten.
            if self._has_folder and self._is_unwritten() and not self._disk.state.write:
                self._write(now, is_urgent=False)
            if copy.step <= before.step:
                self._tell_setback(before.step, copy.step, say.NOT_LOADED)
        self._hold(Snapshot(copy, history.lineage))
        self._has_advanced |= copy.step > before.step

    def _hold(self, snapshot: Snapshot) -> None:
        nodes = len(self._members) if snapshot.copy.world else 0
        self._update(newest=snapshot, holders=self._members, needs_holders=False, nodes=nodes)
        self._membership.required_nodes = nodes

    def _note_skipped(self, count: int, why: str) -> None:
        self._skipped = count
        if not self._history.why_skipped:
            self._update(why_skipped=why)
            self.outbox.append(Alert("saves_skipped", f"saves are being skipped: {why}"))

    # Writing

    def on_written(self, agent: str, written: m.Written) -> None:
        self._disk.on_written(agent, written)

    def advance(self, now: float) -> None:
        """Call it after each event."""
        history = self._history
        has_returned = history.newest == history.rollback.left
        self.must_save |= self._disk.advance(history.origin if has_returned else 0, now)
        disk = self._disk.state
        if self._is_running and not disk.write:
            is_new = self.newest.origin == history.origin
            is_due = is_new and now >= disk.due and (self._has_folder or self._urgency)
            if self._is_unwritten() and (self._is_write_urgent or is_due):
                self._write(now, is_urgent=bool(self._urgency))
            if (
                self._is_write_urgent
            ):  # The script may save once more on the signal. Write that too.
                self._disk.state, self._is_write_urgent = self._disk.state._replace(due=now), False
        if self._commit != self._sent:
            self._sent = self._commit
            self.outbox.append(self._sent)

    def write_newest(self, now: float) -> bool:
        """Between attempts, order a write of the newest state, unless one has been tried. Returns
        True once no write is under way. For a step that is on disk, the write only checks that.
        """
        is_ours = self.newest and not self._history.newest.is_in_source
        if is_ours and not self._disk.state.write and self._disk.state.tried != self.newest:
            self._disk.state = self._disk.state._replace(tried=self.newest)
            self._write(now, is_urgent=True)
            self.advance(now)
        return not self._disk.state.write

    def needs_no_write_after_success(self) -> bool:
        """A job in the foreground that has not needed a folder so far leaves none behind."""
        return not (self._has_folder or self._disk.state.serial)

    def must_write_before(self, members: Collection[str]) -> bool:
        """Whether an attempt with these members would put the newest state out of reach."""
        history = self._history
        return self._is_out_of_reach(members) or (
            rollback.step_to_go_below(history.rollback, history.newest) is not None
        )

    def holders_to_keep(self, members: Collection[str]) -> Sequence[str]:
        """The nodes that hold the state, if only they can load it and `members` lacks some."""
        needs_holders = self._history.needs_holders or bool(self.status.problem)
        is_needed = needs_holders and self._is_out_of_reach(members)
        holders = self._history.holders
        return holders if is_needed and self._membership.can_use(holders) else ()

    def _is_out_of_reach(self, members: Collection[str]) -> bool:
        live = set(filter(self._membership.is_live, self._history.holders if self.newest else ()))
        if self.newest.world:
            return not live.issubset(members)
        return bool(live) and live.isdisjoint(members)

    def _is_unwritten(self) -> bool:
        newest = self._history.newest
        return (
            bool(newest.copy) and not newest.is_in_source and self._disk.state.newest != newest.copy
        )

    def _write(self, now: float, is_urgent: bool) -> None:
        self._disk.state = self._disk.state._replace(due=now + self._interval)
        self._disk.start(self.newest, self._history.holders, is_urgent)
        self.must_save = True

    # Loading

    def on_offered(self, agent: str, offered: m.Offered) -> str:
        """Returns why the attempt must give way to one with other nodes, if it must."""
        last = self._history.resume
        if last and offered.turn <= last.turn:
            return ""
        self._offers[agent] = offered
        if len(self._offers) < len(self._members):
            return ""
        offers, self._offers = list(self._offers.values()), {}
        self._has_folder |= bool(offered.folder)
        choice, is_rollback = self._choose(offers)
        if not is_rollback and (why := self._ask_for_other_nodes(choice)):
            return why
        resume = m.Resume(offered.turn, choice.action, choice.snapshot, choice.sender)
        if problem := say.why_refused(choice, offers, self.newest, self._disk.state.newest):
            resume = resume._replace(action="refuse", problem=problem)
        elif choice.action == "use":
            resume = self._use(resume, choice, offers, is_rollback)
        elif choice.action == "read" or (last and last.action == "read"):
            resume = resume._replace(whence="disk")
        else:
            resume = resume._replace(whence=f"rank {choice.sender}")
        self._update(resume=resume)
        self.outbox.append(resume)
        self.must_save = True
        return ""

    def _choose(self, offers: Sequence[m.Offered]) -> tuple[Choice, bool]:
        """The snapshot to load, and whether it is an older one because the newest keeps failing."""
        history = self._history
        snapshots = candidates(offers, history.newest)
        below = rollback.step_to_go_below(history.rollback, history.newest)
        if below is not None and not self._is_unwritten():  # A rollback must not lose the newest.
            older = choose(offers, (each for each in snapshots if each.copy.step < below))
            if older.snapshot.copy and older.action in ("use", "read", "fetch"):
                return older, True
        return choose(offers, snapshots), False

    def _ask_for_other_nodes(self, choice: Choice) -> str:
        """Why the job must restart on other nodes to load its state; empty if it need not."""
        history, membership, copy = self._history, self._membership, choice.snapshot.copy
        is_missing = copy != self.newest and self._is_out_of_reach(self._members)
        if is_missing and not history.needs_holders and membership.can_use(history.holders):
            self._update(needs_holders=True)
            return say.needs_holders(self.newest)
        nodes = membership.nodes_for(copy.world) if choice.action == "other_world" else 0
        if nodes not in (0, len(self._members)):
            self._update(nodes=nodes)
            membership.required_nodes = nodes
            return say.needs_nodes(copy, nodes)
        return ""

    def _use(
        self, resume: m.Resume, choice: Choice, offers: Sequence[m.Offered], is_rollback: bool
    ) -> m.Resume:
        history, loaded = self._history, choice.snapshot
        steps = [step for offer in offers for step in offer.on_disk if not step.is_in_source]
        origins = {origin for offer in offers for origin in offer.origins}
        origins |= {copy.origin for offer in offers for copy in offer.in_memory}
        if is_rollback:
            state = rollback.after_going_back(history.rollback, history.newest, loaded.copy.step)
            self._update(rollback=state)
            why = say.keeps_failing(history.rollback.failures, self.newest, self._disk.state.folder)
            self._tell_setback(self.newest.step, loaded.copy.step, why)
        elif choice.passed_over:
            newest, why = choice.passed_over[0]
            self._tell_setback(newest.step, loaded.copy.step, why)

        if not loaded.copy and history.newest.copy:  # All is lost, but it is the same run.
            loaded = Snapshot(lineage=history.newest.lineage._replace(ancestors=()))
        known = (loaded.copy.origin, *origins, *(step.used_by for step in steps))
        # Origins are times, and earlier jobs' clocks may have been ahead.
        origin = max(history.origin, *known) + 1
        self._update(origin=origin, lineage=lineage_after(loaded, origins))
        self._hold(loaded)
        self._floor = NO_COPY
        self._note_what_is_on_disk(offers)

        last = history.resume
        was_brought = last and last.action in ("read", "fetch") and last.snapshot == loaded
        lost = max(history.furthest - max(loaded.copy.step, 0), 0)
        return resume._replace(
            baseline=m.Baseline(history.job, self._history.lineage, self._commit),
            whence=last.whence if last and was_brought else "memory",
            lost=lost if history.furthest >= 0 else None,
            passed_over=tuple(say.passed_over(*each) for each in choice.passed_over[1:]),
        )

    def _note_what_is_on_disk(self, offers: Sequence[m.Offered]) -> None:
        stored = {step.copy for o in offers for step in o.on_disk if step.was_whole}
        stored -= {step.copy for o in offers for step in o.on_disk if step.problem}
        lineage = candidates(offers, self._history.newest) if self.newest else []
        found = (each.copy for each in lineage if each.copy in stored and not each.is_in_source)
        disk = self._disk.state
        folder = disk.folder or offers[0].folder
        self._disk.state = disk._replace(newest=next(found, NO_COPY), folder=folder)

    def _tell_setback(self, from_step: int, to_step: int, why: str) -> None:
        event = "rollback" if to_step >= 0 else "state_lost"
        text = say.setback(from_step, to_step, why)
        self.outbox.append(Alert(event, text, from_step=from_step, to_step=max(to_step, 0)))

    def _update(self, **fields: object) -> None:
        self._history = self._history._replace(**fields)  # type: ignore[arg-type]
