"""Whether each launcher leaves nothing running (1) or something (0), 5 s after an event."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
from pathlib import Path

import psutil
from measure import Rows, forget, launchers, program, started, until

FAMILY = """
    import os, subprocess, sys, time
    rank = os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]
    subprocess.Popen(["setsid", "-f"] * (sys.argv[1] == "daemon") + ["sleep", "99"])
    open(f"ready{rank}", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.05)
    os._exit(0) if sys.argv[2] == "0" else os._exit(1) if rank == "1" else time.sleep(99)
"""
CASES = {
    "a rank with a child fails": ("child", "1"),
    "a rank with a detached daemon fails": ("daemon", "1"),
    "ranks with children succeed": ("child", "0"),
    "SIGTERM; ranks have children": ("child", "SIGTERM"),
    "SIGTERM; ranks have daemons": ("daemon", "SIGTERM"),
    "SIGKILL to the launcher": ("child", "SIGKILL"),
    "the reader of a silent job goes": ("child", "reader"),
}


def living() -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
            elif process.ppid() == os.getpid():  # as init would: a launcher may wait for that
                os.waitpid(process.pid, os.WNOHANG)
    return found


def is_clean(command: list[str], kin: str, event: str) -> bool:
    forget("ready*")
    forget("go")
    with started(
        [*command, program("family.py", FAMILY), kin, event], stdout=subprocess.PIPE
    ) as job:
        until(lambda: len(list(Path().glob("ready*"))) == 2)
        if event.isdigit():
            Path("go").touch()
        elif event == "reader" and job.stdout:
            job.stdout.close()
        else:
            job.send_signal(signal.Signals[event])
        with contextlib.suppress(TimeoutError):
            until(lambda: not living(), patience=5)
        left = living()
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    return not left


def run(runs: int) -> Rows:
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # as a subreaper, we inherit whatever is left
    return {
        title: {name: is_clean(command, *case) for name, command in launchers(2).items()}
        for title, case in CASES.items()
    }
