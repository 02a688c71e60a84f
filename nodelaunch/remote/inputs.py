"""Reads the files that describe a run: the hostfile and the env files."""

from __future__ import annotations

import os
from collections.abc import Mapping

from nodelaunch.errors import LaunchError, quoted
from nodelaunch.plan.envfile import Setting, parse_env_file
from nodelaunch.plan.hosts import Host, parse_host_list, parse_hostfile, select_hosts
from nodelaunch.plan.runspec import RunSpec
from nodelaunch.plan.typedtext import decode

_DEFAULT_HOSTFILE = "/job/hostfile"
_LARGEST = 16 << 20


def read_typed_file(path: str, what: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        problem = f"cannot read the {what} {quoted(path, 300)} ({error.strerror})"
        raise LaunchError(f"{problem}; check its path") from None
    if len(data) > _LARGEST:
        raise LaunchError(f"the {what} {quoted(path, 300)} is over 16 MiB; check its path")
    return decode(data)


def find_hosts(spec: RunSpec, environ: Mapping[str, str]) -> list[Host]:
    path, allocation = spec.hostfile, environ.get("SLURM_JOB_NODELIST")
    if path is None and not spec.host and not spec.standalone and os.path.isfile(_DEFAULT_HOSTFILE):
        path = _DEFAULT_HOSTFILE
    if spec.host:
        hosts = parse_host_list(spec.host)
    elif path:
        hosts = parse_hostfile(read_typed_file(path, "hostfile"), path)
    elif path is None and allocation and not spec.standalone:
        hosts = parse_host_list(allocation, "SLURM_JOB_NODELIST")
    else:
        hosts = [Host("localhost")]
    return select_hosts(spec, hosts)


def is_this_host(host: Host) -> bool:
    return not host.user and host.name in ("localhost", "127.0.0.1", os.uname().nodename)


def read_env_files(environ: Mapping[str, str]) -> list[Setting]:
    """The one in the home directory, then the one here, which wins."""
    named = environ.get("DS_ENV_FILE") or environ.get("DS_ENV")
    paths = [
        os.path.join(folder, named or ".deepspeed_env") for folder in (environ.get("HOME", ""), "")
    ]
    found = {os.path.realpath(path): path for path in paths if os.path.exists(path)}
    if named and not found:
        raise LaunchError(f"the env file {quoted(named, 300)} does not exist; check DS_ENV_FILE")
    return [
        s
        for path in found.values()
        for s in parse_env_file(read_typed_file(path, "env file"), path)
    ]
