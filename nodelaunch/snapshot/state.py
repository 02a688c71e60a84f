"""`snapshot.State`: a script's objects, saved as often as fits and restored in place."""

from __future__ import annotations

import functools
import operator
import time

import torch

from nodelaunch.control.snapshotmessages import Begin, FirstStep, Pace, Restored
from nodelaunch.snapshot.buffer import Buffer
from nodelaunch.snapshot.client import Client
from nodelaunch.snapshot.connecting import checked_step, connect
from nodelaunch.snapshot.finite import find_nonfinite
from nodelaunch.snapshot.gpu import present_gpu
from nodelaunch.snapshot.layout import Packed
from nodelaunch.snapshot.loading import Loaded, Loader
from nodelaunch.snapshot.objects import Objects
from nodelaunch.snapshot.pieces import MARK, VERSION, Path
from nodelaunch.snapshot.restoring import Restoration
from nodelaunch.snapshot.shares import Shares, signature
from nodelaunch.snapshot.signals import DeferredSignals


class State:
    """Takes modules, optimizers, anything with state_dict() and load_state_dict(), tensors, random
    generators, dicts of values, and lists or dicts of any of those. The global generators of
    Python, numpy and torch are added. Every rank makes one, and calls it with the same steps.
    """

    def __init__(self, **objects: object) -> None:
        self._objects = Objects(objects)
        self._unchecked: set[Path] = set()  # Weights that are infinite on purpose.
        self._shares: Shares | None = None
        self._signature: object = None
        self._due = 0  # The first step at which the next regular save is made.
        self._last_save: tuple[int, float] | None = None  # Its step, and when it ended.

    @torch.inference_mode(False)
    def restore(self, newer_than: int = 0, *, weights_only: bool = True) -> int:
        """Put the newest snapshot into the objects, and return its step. If there is none that is
        newer than that step, leave them alone and return 0. A rollback overrules that step.

        What comes from disk is unpickled as by `torch.load`, with this `weights_only`.
        """
        newer_than = operator.index(newer_than)
        if not (client := connect()):
            return 0
        if not (loaded := Loader(client).load(weights_only, True, True, newer_than)):
            return 0
        if copy := loaded.resume.snapshot.copy:
            self._restore_from(client, loaded, weights_only)
        else:
            self._unchecked = self._objects.nonfinite_weights()
        self._go_on_from(client, loaded)
        client.tell(Restored(client.local_rank))
        return max(copy.step, 0)

    def _restore_from(self, client: Client, loaded: Loaded, weights_only: bool) -> None:
        self._unchecked = Restoration(client, self._objects, loaded, weights_only).run()

    def _go_on_from(self, client: Client, loaded: Loaded) -> None:
        assert loaded.resume.baseline
        self._signature = self._last_save = None
        self._follow(loaded.resume.baseline.commit.pace, loaded.resume.snapshot.copy.step)
        _deferred_signals(client)

    def save(self, step: int, force: bool = False) -> bool:
        """Call it after every step. It saves as often as fits --snapshot_overhead, when the job is
        warned or stopped, and with `force`. Returns whether it has, which is the same on all ranks.
        """
        step = checked_step(step)
        if not (client := connect()):
            return False
        if client.flags.step(client.local_rank) < 0:
            client.tell(FirstStep(client.local_rank, step))
        client.flags.set_step(client.local_rank, step)
        _deferred_signals(client).check()
        is_due = force or step >= self._due
        if not (is_due or client.flags.wants_extra_save):
            return False
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            # The step's own kernels would otherwise count as the cost of the save.
            torch.cuda.current_stream(present_gpu()).synchronize()
        begin = Begin(client.local_rank, step, False, is_paced=True, is_extra=not is_due)
        grant = client.save(begin, self._pack, _find_spoilt, self._step_time(step))
        if not grant.is_declined:
            self._follow(grant.pace, step)
            self._last_save = step, time.monotonic()
        return grant.must_fill

    def _follow(self, pace: Pace | None, step: int) -> None:
        self._due = pace.next_after(step) if pace else step + 1

    def _step_time(self, step: int) -> float:
        if not self._last_save or step <= self._last_save[0]:
            return 0
        last_step, saved_at = self._last_save
        return (time.monotonic() - saved_at) / (step - last_step)

    def _pack(self) -> Packed | None:
        objects = self._objects
        values, tensors = objects.take_apart()
        if (now := signature(tensors)) != self._signature or not self._shares:
            self._shares, self._signature = Shares(objects, tensors, self._unchecked), now
        shares = self._shares
        saved = {MARK: VERSION, "kinds": objects.kinds, "values": values, "pieces": shares.as_json}
        packed = Packed(saved, False, shares.select(tensors), shares.forms)
        packed.weights = shares.weights
        return packed


def _find_spoilt(buffer: Buffer, weights: dict[int, str]) -> str:
    return next((weights[number] for number in find_nonfinite(buffer, weights)), "")


@functools.cache
def _deferred_signals(client: Client) -> DeferredSignals:
    return DeferredSignals(client.flags, client.local_rank)
