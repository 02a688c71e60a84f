"""Gathers the facts that a plan needs."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping

from nodelaunch.host.allocation import read_allocation
from nodelaunch.host.cgroups import read_cpu_quota
from nodelaunch.host.files import list_folder, read_text
from nodelaunch.host.gpus import read_gpus
from nodelaunch.host.programs import which
from nodelaunch.host.queries import ask
from nodelaunch.host.topology import allowed_cpus, read_topology
from nodelaunch.plan.machine import Machine, Numactl


def read_machine(environ: Mapping[str, str], binding: bool = False) -> Machine:
    root = environ.get("NODELAUNCH_SYSROOT", "")
    cpus, quota = len(allowed_cpus(root)), read_cpu_quota(root)
    machine = Machine(
        host=os.uname().nodename,
        python=sys.executable,
        environ=environ,
        cpus=min(cpus, quota or cpus),
        gpus=read_gpus(root, environ),
        allocation=read_allocation(environ),
        cpu_quota=quota if quota and quota < cpus else None,
        torch=_read_torch_version(environ),
    )
    if "JOB_COMPLETION_INDEX" in environ:
        from nodelaunch.host.kubernetes import name_first_pod

        machine = machine._replace(first_pod=name_first_pod(root, environ, machine.host))
    if not binding:
        return machine
    return machine._replace(topology=read_topology(root), numactl=_try_numactl(environ))


def _read_torch_version(environ: Mapping[str, str]) -> str:
    """From its files, as importing it takes seconds."""
    folders = sys.path[1:]
    if python := environ.get("PYTHON_EXEC"):
        lib = os.path.dirname(os.path.dirname(which(python, environ) or python)) + "/lib"
        folders = [f"{lib}/{name}/site-packages" for name in list_folder(lib) if "python" in name]
    for folder in filter(None, (*environ.get("PYTHONPATH", "").split(":"), *folders)):
        text = read_text(f"{folder}/torch/version.py")
        if text and (found := re.search(r"""(?m)^__version__ = ['"](\d+\.\d+[\w.+]*)""", text)):
            return found[1]
    return ""


def _try_numactl(environ: Mapping[str, str]) -> Numactl:
    """Containers often refuse memory policies, and numactl then refuses to run the rank."""
    path = which("numactl", environ)
    if not path:
        return Numactl(problem="numactl is not installed")
    if problem := ask([path, "-m", "all", "/bin/sh", "-c", ":"], environ, timeout=10).problem:
        return Numactl(problem=f"numactl was refused ({problem})")
    return Numactl(path)
