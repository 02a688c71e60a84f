"""The helper process that writes a node's buffers to disk and prunes the folder, and the agent's
queue of orders for it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from nodelaunch.control.codec import Decoder, encode
from nodelaunch.control.lastwords import last_words
from nodelaunch.control.lineage import to_prune
from nodelaunch.control.snapshotmessages import Copy, PruneOrder, WriteOrder
from nodelaunch.errors import LaunchError
from nodelaunch.snapshot import archive, folder, steps
from nodelaunch.system.files import list_folder, read_text
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import own_python, spawn
from nodelaunch.system.tree import nameless_file, send_signal
from nodelaunch.wording import describe_exit

_STUCK_AFTER = 120.0  # Seconds with no I/O. It is long, as an fsync of many gigabytes shows none.


class Result(NamedTuple):
    problem: str
    output: str = ""
    seconds: float = 0.0


_Job = tuple[WriteOrder | PruneOrder, Callable[[Result], object]]


class SnapshotWriter:
    def __init__(self, runtime: Runtime, environ: Mapping[str, str]) -> None:
        self._runtime, self._environ = runtime, environ
        self._queue: deque[_Job] = deque()  # the first is running

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def submit(self, order: WriteOrder | PruneOrder, then: Callable[[Result], object]) -> None:
        self._queue.append((order, then))
        if len(self._queue) == 1:
            self._start(self._queue[0])

    def _start(self, job: _Job) -> None:
        runtime, order, began = self._runtime, job[0], time.monotonic()

        def on_exit(code: int, _: object) -> None:
            said = last_words(os.pread(log, 1 << 16, 0)).last_line
            os.close(log)
            problem = (said or f"the writer {describe_exit(code)}") if code else ""
            self._end(job, Result(problem, said, time.monotonic() - began))

        def check(seen: str) -> None:
            if not self._is_running(job):
                return
            if (done := read_text(f"/proc/{helper.pid}/io")) != seen:
                runtime.loop.after(_STUCK_AFTER, lambda: check(done))
            else:  # The helper may take long to die, but will write no more.
                send_signal(helper, signal.SIGKILL)
                self._end(job, Result("its file system does not answer"))

        buffers = order.buffers if isinstance(order, WriteOrder) else ()
        keep = [fd for _, fd in buffers if fd is not None]
        try:
            with open(nameless_file(), "r+b") as stdin, open(nameless_file(), "rb") as output:
                os.pwrite(stdin.fileno(), encode(order), 0)
                stdio = (stdin.fileno(), output.fileno(), output.fileno())
                pid = spawn(
                    own_python("nodelaunch.snapshot.writer"), self._environ, stdio, keep=keep
                )
                log = os.dup(output.fileno())
        except OSError as error:
            failure = Result(f"the writer cannot start: {error.strerror}")
            runtime.loop.after(0, lambda: self._end(job, failure))
            return
        helper = runtime.tree.adopt(pid, on_exit, is_helper=True)
        runtime.loop.after(1, lambda: check(""))

    def _is_running(self, job: _Job) -> bool:
        return bool(self._queue) and self._queue[0] is job

    def _end(self, job: _Job, result: Result) -> None:
        if self._is_running(job):
            self._queue.popleft()
            if self._queue:
                self._start(self._queue[0])
            job[1](result)


def write_step(order: WriteOrder) -> str:
    """Returns the folder's id, and `with_guests` also the `shards` of Written. The folder is
    claimed anew, as it may have been removed.
    """
    claim, copy = folder.claim(order.folder, order.run, order.job), order.copy
    path = f"{order.folder}/{copy.folder}"
    missing = {
        rank: fd for rank, fd in order.buffers if not os.path.exists(f"{path}/{copy.file(rank)}")
    }
    if None in missing.values():
        raise LaunchError("it is neither in memory nor on disk any more")
    if missing:
        steps.make_step(order.folder, copy, order.lineage)
        _write_files(path, copy, {rank: fd for rank, fd in missing.items() if fd is not None})
    if not steps.why_incomplete(path, copy, range(copy.world or 1)):
        steps.mark_whole(order.folder, copy)
    if not order.with_guests:
        return claim.id
    names = set(list_folder(path))
    return f"{claim.id} {sum(1 << r for r in range(copy.world) if copy.file(r) in names):x}"


def _write_files(path: str, copy: Copy, buffers: dict[int, int]) -> None:
    """Side by side. If one fails, none of them stays to fill the disk."""
    drafts = {rank: f"{path}/{copy.file(rank)}.{os.urandom(4).hex()}.partial" for rank in buffers}

    def write(rank: int) -> None:
        with open(drafts[rank], "wb") as file:
            archive.write_file(file, buffers[rank], copy.step)

    try:
        with ThreadPoolExecutor(min(len(buffers), 32)) as pool:
            list(pool.map(write, buffers))
        for rank, draft in drafts.items():
            os.replace(draft, f"{path}/{copy.file(rank)}")
        folder.sync_folder(path)
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                os.unlink(draft)


def prune(order: PruneOrder) -> None:
    steps.mark_whole(order.folder, order.copy, order.used_by)
    if order.keep is not None:
        found = steps.list_steps(order.folder)
        steps.remove_steps(order.folder, to_prune(found, order.copy, order.keep))


def main() -> None:
    order = Decoder().decode(sys.stdin.buffer.read())
    try:
        if isinstance(order, PruneOrder):
            prune(order)
            return
        if not order.is_urgent:
            os.nice(10)
        print(write_step(order))
    except OSError as error:
        sys.exit(error.strerror)
    except LaunchError as error:
        sys.exit(str(error))
