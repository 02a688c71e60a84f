"""The testbed: real hosts in network namespaces, with real sshd and Slurm."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import psutil

from harness import ROOT, alive, need_program, need_root, until

TESTBED = str(ROOT / "scripts/testbed")


class Cluster:
    def __init__(self, nodes=3, slurm=False):
        need_root()
        for program in ("ip", "sshd", "pdsh", *(["slurmd"] if slurm else [])):
            need_program(program)
        self.folder = tempfile.mkdtemp(prefix="nodelaunch-testbed-", dir="/tmp")
        self.control("up", str(nodes), *(["--slurm"] if slurm else []))

    def control(self, *words):
        subprocess.run(
            [TESTBED, *words], env={**os.environ, "TESTBED_DIR": self.folder}, check=True
        )

    def on(self, host):
        """The words that run a command on this host, under the same pid."""
        return ["env", f"TESTBED_DIR={self.folder}", TESTBED, "on", host]

    def output(self, host, *command):
        return subprocess.check_output([*self.on(host), *command], text=True)

    def configure_slurm(self, name, value):
        path = Path(self.folder, "slurm/slurm.conf")
        path.write_text(re.sub(rf"(?m)^{name}=.*", f"{name}={value}", path.read_text()))
        self.output("login", "scontrol", "reconfigure")

    def await_empty_queue(self):
        try:
            until(lambda: not self.output("login", "squeue", "-h"), "the queue to empty", pause=0.2)
        finally:
            print(self.output("login", "scontrol", "show", "job"))  # shown if the test has failed

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.control("down")


def processes_in(box):
    """Whatever works in the test's folder, on any host: the hosts share one process table."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.cwd().startswith(str(box.path)) and alive(process):
                found.append(process)
    return found


def await_nothing_left(box):
    until(lambda: not processes_in(box), "every host to be clean")
