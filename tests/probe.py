"""What the tests' rank programs use to say where they are. It is copied beside each program."""

import atexit
import gc
import os
import signal
import sys
import time

# Collections are a third of what it costs to import torch and to exit, which most tests wait for.
GIVEN_THRESHOLD = gc.get_threshold()
gc.set_threshold(200_000)
atexit.register(gc.freeze)

RANK = int(os.environ.get("RANK", "0"))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))
MARKS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "marks")


def mark(name, text=None):
    """Leave a whole file for the test to find. It holds our pid, unless `text` is given."""
    partial = f"{MARKS}/.{name}.{os.getpid()}"
    with open(partial, "w") as file:
        file.write(str(os.getpid() if text is None else text))
    os.rename(partial, f"{MARKS}/{name}")


def await_mark(*names):
    while not all(os.path.exists(f"{MARKS}/{name}") for name in names):
        time.sleep(0.005)


def ready():
    mark(f"ready{RANK}")


def await_all():
    ready()
    await_mark(*(f"ready{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))))


def idle():
    """Outlasts any wait in a test, yet ends by itself. In short naps, because a signal that comes
    just before a sleep begins does not interrupt it, and Python runs the handler only afterwards.
    """
    for _ in range(1400):
        time.sleep(0.2)
    os._exit(99)


def on(signum, action):
    signal.signal(signum, lambda *_: action())


def ignore_term():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def child(name):
    """An ordinary child that keeps our stdout open."""
    if os.fork() == 0:
        mark(name)
        idle()
    await_mark(name)


def daemon(name, stubborn=False):
    """Double-forks, calls setsid, and becomes a program with no environment and no stdio."""
    if os.fork() == 0:
        os.setsid()
        if os.fork() == 0:
            if stubborn:
                ignore_term()
            os.closerange(0, 3)
            mark(name)
            os.execve("/bin/sleep", ["sleep", "280"], {})
        os._exit(0)
    await_mark(name)


def dump():
    """Record what this rank was given."""
    import json

    seen = {"argv": sys.argv, "env": dict(os.environ), "cpus": sorted(os.sched_getaffinity(0))}
    mark(f"dump{RANK}", json.dumps(seen))
