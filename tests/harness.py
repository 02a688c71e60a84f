"""Runs the real launcher in a scratch folder, and watches it from outside."""

import base64
import contextlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
TRAIN = str(ROOT / "scripts/examples/train_lm.py")
FAULTS = str(ROOT / "tests/faults.py")
LAUNCHER = [sys.executable, "-m", "nodelaunch"]
PATIENCE = int(os.environ.get("TEST_PATIENCE", "120"))  # only ever reached by a failing test
PEER_TORCH = (2, 13)  # whose torchrun we are compared with
NOBODY = {"user": 65534, "group": 65534, "extra_groups": []}
FOREVER = "1000"  # a grace that a test would time out on, were it waited for


def need(condition, what):
    if not condition:
        pytest.skip(f"needs {what}")


def need_program(name):
    need(shutil.which(name), f"the program {name}")
    return shutil.which(name)


def need_root():
    need(os.geteuid() == 0, "root")


def need_torch(since=(1, 11)):
    need(importlib.util.find_spec("torch"), "torch")
    version = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
    need(version >= since, "torch {}.{}".format(*since))


def until(condition, what="a condition", patience=PATIENCE, pause=0.01):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause)
    return value


def state(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.status() if process.is_running() else "gone"
    except psutil.NoSuchProcess:
        return "gone"


def alive(process):
    return state(process) not in ("gone", psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def free_port():
    from nodelaunch.system.network import PortClaim

    claim = PortClaim()
    port = claim.free()
    claim.release()
    return port


def world_info(world):
    return base64.urlsafe_b64encode(json.dumps(world).encode()).decode()


class Job:
    def __init__(self, box, command, **options):
        name = f"job{len(box.jobs)}"
        self._out, self._err = box.path / f"{name}.out", box.path / f"{name}.err"
        with self._out.open("wb") as out, self._err.open("wb") as err:
            defaults = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, "cwd": box.path}
            self.process = subprocess.Popen(
                command, **{**defaults, "start_new_session": True, **options}
            )
        self.pid = self.process.pid

    @property
    def raw(self):
        return self._out.read_bytes()

    @property
    def out(self):
        return self.raw.decode(errors="replace")

    @property
    def err(self):
        return self._err.read_bytes().decode(errors="replace")

    @property
    def report(self):
        """The launcher's closing words about a failure."""
        return self.err[self.err.rindex("nodelaunch: first failure") :]

    @property
    def supervisor(self):
        return until(psutil.Process(self.pid).children, "the supervisor")[-1]

    @property
    def running(self):
        return self.process.poll() is None

    def tail(self):
        parts = []
        for path in (self._out, self._err):
            with path.open("rb") as file:
                file.seek(max(path.stat().st_size - 5000, 0))
                parts.append(file.read().decode(errors="replace"))
        return "".join(parts)

    def signal(self, signum):
        self.process.send_signal(signum)

    def wait(self):
        self.status = self.process.wait(PATIENCE)
        return self.status

    def await_text(self, text, count=1):
        def found():
            running = self.running
            there = (self.out + self.err).count(text) >= count
            assert there or running, f"it ended without saying {text!r}"
            return there

        until(found, repr(text))


class Box:
    """A folder with an awkward name, and the jobs started in it."""

    def __init__(self, path):
        self.path = path
        (path / "marks").mkdir(parents=True)
        shutil.copy(ROOT / "tests/probe.py", path)
        self.jobs = []
        self.flags = []  # for every launcher that is started here
        foreign = ("SLURM", "PET_", "OMPI_", "OMP_", "NCCL", "NODELAUNCH", "PYTHONUNBUFFERED")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
        self.env["NODELAUNCH_STATE_DIR"] = str(path / "state")
        self.env["XDG_STATE_HOME"] = str(path / "home-state")
        self._before = set(psutil.Process().children())

    def write(self, name, text, mode=0o644):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        path.chmod(mode)
        return str(path)

    def script(self, source, name="train.py"):
        return self.write(name, "from probe import *\n" + textwrap.dedent(source).lstrip("\n"))

    def spawn(self, command, env=None, **options):
        merged = {k: v for k, v in {**self.env, **(env or {})}.items() if v is not None}
        self.jobs.append(Job(self, [str(word) for word in command], env=merged, **options))
        return self.jobs[-1]

    def start(self, *words, via=(), **options):
        return self.spawn([*via, *LAUNCHER, *self.flags, *words], **options)

    def run(self, *words, **options):
        job = self.start(*words, **options)
        job.wait()
        return job

    def launch(self, ranks, source, *flags, **options):
        return self.start("--nproc_per_node", ranks, *flags, self.script(source), **options)

    def marked(self, name):
        return (self.path / "marks" / name).exists()

    def mark(self, name):
        (self.path / "marks" / name).touch()

    def read(self, name):
        until(lambda: self.marked(name), f"the mark {name}")
        return (self.path / "marks" / name).read_text()

    def pid(self, name):
        return int(self.read(name))

    def ready(self, ranks):
        return [self.pid(f"ready{rank}") for rank in range(ranks)]

    def dumps(self):
        """What each rank recorded with dump(), by rank. Forgets it, ready for another run."""
        paths = list((self.path / "marks").glob("dump*"))
        found = {int(path.name[4:]): json.loads(path.read_text()) for path in paths}
        for path in paths:
            path.unlink()
        return dict(sorted(found.items()))

    def leftovers(self):
        """Every live process that came from this test. As the test process is a subreaper, this
        does not depend on the launcher's own idea of its tree.
        """
        found = []
        for child in set(psutil.Process().children()) - self._before:
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child, *child.children(recursive=True)]
        return [process for process in found if alive(process)]

    def await_nothing_left(self):
        until(lambda: not self.leftovers(), "every process to end")

    def close(self):
        for process in self.leftovers()[:20]:  # shown if the test has failed
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                print(*re.findall(r"(?m)^(?:Name|State|P?Pid|ShdPnd|Sig[BIC]..):.*", status))
        while left := self.leftovers():
            for process in left:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        for job in self.jobs:
            job.process.wait()
            print(f"--- {job.process.args}: {job.process.returncode}"[:600])
            print(job.tail())
        for child in set(psutil.Process().children()) - self._before:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, os.WNOHANG)


def assert_refused(box, job, *phrases, status=2):
    """One clear message, no traceback, and no rank started."""
    assert job.wait() == status
    assert job.err.startswith("nodelaunch: ") and job.err.count("\n") == 1, job.err
    for phrase in phrases:
        assert phrase in job.err
    assert not list((box.path / "marks").iterdir())
