"""Opens torch's Flight Recorder to the agent, and samples it. monitors/collectives.py reads:

    .socket   torch's own server of the records, which answers while the GIL is held
    .records  the same as a file, during a stall: NCCL's watchdog aborts the ranks that wait
    .final    the same, at the exit
    .groups   the ranks of each process group, which gloo does not record
    .sample   five doubles: see protocol/evidence.py

Each name follows that of the rank's state file. It imports only what torch has, since the
script's folder is on the path by now, and may hold a statistics.py.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import ctypes
import json
import os
import random
import struct
import threading
import time
from collections import deque
from typing import Any

from .dumpguard import current_frames, wait_until_clear
from .process import read

_DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
_WAITING_FILES = ("/distributed_c10d.py", "/pipelining/schedules.py")
_INTERVAL = 0.05
_MOST_COST = 0.002  # of a core: in a large job a dump lists thousands of ranks
_STALL = 5.0
_MOST_UNREAD = 2.0  # seconds for which a thread that gets no core may put off the samples
_SLICE, _SLICES = 2.0, 7
_watched: set[int] = set()  # by pid


def watch(c10d: Any, state_file: str) -> None:
    native = c10d.torch._C._distributed_c10d
    dumps = [getattr(native, name) for name in _DUMPS if hasattr(native, name)]
    if not dumps or os.getpid() in _watched:
        return
    _watched.add(os.getpid())
    sampler = Sampler(c10d, dumps, state_file)
    atexit.register(sampler.finish)
    _thread.start_new_thread(sampler.run, ())
    folder, name = os.path.split(state_file)
    with contextlib.suppress(OSError):  # an agent with nothing to watch sleeps
        fifo = os.open(f"{folder}/wake", os.O_WRONLY | os.O_NONBLOCK)
        os.write(fifo, b"!")
        os.close(fifo)
    if _has_threads_to_spare():
        _serve(native, folder, f"{name}.socket")


def _has_threads_to_spare() -> bool:
    """Torch's server starts an idle thread for each CPU. A quarter of a limit may go to that."""
    limits = [read(f"/sys/fs/cgroup/{folder}pids.max").strip() for folder in ("", "pids/")]
    limits += read("/proc/self/limits").partition("Max processes")[2].split()[:1]
    threads = max(os.cpu_count() or 0, 9) * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return all(int(limit) >= 4 * threads for limit in limits if limit.isdecimal())


def _is_in_send_or_receive() -> bool:
    """Gloo does not record them."""
    frame = current_frames().get(threading.main_thread().ident or 0)
    return bool(frame and frame.f_code.co_filename.endswith(_WAITING_FILES))


def _serve(native: Any, folder: str, name: str) -> None:
    with contextlib.ExitStack() as undo:
        undo.callback(os.close, handle := os.open(folder, os.O_PATH))
        undo.callback(os.close, said := os.memfd_create("stderr"))
        undo.callback(os.close, stderr := os.dup(2))
        os.dup2(said, 2)  # the server announces itself
        try:
            server = native._WorkerServer(f"/proc/self/fd/{handle}/{name}")  # 107 bytes at most
        finally:
            os.dup2(stderr, 2)
            lines = os.pread(said, 1 << 20, 0).splitlines(keepends=True)
            os.write(2, b"".join(line for line in lines if b"WorkerServer" not in line))
    # Never freed: in a forked child, its destructor would wait for threads that are not there.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))


class Sampler:
    def __init__(self, c10d: Any, dumps: list[Any], state_file: str) -> None:
        self._c10d, self._dumps, self._state_file = c10d, dumps, state_file
        self._pid, self._lock = os.getpid(), _thread.allocate_lock()
        self._groups: dict[str, list[int]] = {}
        self._known: set[int] = set()  # the ids of the groups' objects
        self._finished = 0
        self._finished_at = self._waiting_since = 0.0
        self._read_at = time.monotonic()
        self._has_stalled = False
        self._slice = WorkShare()
        self._sample = b""
        self._note_groups()  # the agent can read no records without them

    def run(self) -> None:
        chance = random.Random()  # at a fixed interval it could fall in step with the script
        with contextlib.suppress(Exception):
            while True:
                began = time.thread_time()
                with self._lock:
                    self._take_sample()
                cost = time.thread_time() - began
                time.sleep(min(max(_INTERVAL, cost / _MOST_COST), 1) * chance.uniform(0.5, 1.5))

    def finish(self) -> None:
        """The lock is kept, so that the thread is outside torch when the interpreter ends."""
        if os.getpid() == self._pid and self._lock.acquire(timeout=1):
            with contextlib.suppress(Exception):
                self._write_records("final")

    def _take_sample(self) -> None:
        self._note_groups()
        now, finished, is_waiting = time.monotonic(), 0, False
        if not wait_until_clear() and now - self._read_at < _MOST_UNREAD:
            self._slice.add(now, is_waiting=False, has_moved=False)  # it waits for a core
            return
        self._read_at = now
        for dumped in [dump(False) for dump in self._dumps]:
            for status in json.loads(dumped)["pg_status"].values():
                enqueued, started, completed = (
                    int(status[f"last_{stage}_collective"])
                    for stage in ("enqueued", "started", "completed")
                )
                # Only with TORCH_NCCL_ENABLE_TIMING is it known what the GPU has started.
                is_waiting |= (enqueued if started < 0 else max(started, completed)) != completed
                finished += max(completed, 0)
        has_moved = finished != self._finished
        if has_moved:
            self._finished, self._finished_at = finished, now
            if self._has_stalled:
                self._has_stalled = False
                os.unlink(f"{self._state_file}.records")
        if has_moved or is_waiting != bool(self._waiting_since):
            self._waiting_since = now * is_waiting
        if is_waiting and now - self._waiting_since > _STALL and not self._has_stalled:
            self._has_stalled = self._write_records("records")
        work = self._slice.add(now, is_waiting or _is_in_send_or_receive(), has_moved)
        sample = struct.pack("5d", finished, self._finished_at, self._waiting_since, work, int(now))
        if sample != self._sample and self._write("sample", sample, os.O_CREAT):
            self._sample = sample

    def _note_groups(self) -> None:
        world = self._c10d._world
        names = dict(world.pg_names)
        if (known := set(map(id, names))) != self._known:
            ranks = dict(world.pg_group_ranks)
            self._groups |= {names[group]: list(ranks[group]) for group in names.keys() & ranks}
            if names.keys() <= ranks.keys():  # or one is still being made
                self._known = known
            self._write("groups", json.dumps(self._groups).encode())

    def _write_records(self, suffix: str) -> bool:
        self._note_groups()
        wait_until_clear()
        return self._write(suffix, b"[%s]" % b",".join(dump(True) for dump in self._dumps))

    def _write(self, suffix: str, data: bytes, flags: int = os.O_CREAT | os.O_TRUNC) -> bool:
        # Opened each time: no descriptor is left for a closerange() to trip over.
        try:
            fd = os.open(f"{self._state_file}.{suffix}", os.O_WRONLY | flags, 0o600)
            try:
                return os.write(fd, data) == len(data)
            finally:
                os.close(fd)
        except OSError:
            return False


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
