"""Taking the stacks of live ranks without harming them. It blocks, so the supervisor forks."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from nodelaunch.control.collectives import LONG_WAIT
from nodelaunch.control.evidence import Child, Frame, Stack
from nodelaunch.diagnose.flightrecorder import read_groups
from nodelaunch.system.files import list_folder, read_text
from nodelaunch.system.processes import Process, catches, descendants, read_process
from nodelaunch.system.programs import ask, which
from nodelaunch.system.statefolder import LiveRank
from nodelaunch.system.tree import send_signal

_HOOK_WAIT = 3.0
_PY_SPY_WAIT = 15.0
_MOST_CHILDREN = 64


def take_stacks(
    ranks: Sequence[LiveRank],
    environ: Mapping[str, str],
    failed: Collection[int] = (),
    may_trace: bool = True,
) -> list[Stack]:
    """`failed` are the ranks whose last collective may have ended in an error."""
    py_spy = which("py-spy", environ) if may_trace else None
    deadline = time.monotonic() + _PY_SPY_WAIT

    def with_records(rank: LiveRank) -> Stack:
        state = process.state if (process := _current(rank)) else "X"
        groups = read_groups(rank.state_file, state not in "TtX", rank.rank in failed)
        return Stack(rank.rank, state, (), host=os.uname().nodename, groups=groups)

    def with_frames(rank: LiveRank, stack: Stack) -> Stack:
        if not (process := _current(rank)):
            return stack
        pid, frames, children = _ask_hook(rank, process)
        if not py_spy:
            return stack._replace(frames=frames, children=children)
        python, native = _ask_py_spy(py_spy, pid, environ, deadline)
        for child in () if frames or children else descendants(pid)[:_MOST_CHILDREN]:
            if own := _below_bootstrap(_ask_py_spy(py_spy, child.pid, environ, deadline)[0]):
                children += (Child(child.pid, child.state, own),)
        return stack._replace(frames=frames or python, native=native, children=children)

    with ThreadPoolExecutor(16) as pool:
        stacks = list(pool.map(with_records, ranks))
        waits = (c.waited for s in stacks for group in s.groups or () for c in group.calls)
        if 0 < (longest := max(filter(None, waits), default=0)) < LONG_WAIT:
            time.sleep(LONG_WAIT - longest)  # See whether the wait outlasts that of a usual step.
            stacks = list(pool.map(with_records, ranks))
        # Frames last: py-spy pauses a rank, and the others would seem to wait for it.
        return list(pool.map(with_frames, ranks, stacks))


def _current(rank: LiveRank) -> Process | None:
    now = read_process(rank.pid)
    return now if now and now.started == rank.started and now.state != "Z" else None


def _ask_hook(rank: LiveRank, process: Process) -> tuple[int, tuple[Frame, ...], tuple[Child, ...]]:
    """The pid of the process that has the hook, its frames, and its children. They all write to
    one file, so they are asked in turn.
    """
    path = f"{rank.state_file}.stack"
    try:
        pid, _, signum = map(int, read_text(path).partition("\n")[0].split())
        hooked = next(p for p in [process, *descendants(process.pid)] if p.pid == pid)
    except (ValueError, StopIteration):
        return rank.pid, (), ()
    frames, children = _dump(hooked, signum, path), []
    deadline = time.monotonic() + _HOOK_WAIT
    for child in descendants(pid)[:_MOST_CHILDREN]:
        if time.monotonic() < deadline and _has_hook(child, signum, path):
            own = _below_bootstrap(_dump(child, signum, path))
            children += [Child(child.pid, child.state, own)] if own or child.state in "TtD" else []
    return pid, frames, tuple(children)


def _has_hook(process: Process, signum: int, path: str) -> bool:
    """After an exec the signal would kill it, and after a close the dump could land anywhere."""
    folder, target = f"/proc/{process.pid}/fd", os.path.realpath(path)
    for fd in list_folder(folder) if catches(process.pid, signum) else ():
        with contextlib.suppress(OSError):
            # stat() could hang on a file of the script's.
            if os.readlink(f"{folder}/{fd}") == target:
                return True
    return False


def _dump(process: Process, signum: int, path: str) -> tuple[Frame, ...]:
    if process.state in "Tt" or not _has_hook(process, signum, path):
        return ()
    text, deadline = "", time.monotonic() + _HOOK_WAIT
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        file.seek(0, os.SEEK_END)
        send_signal(process, signum)
        # A dump has no closing mark, but that of the main thread mostly ends in <module>.
        while time.monotonic() < deadline and not text.endswith("in _run_module_as_main\n"):
            more = file.read()
            if text and not more:
                break
            text += more
            time.sleep(0.005 if text.endswith("in <module>\n") or not text else 0.2)
    main_thread = text.rstrip().rpartition("\n\n")[2]  # the oldest thread comes last
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', main_thread)
    return tuple(Frame(function, file, int(line)) for file, line, function in found)


def _below_bootstrap(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """A forked child's stack goes on from its parent's."""
    for depth, frame in enumerate(frames):
        if frame.function == "_bootstrap" and frame.file.endswith("multiprocessing/process.py"):
            return tuple(frames[: depth - 1])
    return ()


def _ask_py_spy(
    program: str, pid: int, environ: Mapping[str, str], deadline: float
) -> tuple[tuple[Frame, ...], tuple[str, ...]]:
    """The Python frames, and the native ones below them. It may lack the right to look."""
    command = [program, "dump", "--json", "--native", "--full-filenames", "--pid", str(pid)]
    dump = ask(command, environ, timeout=deadline - time.monotonic()).out
    try:
        main = next(t for t in json.loads(dump) if t["os_thread_id"] == pid)
        frames = [Frame(f["name"], f["filename"], f["line"]) for f in main["frames"]]
    except (ValueError, KeyError, StopIteration):
        return (), ()
    python = tuple(frame for frame in frames if frame.file.endswith(".py"))
    native = frames[: frames.index(python[0])] if python else frames
    return python, tuple(f"{f.function} ({os.path.basename(f.file)})" for f in native)
