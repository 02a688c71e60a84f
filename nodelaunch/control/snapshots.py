"""The coordinator's view of the job's snapshots: which is complete, which nodes hold it, when it
goes to disk and to partners, and what each load gets.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from nodelaunch.control import rollback
from nodelaunch.control import snapshotmessages as m
from nodelaunch.control import snapshottexts as say
from nodelaunch.control.choosing import choose
from nodelaunch.control.commands import Alert, Command
from nodelaunch.control.diskwrites import DiskWrites
from nodelaunch.control.lineage import (
    candidates,
    copies_in_memory,
    is_ancestor,
    lineage_after,
    on_other_branches,
)
from nodelaunch.control.membership import Membership
from nodelaunch.control.news import HeldStep, HeldSteps
from nodelaunch.control.pacing import Pacer
from nodelaunch.control.replication import Replication
from nodelaunch.control.snapshotmessages import NO_COPY, Choice, Copy, Lineage, Snapshot
from nodelaunch.spec.flags import Spec


class SnapshotTracker:
    """It lasts for the job, and leaves its commands in `outbox`. A successor rebuilds it from the
    last `history` and the agents' latest reports.
    """

    def __init__(
        self,
        history: m.SnapshotHistory,
        members: Sequence[str],
        membership: Membership,
        spec: Spec,
        term: int,
    ) -> None:
        self.outbox: list[Command] = []
        # True when the history has changed in a way that a successor could not learn from reports.
        self.must_save = False
        self._history, self._membership, self._spec = history, membership, spec
        self._pacer = Pacer(spec.snapshot_overhead, term)
        self._replication = Replication(spec.snapshot_replicas, term, self.outbox.append)
        self._sizes: dict[Copy, tuple[int, float]] = {}  # Of recent copies, with their times.
        self._disk = DiskWrites(history.disk, membership, self.outbox.append)
        self._disk.resume(history.holders)
        self._reset(members)
        # After --fail_on the job needs steps from well before the fault, which only a disk has.
        self._has_folder = bool(spec.fail_on and spec.restarts)
        self._is_running = bool(members)
        self._sent = self._commit
        membership.required_nodes = history.nodes

    def _reset(self, members: Sequence[str]) -> None:
        self._members, self._floor, self._urgency = tuple(members), NO_COPY, 0
        self._reports: dict[str, m.Saved] = {}
        self._holding: Counter[Copy] = Counter()  # For each copy, how many members hold it.
        self._offers: dict[str, m.Offered] = {}
        self._is_write_urgent = self._has_advanced = False
        self._skipped, self._reached, self._nonfinite = 0, -1, -1
        self._is_paced = self._is_stopping = False
        self._handed_over = NO_COPY  # The copy whose replicas a planned stop waits for.
        self._pacer.begin_attempt()
        self._replication.begin_attempt(self._members)

    @property
    def history(self) -> m.SnapshotHistory:
        return self._history._replace(disk=self._disk.state)

    @property
    def folder(self) -> str:
        return self._disk.state.folder

    @property
    def loaded_step(self) -> int | None:
        """What this attempt has started from: -1 for nothing, and None while that is open."""
        if (resume := self._history.resume) and resume.action == "use":
            return resume.snapshot.copy.step
        return -1 if self._floor else None

    def held_steps(self, now: float) -> HeldSteps:
        """For `nodelaunch snapshots`. An older copy is left out, as the next save overwrites it."""
        protected, steps = self._replication.protected, []
        for copy in sorted({self.newest, protected} - {NO_COPY}):
            size, saved_at = self._sizes.get(copy, (None, None))
            age = None if saved_at is None else now - saved_at
            steps.append(HeldStep(copy, size, age, copy == protected))
        return HeldSteps(self._disk.state.folder, tuple(steps))

    @property
    def newest(self) -> Copy:
        return self._history.newest.copy

    @property
    def repeated(self) -> list[Command]:
        """The commands to send again with each tick."""
        commit = self._commit if self.newest or self._floor or self._is_paced else None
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
        return m.Commit(
            self._history.origin,
            self.newest,
            self._floor,
            disk.newest,
            disk.write,
            self._replication.order,
            self._pacer.pace,
            self._pacer.extra,
        )

    # Attempts

    def begin(self, members: Sequence[str], wall_time: float) -> m.Baseline:
        self._reset(members)
        origin = max(int(wall_time * 1000), self._history.origin + 1)
        lineage = Lineage(unloaded_since=origin)  # Replaced if the ranks call load().
        self._update(job=self._history.job or origin, origin=origin, lineage=lineage, resume=None)
        # The last write is no news any more, and a spare would tell of it again.
        prune = self._disk.state.prune
        self._disk.state = self._disk.state._replace(
            tried=NO_COPY, prune=prune and prune._replace(folder="")
        )
        self._is_running, self._sent = True, self._commit
        return m.Baseline(self._history.job, lineage, self._sent, self._history.rollback.requested)

    def close(self, has_succeeded: bool, signature: str, is_bad_output: bool = False) -> None:
        """End an attempt. `signature` is that of its failure, or empty if a node was to blame."""
        history = self._history
        if has_succeeded and self._floor > self.newest and not self._skipped:
            self._note_skipped(1, say.STEPS_DIFFER)
        furthest = self._floor.step if self._floor else max(history.furthest, self.newest.step)
        furthest = max(furthest, self._reached)
        self._update(furthest=furthest, skipped=history.skipped + self._skipped, resume=None)
        self._is_running, self._skipped = False, 0
        if survivor := self._replication.end_attempt(self._membership.is_live):
            self._update(protected=survivor)
        if is_bad_output and self.newest:
            has_seen_nan = self._nonfinite > self.newest.step
            state = rollback.after_bad_output(
                history.rollback, history.newest, furthest, has_seen_nan
            )
            self._update(rollback=state)
        elif not has_succeeded:
            has_loaded = history.resume and history.resume.action == "use"
            state, newest = rollback.after_attempt(
                history.rollback,
                history.newest,
                self._has_advanced,
                signature if has_loaded else "",
            )
            self._update(rollback=state, newest=newest)
            # A return to the state before a rollback, which is on disk.
            if newest != history.newest:
                self._disk.state = self._disk.state._replace(newest=newest.copy)

    def forget(self, agent: str) -> None:
        self._disk.forget(agent)

    def go_back_to(self, step: int) -> None:
        """At the next load, on the owner's request."""
        self._update(rollback=self._history.rollback._replace(requested=step))
        self.must_save = True

    def must_delay_stop(self, is_planned: bool, is_handover: bool, now: float) -> bool:
        """The attempt is stopping. If that `is_planned`, its ranks are healthy and can save once
        more. In a handover a node is about to leave the job, so its replicas should be current.
        """
        is_new, self._is_stopping = not self._is_stopping, True
        if not is_planned or self._history.rollback.requested >= 0:
            self._pacer.give_up_extra(now)
            return False
        if is_new and self._is_paced:
            self._pacer.ask_for_extra()
        if self._pacer.extra:
            return True
        self._handed_over = self._handed_over or self.newest
        return is_handover and self._replication.is_behind(self._handed_over)

    # Saving

    def on_saved(self, agent: str, saved: m.Saved, now: float) -> None:
        if before := self._reports.get(agent):
            self._holding -= Counter([before.held])
        self._reports[agent] = saved
        self._holding[saved.held] += 1
        self._has_folder |= saved.has_folder
        self._is_paced |= saved.is_paced
        self._reached = max(self._reached, saved.reached)
        self._nonfinite = max(self._nonfinite, saved.nonfinite)
        self._pacer.on_saved(agent, saved, len(self._members))
        if saved.held >= self._floor and self._holding[saved.held] == len(self._members):
            self._complete(saved.held, now)
        self._complete(saved.complete, now)
        if saved.begun.origin == self._history.origin:
            self._floor = max(self._floor, saved.begun)
        if saved.skipped > self._skipped:
            self._note_skipped(saved.skipped, saved.why_skipped)
            self._pacer.give_up_extra(now)
        if saved.urgency > self._urgency:
            self._urgency, self._is_write_urgent = saved.urgency, True
            if self._is_paced and not self._is_stopping:
                self._pacer.ask_for_extra()

    def on_replicated(self, agent: str, replicated: m.Replicated, now: float) -> None:
        self._replication.on_replicated(agent, self._membership.host(agent), replicated, now)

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
        self._hold(Snapshot(copy, history.lineage), is_resharded=False)
        self._has_advanced |= copy.step > before.step
        reports = [report for report in self._reports.values() if report.held == copy]
        if self._is_paced:
            self._pacer.on_complete(copy.step, reports, now)
        sizes = [report.cost.size for report in reports]
        wanted = (history.protected, self._replication.order and self._replication.order.sending)
        self._sizes = {each: known for each, known in self._sizes.items() if each in wanted}
        if sizes:
            self._sizes[copy] = (sum(sizes) if copy.world else sizes[0]), now

    def _hold(self, snapshot: Snapshot, is_resharded: bool) -> None:
        fits_any = self._is_paced and self._history.can_reshard
        nodes = len(self._members) if snapshot.copy.world and not fits_any else 0
        self._update(is_resharded=is_resharded)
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
        is_older = history.rollback.is_final and self.newest.origin != history.origin
        used_by = history.origin if is_older or history.newest == history.rollback.left else 0
        is_training = self._is_running and not self._is_stopping
        may_delete = is_training or not rollback.is_due(history.rollback, history.newest)
        self.must_save |= self._disk.advance(used_by, may_delete, now)
        if self._is_running:
            self._advance_replicas(now)
        if is_training:
            self._pacer.advance(now)
        disk = self._disk.state
        if self._is_running and not disk.write:
            is_new = self.newest.origin == history.origin
            is_due = is_new and now >= disk.due and (self._has_folder or self._urgency)
            if self._is_unwritten() and (self._is_write_urgent or is_due):
                self._write(now, is_urgent=bool(self._urgency))
            if self._is_write_urgent:  # If the script saves again on the signal, write that too.
                self._disk.state, self._is_write_urgent = self._disk.state._replace(due=now), False
        if self._commit != self._sent:
            self._sent = self._commit
            self.outbox.append(self._sent)

    def _advance_replicas(self, now: float) -> None:
        history, replication = self._history, self._replication
        # Until the ranks have loaded or saved, the newest state may not be where they are.
        is_held = self.loaded_step is not None and history.holders == self._members
        is_in_use = self.newest.origin == history.origin or self.loaded_step == self.newest.step
        has_shards = is_held and is_in_use and self.newest.world and not history.is_resharded
        newest = history.newest if has_shards else Snapshot()
        may_start = not replication.order and bool(has_shards or self._is_paced)
        is_needed = may_start and self._membership.may_outlive_a_node()
        replication.advance(newest, is_needed, not self._is_stopping, now)
        if replication.protected and replication.protected != history.protected:
            self._update(protected=replication.protected)

    def write_newest(self, now: float) -> bool:
        """Between attempts, order a write of the newest state, unless one has been tried. Returns
        True once no write is under way. For a step that is on disk, the write only checks that.
        """
        is_ours = self.newest and not self._history.newest.is_in_source
        while is_ours and not self._disk.state.write and self._disk.state.tried != self.newest:
            disk, protected = self._disk.state, self._history.protected
            # A lost node has taken shards of the newest with it, but those of this copy live on.
            needs_rescue = disk.newest < protected != disk.tried and self._has_lost_a_holder()
            copy = protected if needs_rescue else self.newest
            self._disk.state = disk._replace(tried=copy)
            self._write(now, is_urgent=True, copy=copy)
            self.advance(now)
        return not self._disk.state.write

    def _has_lost_a_holder(self) -> bool:
        return not all(map(self._membership.is_live, self._history.holders))

    def needs_no_write_after_success(self) -> bool:
        """A job in the foreground that has not needed a folder so far leaves none behind."""
        return not (self._has_folder or self._disk.state.serial)

    def must_write_before(self, members: Collection[str]) -> bool:
        """Whether an attempt with these members would put the newest state out of reach."""
        history = self._history
        return self._is_out_of_reach(members) or rollback.is_due(history.rollback, history.newest)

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

    def _write(self, now: float, is_urgent: bool, copy: Copy = NO_COPY) -> None:
        copy, history = copy or self.newest, self._history
        with_guests = bool(copy.world) and (history.is_resharded or self._has_lost_a_holder())
        self._disk.state = self._disk.state._replace(due=now + self._spec.snapshot_interval)
        self._disk.start(copy, history.holders, is_urgent, with_guests)
        self.must_save = True

    # Loading

    def on_offered(self, agent: str, offered: m.Offered, now: float) -> str:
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
        port = max(offer.store_port for offer in offers)
        resume = m.Resume(offered.turn, *choice[:4], store_port=port)
        if problem := say.why_refused(choice, offers, self.newest, self._disk.state.newest):
            resume = resume._replace(action="refuse", problem=problem)
        elif choice.action == "use":
            resume = self._use(resume, choice, offers, is_rollback, now)
        elif choice.action == "read" or (last and last.action == "read"):
            resume = resume._replace(whence="disk")
        else:
            resume = resume._replace(
                whence="a partner" if choice.senders else f"rank {choice.sender}"
            )
        self._update(resume=resume)
        self.outbox.append(resume)
        self.must_save = True
        return ""

    def _choose(self, offers: Sequence[m.Offered]) -> tuple[Choice, bool]:
        """The snapshot to load, and whether a rollback has chosen it."""
        history, floor = self._history, max(offer.newer_than for offer in offers)
        everything = candidates(offers, history.newest)
        snapshots = [each for each in everything if each.copy.step > floor]
        # A rollback must not lose the newest, unless --fail_on has shown that to be suspect.
        may_leave = not self._is_unwritten() or history.rollback.fault.below >= 0
        if rollback.is_due(history.rollback, history.newest) and may_leave:
            others = on_other_branches(offers) if history.rollback.requested >= 0 else []
            usable = everything if rollback.overrules(history.rollback, floor) else snapshots
            older = choose(
                offers, rollback.targets(history.rollback, history.newest, usable + others)
            )
            if older.snapshot.copy and older.action not in ("refuse", "other_world"):
                return older, True
        return choose(offers, snapshots), False

    def _ask_for_other_nodes(self, choice: Choice) -> str:
        """Why the job must restart on other nodes to load its state; empty if it need not."""
        history, membership, copy = self._history, self._membership, choice.snapshot.copy
        is_passed_over = any(each == self.newest for each, _ in choice.passed_over)
        is_missing = is_passed_over and self._is_out_of_reach(self._members)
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
        self,
        resume: m.Resume,
        choice: Choice,
        offers: Sequence[m.Offered],
        is_rollback: bool,
        now: float,
    ) -> m.Resume:
        history, loaded = self._history, choice.snapshot
        steps = [step for offer in offers for step in offer.on_disk if not step.is_in_source]
        origins = {origin for offer in offers for origin in offer.origins}
        origins |= {copy.origin for copy in copies_in_memory(offers)}
        own_step = max(offer.newer_than for offer in offers)
        start = loaded.copy.step if loaded.copy else own_step if own_step > 0 else -1
        has_gone_back = is_rollback and loaded.copy != self.newest
        if is_rollback:
            self._tell_rollback(loaded.copy.step)
        elif choice.passed_over:
            newest, why = choice.passed_over[0]
            self._tell_setback(newest.step, start, why)
        state = rollback.after_load(history.rollback, history.newest, start, has_gone_back)
        self._update(rollback=state)

        if not loaded.copy and history.newest.copy:  # All is lost, but it is the same run.
            loaded = Snapshot(lineage=history.newest.lineage._replace(ancestors=()))
        known = (loaded.copy.origin, *origins, *(step.used_by for step in steps))
        # Origins are times, and earlier jobs' clocks may have been ahead.
        origin = max(history.origin, *known) + 1
        self._update(origin=origin, lineage=lineage_after(loaded, origins))
        self._is_paced = all(offer.is_paced for offer in offers)
        self._update(can_reshard=all(offer.can_reshard for offer in offers))
        is_resharded = loaded.copy.world not in (0, offers[0].size)
        self._hold(loaded, is_resharded)
        self._floor, self._reached = NO_COPY, -1
        if not is_ancestor(history.protected, *loaded[:2]) and history.protected != loaded.copy:
            self._update(protected=NO_COPY)
        self._note_what_is_on_disk(offers)
        if (
            has_gone_back and state.is_final
        ):  # A requeue must not return to the state that was left.
            self._disk.state = self._disk.state._replace(due=now)
        if self._is_paced:  # Only shards of the present world can have replicas.
            self._pacer.on_loaded(max(start, 0), now, is_resharded or not loaded.copy)

        last = history.resume
        was_brought = last and last.action in ("read", "fetch") and last.snapshot == loaded
        # What was only in memory between the newest and the protected copy is not worth a line.
        others, on_disk = choice.passed_over[1:], {s.copy for o in offers for s in o.on_disk}
        lost = max(history.furthest - max(start, 0), 0)
        return resume._replace(
            baseline=m.Baseline(history.job, self._history.lineage, self._commit),
            whence=last.whence if last and was_brought else "memory",
            is_rollback=is_rollback,
            lost=lost if history.furthest >= 0 else None,
            passed_over=tuple(say.passed_over(*each) for each in others if each[0] in on_disk),
        )

    def _note_what_is_on_disk(self, offers: Sequence[m.Offered]) -> None:
        stored = {step.copy for o in offers for step in o.on_disk if step.was_whole}
        stored -= {step.copy for o in offers for step in o.on_disk if step.problem}
        lineage = candidates(offers, self._history.newest) if self.newest else []
        found = (each.copy for each in lineage if each.copy in stored and not each.is_in_source)
        disk = self._disk.state
        folder = disk.folder or offers[0].folder
        self._disk.state = disk._replace(newest=next(found, NO_COPY), folder=folder)

    def _tell_rollback(self, to_step: int) -> None:
        history, folder = self._history, self._disk.state.folder
        from_step = self.newest.step
        if history.rollback.requested >= 0:
            why = say.requested(self.newest, folder)
        elif history.rollback.fault.below >= 0:
            from_step = max(from_step, history.furthest)
            why = say.bad_output(self.newest, to_step, "" if self._is_unwritten() else folder)
        else:
            why = say.keeps_failing(history.rollback.failures, self.newest, folder)
        if to_step < from_step:
            self._tell_setback(from_step, to_step, why)

    def _tell_setback(self, from_step: int, to_step: int, why: str) -> None:
        event = "rollback" if to_step >= 0 else "state_lost"
        text = say.setback(from_step, to_step, why)
        self.outbox.append(Alert(event, text, from_step=from_step, to_step=max(to_step, 0)))

    def _update(self, **fields: object) -> None:
        self._history = self._history._replace(**fields)  # type: ignore[arg-type]
