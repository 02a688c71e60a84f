"""For tests of warm restarts: installed libraries to import, and a rank's portrait."""

import json

import psutil

from harness import until

# Each fake library notes whether it was imported before the script began.
EARLY = "import os, sys; EARLY = 'probe' not in sys.modules\n"
FAILS_ONCE = "\nif not ATTEMPT: ready(); await_mark('fail'); sys.exit(1) if RANK == 0 else idle()\n"

PORTRAIT = """
import atexit, ctypes, json, resource
libc = ctypes.CDLL(None)
libc.getenv.restype = ctypes.c_char_p
main = sys.modules["__main__"]
varying = ("MASTER_PORT", "NODELAUNCH_RANK_STATE", "TORCHELASTIC_ERROR_FILE")
threads = list(map(int, os.listdir("/proc/self/task")))
print(json.dumps({
    "main": [__name__, __file__, __package__, type(__loader__).__name__, str(__spec__ and __spec__.name)],
    "argv": [sys.argv, sys.orig_argv],
    "path": sys.path,
    "cwd": os.getcwd(),
    "flags": str(sys.flags),
    "collector": [gc.isenabled(), GIVEN_THRESHOLD],
    "env": {k: [v, os.fsdecode(libc.getenv(os.fsencode(k)))] for k, v in os.environ.items() if k not in varying},
    "stdio": [[f.name, f.encoding, f.errors, f.isatty(), f.seekable()] for f in (sys.stdin, sys.stdout, sys.stderr)],
    "stdin": sys.stdin.read(),
    "handlers": [str(signal.getsignal(s)) for s in sorted(signal.valid_signals())],
    "status": [l for l in open("/proc/self/status") if l.startswith(("SigB", "SigI", "SigC", "Cpus", "Umask"))],
    "priority": [[os.sched_getscheduler(t), os.getpriority(os.PRIO_PROCESS, t)] for t in threads],
    "oom": open("/proc/self/oom_score_adj").read(),
    "policy": open("/proc/self/numa_maps").read().split()[1],
    "files": [len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)],
    "leads its group": os.getpgrp() == os.getpid(),
}, sort_keys=True))
atexit.register(print, "atexit", RANK)
"""  # noqa: E501


def install(box, **sources):
    """Make libraries that count as installed. Standbys import those with a known one's name."""
    for name, source in sources.items():
        box.write(f"site-packages/{name}.py", EARLY + source)
    site, others = str(box.path / "site-packages"), box.env.get("PYTHONPATH")
    if site not in (others or ""):
        box.env["PYTHONPATH"] = ":".join(filter(None, (site, others)))


def await_standbys(job, count=1):
    job.await_text(" ready, in ", count)


def standbys(box):
    """The record is written in the background, so it may trail the console."""
    event = until(lambda: events(box, "standby"), "the standbys' record")[-1]
    return [psutil.Process(pid) for pid in event["pids"]]


def restart(box, job):
    """Fail the first attempt once its standbys are ready, and see the job succeed."""
    await_standbys(job)
    box.mark("fail")
    assert job.wait() == 0
    (box.path / "marks/fail").unlink()
    return job


def events(box, kind):
    lines = "".join(path.read_text() for path in box.path.glob("logs/*/events.jsonl")).splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]
