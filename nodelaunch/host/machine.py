"""Gathers the facts that a plan needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from nodelaunch.host.gpus import read_gpus
from nodelaunch.host.programs import which
from nodelaunch.host.sysfs import read_text
from nodelaunch.host.topology import allowed_cpus, read_topology
from nodelaunch.plan.machine import Machine, Numactl


def inherited_environment() -> dict[str, str]:
    """The environment as it was given to us: in the C locale, Python adds an LC_CTYPE."""
    environ = dict(os.environ)
    try:
        with open("/proc/self/environ", "rb") as file:
            given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
    except OSError:
        return environ
    environ.pop("LC_CTYPE", None)
    if given:
        environ["LC_CTYPE"] = os.fsdecode(given[0].partition(b"=")[2])
    return environ


def with_interpreter_on_path(environ: Mapping[str, str]) -> dict[str, str]:
    """So that ranks find the tools of an environment that was never activated."""
    folder, path = os.path.dirname(sys.executable), environ.get("PATH", os.defpath)
    return {**environ, "PATH": path if folder in path.split(":") else f"{folder}:{path}"}


def dlts_variables(root: str) -> dict[str, str]:
    """On DLTS clusters, DeepSpeed's elastic mode passes these two on from the pod's file."""
    lines = read_text(f"{root}/dlts-runtime/env/pod.env").splitlines()
    pairs = (line.strip().removeprefix("export ").partition("=") for line in lines)
    return {
        name: value for name, _, value in pairs if name in ("FC_TASKROLE_NAME", "FC_TASK_INDEX")
    }


def read_machine(environ: Mapping[str, str], binding: bool = False) -> Machine:
    root = environ.get("NODELAUNCH_SYSROOT", "")
    cpus = len(allowed_cpus(root))
    machine = Machine(os.uname().nodename, sys.executable, environ, cpus, read_gpus(root))
    if not binding:
        return machine
    return machine._replace(topology=read_topology(root), numactl=_try_numactl(environ))


def _try_numactl(environ: Mapping[str, str]) -> Numactl:
    """Containers often refuse memory policies, and numactl then refuses to run the rank."""
    import subprocess

    path = which("numactl", environ)
    if not path:
        return Numactl(problem="numactl is not installed")
    try:
        trial = subprocess.run(
            [path, "-m", "all", "/bin/sh", "-c", ":"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Numactl(problem=f"numactl does not run ({error})")
    if trial.returncode:
        said = trial.stderr.decode(errors="replace").strip().partition("\n")[0]
        return Numactl(problem=f"numactl was refused ({said or trial.returncode})")
    return Numactl(path)
