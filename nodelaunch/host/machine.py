"""Gathers the facts that a plan needs."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from nodelaunch.host.asking import ask
from nodelaunch.host.gpus import read_gpus
from nodelaunch.host.programs import which
from nodelaunch.host.topology import allowed_cpus, read_topology
from nodelaunch.plan.machine import Machine, Numactl


def read_machine(environ: Mapping[str, str], binding: bool = False) -> Machine:
    root = environ.get("NODELAUNCH_SYSROOT", "")
    cpus = len(allowed_cpus(root))
    machine = Machine(os.uname().nodename, sys.executable, environ, cpus, read_gpus(root))
    if not binding:
        return machine
    return machine._replace(topology=read_topology(root), numactl=_try_numactl(environ))


def _try_numactl(environ: Mapping[str, str]) -> Numactl:
    """Containers often refuse memory policies, and numactl then refuses to run the rank."""
    path = which("numactl", environ)
    if not path:
        return Numactl(problem="numactl is not installed")
    if problem := ask([path, "-m", "all", "/bin/sh", "-c", ":"], environ, timeout=10).problem:
        return Numactl(problem=f"numactl was refused ({problem})")
    return Numactl(path)
