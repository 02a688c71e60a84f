"""What the launcher itself costs, with 8 ranks that do nothing."""

from __future__ import annotations

import os
import time
from pathlib import Path

import psutil
from measure import (
    PYTHON,
    Row,
    Rows,
    forget,
    interleaved,
    launchers,
    program,
    started,
    until,
    wall_time,
)

RANKS = 8
WAITS = """
    import os, time
    rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    open(f"ready{rank}", "w").close()
    if rank == "3":
        open("trigger").read()
        with open("crashed", "w") as file:
            file.write(str(time.monotonic()))
        os._exit(1)
    time.sleep(600)
"""
BARE = f"""
    import os, sys
    for _ in range({RANKS}):
        os.posix_spawn(sys.executable, [sys.executable, "-u", sys.argv[1]], os.environ)
    sys.exit(any([os.wait()[1] for _ in range({RANKS})]))
"""


def start_to_exit(command: list[str]) -> Row:
    return {"no-op ranks, start to exit (ms)": 1000 * wall_time([*command, program("no.py", "")])}


def wakeups(processes: list[psutil.Process]) -> int:
    threads = [path for p in processes for path in Path(f"/proc/{p.pid}/task").glob("*/status")]
    lines = [line for path in threads for line in path.read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


def idle_then_crash(command: list[str]) -> Row:
    forget("ready*")
    forget("trigger")
    os.mkfifo("trigger")
    with started([*command, program("waits.py", WAITS)]) as job:
        until(lambda: len(list(Path().glob("ready*"))) == RANKS)
        time.sleep(0.5)
        top = psutil.Process(job.pid)
        own = [p for p in [top, *top.children(recursive=True)] if p.children()]
        memory = sum(process.memory_info().rss for process in own)
        before = wakeups(own)
        time.sleep(2)
        woken = wakeups(own) - before
        Path("trigger").write_text("")
        job.wait()
        delay = time.monotonic() - float(Path("crashed").read_text())
    return {
        "a rank's crash to the launcher's exit (ms)": 1000 * delay,
        "resident memory of the launcher's processes (MiB)": memory / 2**20,
        "wake-ups a second while the ranks are quiet": woken / 2,
    }


def run(runs: int) -> Rows:
    commands = launchers(RANKS)
    floor = {"a bare Python loop": [PYTHON, program("bare.py", BARE)]}
    rows = interleaved(runs, commands | floor, start_to_exit)
    return rows | interleaved(runs, commands, idle_then_crash)
