"""What the adapters have in common: which call of a trainer a snapshot belongs to, and how a
framework's checkpoint gets into a snapshot and out of it.

A checkpoint has a *common* part, which rank 0 saves and all ranks load, and each rank's *own*. An
adapter may also hand over objects, which are then saved and restored as by `snapshot.State`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from nodelaunch.control.snapshotmessages import Caution, Restored
from nodelaunch.errors import SnapshotError
from nodelaunch.snapshot.adapters import Checkpoint
from nodelaunch.snapshot.auto import ranks
from nodelaunch.snapshot.client import Client
from nodelaunch.snapshot.connecting import connect
from nodelaunch.snapshot.layout import Packed
from nodelaunch.snapshot.loading import Loaded, Loader
from nodelaunch.snapshot.objects import Objects
from nodelaunch.snapshot.restoring import read_checkpoint
from nodelaunch.snapshot.state import State

_CALL, _COMMON, _OWN = "call", "checkpoint", "own"  # The names of the parts in a snapshot.
_LONGEST_CHECKPOINT = 1800.0  # Seconds for which the script's own save counts as progress.
Parts = tuple[dict[str, Any], dict[str, Any]]  # The common part, and the rank's own.


class Call(NamedTuple):
    """The call of a trainer that has saved a snapshot."""

    number: int  # Counted from 1, in the order of the script.
    settings: dict[str, str]  # What tells it from another training in that place, as in a search.
    offset: int  # The snapshot's step is this plus the trainer's, so steps rise from call to call.
    saved_at: float  # On the wall clock.


class Resumable(NamedTuple):
    """A snapshot that the present call can resume from."""

    step: int  # The trainer's.
    saved_at: float
    is_chosen: bool  # By a rollback or --resume_from, so that no newer checkpoint may replace it.


class Trainings(State):
    """All calls of trainers in this process, one after the other."""

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client, self._number = client, 0
        self.is_training = False
        self._loaded: Loaded | None = None  # Until the call that it belongs to has come.
        self._loaded_call: Call | None = None
        self._offset = self._reached = 0
        self._may_save, self._wants_save = True, False
        self._parts: dict[str, object] = {}

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self.is_training, self._number = True, self._number + 1
        try:
            yield
        finally:
            self.is_training = False
            self.hold(lambda: ({}, {}))  # The script may want the model's memory back.

    @property
    def is_first_call(self) -> bool:
        return self._number == 1

    # Resuming

    def find(
        self, settings: Mapping[str, object], can_reshard: bool, weights_only: bool
    ) -> Resumable | None:
        """Call it once in each call of a trainer, when the ranks have their process group."""
        self._settings = ranks.from_rank_0({name: str(value) for name, value in settings.items()})
        if self.is_first_call:
            self._load(can_reshard, weights_only)
        loaded, call = self._loaded, self._loaded_call
        self._may_save, self._offset = not call or self._number >= call.number, 0
        if not (loaded and call):
            return None
        step = loaded.resume.snapshot.copy.step
        if not self._may_save:
            self.warn(
                f"the snapshot of step {step} is of the script's training number {call.number}, so "
                f"number {self._number} runs again first, and is not saved"
            )
            return None
        self._loaded_call, self._reached = None, step
        if difference := self._difference(call, loaded):
            self._pass_over(step, difference, is_of_this_job=loaded.resume.lost is not None)
            return None
        if not (can_reshard or loaded.buffer):
            refuse(
                f"step {step} was saved by another number of ranks, and ZeRO's state fits no other"
            )
        self._offset, resume = call.offset, loaded.resume
        # The next restart must not take a checkpoint from before the rollback for a newer one.
        self._wants_save = is_chosen = resume.is_rollback or resume.snapshot.is_in_source
        return Resumable(step - call.offset, call.saved_at, is_chosen)

    def _load(self, can_reshard: bool, weights_only: bool) -> None:
        self._weights_only = weights_only
        loaded = Loader(self._client).load(weights_only, True, can_reshard, newer_than=0)
        if not loaded:
            return
        self._go_on_from(self._client, loaded)
        if copy := loaded.resume.snapshot.copy:
            self._loaded = loaded
            if not (fields := self._read_common(_CALL)):
                raise SnapshotError(
                    f"the snapshot of step {copy.step} was not saved by --auto_snapshot; run "
                    "without that flag, or start afresh with another --snapshot_dir"
                )
            self._loaded_call = Call(**fields)

    def _difference(self, call: Call, loaded: Loaded) -> str:
        if not loaded.buffer:  # A script may well derive its settings from the number of ranks.
            return ""
        names = (name for name in self._settings if name in call.settings)
        name = next((name for name in names if call.settings[name] != self._settings[name]), "")
        return name and f"{name} {call.settings[name]}, and this one has {self._settings[name]}"

    def _pass_over(self, step: int, difference: str, is_of_this_job: bool) -> None:
        """In a restart, a search has drawn another trial. In a new job, it may be a mistake."""
        other = f"the snapshot of step {step} is of a training with {difference}"
        if not is_of_this_job:
            raise SnapshotError(f"{other}; run it as before, or give it another --snapshot_dir")
        self.warn(f"{other}, so it starts afresh")

    def prefers(self, checkpoint: str, step: int, written_at: float, found: Resumable) -> bool:
        """Whether the script's own checkpoint is newer than the snapshot. One of a later step that
        was written earlier is from before a rollback, or from another run.
        """
        if is_newer := step > found.step and written_at > found.saved_at:
            self.warn(
                f"{checkpoint} is newer than that snapshot, so step {step} is resumed from it"
            )
        return is_newer

    def read(self) -> Parts:
        """Of the snapshot that `find` has returned. In another world, no part is the rank's own."""
        assert self._loaded
        buffer = self._loaded.buffer
        own = read_checkpoint(buffer, _OWN, self._weights_only) if buffer else {}
        return self._read_common(_COMMON), own

    def _read_common(self, name: str) -> Any:
        assert self._loaded
        resume, buffer = self._loaded
        rank, value = self._client.rank, None
        if buffer and rank == 0:
            value = read_checkpoint(buffer, name, self._weights_only)
        elif (0, rank) in resume.senders:
            with contextlib.closing(self._client.borrow(resume.snapshot.copy, 0)) as shard:
                value = read_checkpoint(shard, name, self._weights_only)
        return ranks.share(value)

    def hold(self, dump: Callable[[], Parts], **objects: object) -> None:
        """What the present call saves. `dump` runs on all ranks, and may use collectives."""
        parts = {
            name: Checkpoint(name, functools.partial(self._parts.get, name))
            for name in (_CALL, _COMMON, _OWN)
        }
        self._dump, self._objects = dump, Objects({**objects, **parts})
        self._shares, self._unchecked = None, set()

    def restore_objects(self) -> None:
        """Those that were given to `hold`, from the snapshot that `find` has returned."""
        assert self._loaded
        self._restore_from(self._client, self._loaded, self._weights_only)

    # Training

    def begin(self, step: int, is_resumed: bool) -> None:
        """The trainer is about to go on from that step of its own."""
        if not is_resumed:
            self._unchecked = self._objects.nonfinite_weights()
        if self._may_save:
            self._offset = max(self._offset, self._reached - step)
        self._last_step = step
        self._client.tell(Restored(self._client.local_rank))

    def after_step(self, step: int, is_last: bool = False) -> None:
        """Call it where a resumed trainer would go on exactly as this one will."""
        if not self._may_save:
            self.note_progress()
        elif step > self._last_step or (is_last and self._offset + step > 0):
            force, self._wants_save = is_last or self._wants_save, False
            self._last_step, self._reached, self._is_last = step, self._offset + step, is_last
            self.save(self._reached, force)

    def _pack(self) -> Packed | None:
        # A rank that is refused its save goes on training, and would never join our collectives.
        if not ranks.all_come_to(f"{self._number}/{self._reached}/{self._is_last}"):
            return None
        try:
            common, self._parts[_OWN] = self._dump()
            if self._client.rank == 0:
                call = Call(self._number, self._settings, self._offset, time.time())
                self._parts |= {_CALL: call._asdict(), _COMMON: common}
            return super()._pack()
        finally:
            self._parts.clear()

    @contextlib.contextmanager
    def own_checkpoint(self) -> Iterator[None]:
        """Around the script's own save. A snapshot follows it, as that resumes faster."""
        self._wants_save = True
        self.note_progress(_LONGEST_CHECKPOINT)
        try:
            yield
        finally:
            self._client.flags.set_busy_until(self._client.local_rank, time.monotonic())

    def note_progress(self, seconds: float = 0.0) -> None:
        flags, local_rank = self._client.flags, self._client.local_rank
        until = max(time.monotonic() + seconds, flags.busy_until(local_rank))
        flags.set_busy_until(local_rank, until)

    def should_defer_sigterm(self) -> bool:
        """For a framework's own handler, which would end the training before its last save."""
        return self._client.flags.defer_sigterm(self._client.local_rank)

    def warn(self, text: str) -> None:
        if self._client.rank == 0:
            self._client.tell(Caution(text))


@functools.cache
def trainings() -> Trainings | None:
    """None if the script was not started by nodelaunch."""
    client = connect()
    return Trainings(client) if client else None


def note_progress() -> None:
    if trainings.cache_info().currsize and (begun := trainings()):
        begun.note_progress()


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """For a framework that insists on files. It goes with the launcher's state folder at last."""
    folder = f"{os.environ['NODELAUNCH_RANK_STATE']}.checkpoint"
    shutil.rmtree(folder, ignore_errors=True)
    os.mkdir(folder, 0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def refuse(why: str) -> NoReturn:
    raise SnapshotError(
        f"--auto_snapshot cannot serve this training: {why}. Run it without that flag; "
        "snapshot.State gives any loop snapshots"
    )


def check_version(name: str, version: str, oldest: str, below: str) -> None:
    if not oldest <= torch.torch_version.TorchVersion(version) < below:
        refuse(f"it has {name} {version}, and needs {oldest} or later, but below {below}")


def check_world(size: int) -> None:
    if size != (started := int(os.environ["WORLD_SIZE"])):
        refuse(f"the trainer's world size is {size}, and the launcher's {started}")
