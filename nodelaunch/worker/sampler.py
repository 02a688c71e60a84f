"""Under --hang_timeout or --on_straggler: samples whether a rank works or waits, and where.

It writes the rank's .sample file, which holds the doubles of Sample in control/evidence.py.
"""

from __future__ import annotations

import binascii
import contextlib
import json
import linecache
import os
import random
import struct
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping
from types import FrameType
from typing import Protocol

from .dumpguard import current_frames
from .libraries import is_known

_WAITING_FILES = ("/distributed_c10d.py", "/pipelining/schedules.py")
_INTERVAL = 0.05
_MOST_COST = 0.002  # The share of a core that sampling may take. A large job's dumps are slow.
_STALL = 5.0
_SLICE, _SLICES = 2.0, 7
_REMEMBERED = 10.0  # Seconds for which a rank's places are kept.
_TRANSFER = 0  # Stands for a send or receive, where a line number would be.


class Source(Protocol):
    def read(self, with_entries: bool) -> list[bytes] | None: ...
    def write_out(self, suffix: str) -> bool: ...


class Sampler:
    def __init__(self, records: Source, state_file: str) -> None:
        self._records, self._state_file = records, state_file
        # Intervals are random, or samples could keep hitting one part of a step.
        self._chance = random.Random()
        self._counters, self._share = Counters(), WorkShare()
        self._places = deque[tuple[float, int]]()  # each with when it was seen
        self._finished, self._has_stalled = 0, False
        self._finished_at = self._waiting_since = self._waited_at = 0.0

    def take(self) -> float:
        """Returns the seconds until the next."""
        began, now = time.thread_time(), time.monotonic()
        if (dumps := self._records.read(with_entries=False)) is None:
            # The rank waits for a core, and not for its peers.
            self._share.add(now, is_waiting=False, has_moved=False)
        else:
            self._note(now, *self._counters.read([json.loads(d)["pg_status"] for d in dumps]))
        cost = time.thread_time() - began
        return min(max(_INTERVAL, cost / _MOST_COST), 1) * self._chance.uniform(0.5, 1.5)

    def _note(self, now: float, finished: int, is_in_collective: bool) -> None:
        has_moved = finished != self._finished
        if has_moved:
            self._finished, self._finished_at = finished, now
            if self._has_stalled:
                self._has_stalled = False
                os.unlink(f"{self._state_file}.records")
        if has_moved or is_in_collective != bool(self._waiting_since):
            self._waiting_since = now if is_in_collective else 0
        if is_in_collective and now - self._waiting_since > _STALL and not self._has_stalled:
            self._has_stalled = self._records.write_out("records")
        frame = current_frames().get(threading.main_thread().ident or 0)
        is_waiting = is_in_collective or _is_in_send_or_receive(frame)
        if is_waiting:
            self._waited_at = now
        place = _TRANSFER if is_waiting else _line_of(frame)
        if not is_in_collective:
            self._places.append((now, place))
        while self._places and self._places[0][0] < now - _REMEMBERED:
            self._places.popleft()
        places = Counter(place for _, place in self._places)
        work = self._share.add(now, is_waiting, has_moved)
        lines = [line for line, _ in places.most_common(4) if line != _TRANSFER]
        transfers = places[_TRANSFER] / max(places.total(), 1)
        times = self._finished_at, self._waiting_since
        self._write(finished, *times, work, now, self._waited_at, transfers, *[*lines, 0, 0, 0][:3])

    def _write(self, *sample: float) -> None:
        # Opened each time: no descriptor is left for a closerange() to trip over.
        with contextlib.suppress(OSError):
            fd = os.open(f"{self._state_file}.sample", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(fd, struct.pack(f"{len(sample)}d", *sample))
            finally:
                os.close(fd)


def _is_in_send_or_receive(frame: FrameType | None) -> bool:
    """Gloo does not record them. A wait() with no frame of its own is torch's."""
    if not frame:
        return False
    file = frame.f_code.co_filename
    return file.endswith(_WAITING_FILES) or ".wait(" in linecache.getline(file, frame.f_lineno or 0)


def _line_of(frame: FrameType | None) -> int:
    """A number for the innermost line outside the known libraries, the same on every rank."""
    while frame and frame.f_back and is_known(frame.f_globals.get("__name__")):
        frame = frame.f_back
    place = f"{frame.f_globals.get('__name__')}:{frame.f_lineno}" if frame else ""
    return binascii.crc32(place.encode()) + 1


class Counters:
    """Reads the recorder's numbers for each group's last enqueued, started and completed call.

    NCCL numbers transfers apart from collectives. "Started" is the higher of the two counts, and
    is known only with TORCH_NCCL_ENABLE_TIMING. The other two are those of the latest call.
    """

    def __init__(self) -> None:
        # By group and kind, the highest call known to be complete.
        self._highest: dict[tuple[int, str], int] = {}

    def read(self, backends: list[Mapping[str, Mapping[str, str]]]) -> tuple[int, bool]:
        """A number that changes when a call finishes, and whether the rank waits in one."""
        finished, is_waiting = 0, False
        for backend, groups in enumerate(backends):
            for group, status in groups.items():
                enqueued, started, completed = (
                    int(status[f"last_{stage}_collective"])
                    for stage in ("enqueued", "started", "completed")
                )
                is_pending = enqueued != completed
                known = (self._highest.get((backend, group), -1), completed)
                highest = self._highest[backend, group] = max(*known, -1 if is_pending else started)
                # The GPU is still at work before a call that would have raised "started".
                is_at_work = 0 <= started <= highest < enqueued
                is_waiting |= is_pending and not is_at_work
                finished += max(completed, 0)
        return finished, is_waiting


class WorkShare:
    """The share of its time that a rank spends outside collectives: the median over slices that
    each end with a collective. A checkpoint or an evaluation, however long, falls into one slice.
    """

    def __init__(self) -> None:
        self._slices: deque[float] = deque(maxlen=_SLICES)
        self._began, self._samples, self._working = 0.0, 0, 0
        self._share = -1.0

    def add(self, now: float, is_waiting: bool, has_moved: bool) -> float:
        """Negative until it is known."""
        self._began = self._began or now
        self._samples, self._working = self._samples + 1, self._working + (not is_waiting)
        if has_moved and now - self._began >= _SLICE:
            self._slices.append(self._working / self._samples)
            self._began, self._samples, self._working = now, 0, 0
            if len(self._slices) > _SLICES // 2 + 1:
                self._share = sorted(self._slices)[len(self._slices) // 2]
        return self._share
