"""Taking the stacks of live ranks without harming them. It blocks, so the supervisor forks."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping, Sequence

from nodelaunch.host.asking import ask
from nodelaunch.host.processes import Process, catches, descendants, read_process
from nodelaunch.host.programs import which
from nodelaunch.host.sysfs import read_text
from nodelaunch.monitors.live import LiveRank
from nodelaunch.protocol.evidence import Frame, Stack
from nodelaunch.system.kernel import send_signal

_HOOK_WAIT = 3.0
_PY_SPY_WAIT = 15.0


def take_stacks(ranks: Sequence[LiveRank], environ: Mapping[str, str]) -> list[Stack]:
    live = {rank: now for rank in ranks if (now := _current(rank))}
    asked = {rank: _ask_hook(rank, process) for rank, process in live.items()}
    deadline = time.monotonic() + _HOOK_WAIT
    frames = {r: _await_dump(r, request[1], deadline) for r, request in asked.items() if request}
    pids = {rank: request[0] if request else rank.pid for rank, request in asked.items()}
    spied = _ask_py_spy(pids, environ)
    stacks = []
    for rank, process in live.items():
        python, native = spied.get(rank, ((), ()))
        stacks.append(Stack(rank.rank, process.state, frames.get(rank) or python, native))
    return stacks


def _current(rank: LiveRank) -> Process | None:
    now = read_process(rank.pid)
    return now if now and now.started == rank.started and now.state != "Z" else None


def _ask_hook(rank: LiveRank, process: Process) -> tuple[int, int] | None:
    """Signal the process that has the hook. Returns its pid, and where its dump will begin."""
    path = f"{rank.state_file}.stack"
    with contextlib.suppress(OSError, ValueError, StopIteration):
        pid, fd, signum = map(int, read_text(path).partition("\n")[0].split())
        hooked = next(p for p in [process, *descendants(process.pid)] if p.pid == pid)
        # After an exec the signal would kill it, and after a close the dump could land anywhere.
        intact = catches(pid, signum) and os.path.samefile(f"/proc/{pid}/fd/{fd}", path)
        offset = os.path.getsize(path)
        if intact and hooked.state not in "Tt" and send_signal(hooked, signum):
            return pid, offset
    return None


def _await_dump(rank: LiveRank, offset: int, deadline: float) -> tuple[Frame, ...]:
    text = ""
    with contextlib.suppress(OSError), open(f"{rank.state_file}.stack", errors="replace") as file:
        file.seek(offset)
        # A dump has no closing mark, but that of the main thread mostly ends in <module>.
        while time.monotonic() < deadline and not text.endswith("in _run_module_as_main\n"):
            more = file.read()
            if text and not more:
                break
            text += more
            time.sleep(0.005 if text.endswith("in <module>\n") else 0.05)
    main_thread = text.rstrip().rpartition("\n\n")[2]  # the oldest thread comes last
    found = re.findall(r'File "(.*)", line (\d+) in (.*)', main_thread)
    return tuple(Frame(function, file, int(line)) for file, line, function in found)


def _ask_py_spy(
    pids: Mapping[LiveRank, int], environ: Mapping[str, str]
) -> dict[LiveRank, tuple[tuple[Frame, ...], tuple[str, ...]]]:
    """Each rank's Python frames, and the native ones below them. It may lack the right to look."""
    program = which("py-spy", environ)
    if not program:
        return {}
    from concurrent.futures import ThreadPoolExecutor

    deadline = time.monotonic() + _PY_SPY_WAIT

    def spy(pid: int) -> tuple[tuple[Frame, ...], tuple[str, ...]]:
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

    with ThreadPoolExecutor(8) as pool:
        return dict(zip(pids, pool.map(spy, pids.values()), strict=True))
