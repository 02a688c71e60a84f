"""Gives the agent a rank's records of collectives, when it asks. diagnose/flightrecorder.py reads:

    .ask      a FIFO, on which our one thread sleeps
    .answer   the records, after a write to that
    .records  the same during a stall, if they are sampled: NCCL's watchdog aborts waiting ranks
    .final    the same, at an exit by an exception, or at any exit if they are sampled

Each name follows that of the rank's state file. It imports only what torch has, since the
script's folder is on the path by now, and may hold a statistics.py.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import json
import os
import select
import sys
import time
from typing import Any

from .dumpguard import wait_until_clear

_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_TRIES = 100  # How often to try for a moment at which the recorder is safe to read.


class Records:
    def __init__(self, c10d: Any, state_file: str) -> None:
        native = c10d.torch._C._distributed_c10d
        self._dumps = [getattr(native, name) for name in _DUMPS if hasattr(native, name)]
        self._c10d, self._state_file = c10d, state_file
        self._pid, self._lock = 0, _thread.allocate_lock()
        self._groups: dict[str, list[int]] = {}  # Each group's ranks, which gloo does not record.

    def offer(self, is_sampled: bool) -> None:
        if not self._dumps or self._pid == os.getpid():
            return
        self._pid, path = os.getpid(), f"{self._state_file}.ask"
        with contextlib.suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        _thread.start_new_thread(self._serve, (os.open(path, os.O_RDWR), is_sampled))
        atexit.register(self._finish, is_sampled)

    def note_groups(self) -> None:
        world = self._c10d._world
        names, ranks = dict(world.pg_names), dict(world.pg_group_ranks)
        self._groups |= {names[group]: list(ranks[group]) for group in names.keys() & ranks}

    def read(self, with_entries: bool, tries: int = 1) -> list[bytes] | None:
        """One dump for each backend; None if no moment was safe."""
        dumps = []
        for dump in self._dumps:
            for tried in range(1, tries + 1):
                if wait_until_clear():
                    dumps.append(dump(with_entries))
                    break
                if tried == tries:
                    return None
                time.sleep(0.005)
        return dumps

    def write_out(self, suffix: str) -> bool:
        self.note_groups()
        if (dumps := self.read(with_entries=True, tries=_TRIES)) is None:
            return False
        groups = json.dumps(self._groups).encode()
        path = f"{self._state_file}.{suffix}"
        try:
            with open(f"{path}.partial", "wb") as file:
                file.write(b"[%s]" % b",".join([groups, *dumps]))
            os.replace(f"{path}.partial", path)
        except OSError:
            return False
        return True

    def _serve(self, fifo: int, is_sampled: bool) -> None:
        with contextlib.suppress(Exception):  # all of this is private to torch
            identity, poll, sampler, pause = os.fstat(fifo), select.poll(), None, None
            poll.register(fifo, select.POLLIN)
            if is_sampled:
                from .sampler import Sampler

                sampler, pause = Sampler(self, self._state_file), 0.0
            while True:
                is_asked = poll.poll(pause and pause * 1000)
                if is_asked and not _is_open(fifo, identity):  # the script has closed every file
                    poll.unregister(fifo)
                    continue
                with self._lock:
                    if is_asked:
                        os.read(fifo, 4096)
                        self.write_out("answer")
                    pause = sampler.take() if sampler else None

    def _finish(self, is_sampled: bool) -> None:
        """The lock is kept, so that the thread is outside torch when the interpreter ends."""
        has_failed = hasattr(sys, "last_value")
        if (
            os.getpid() == self._pid
            and self._lock.acquire(timeout=1)
            and (has_failed or is_sampled)
        ):
            with contextlib.suppress(Exception):
                self.write_out("final")


def _is_open(fd: int, identity: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), identity)
    except OSError:
        return False
