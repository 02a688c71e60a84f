"""nodelaunch check: prove that ranks can all-reduce, and find the host that cannot."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from nodelaunch.cli.run import main as run_main
from nodelaunch.cli.run import parse_run
from nodelaunch.config.options import Group
from nodelaunch.config.runspec import RunSpec
from nodelaunch.config.values import seconds
from nodelaunch.errors import LaunchError
from nodelaunch.remote.inputs import find_hosts
from nodelaunch.remote.selftest import MARK
from nodelaunch.wording import quoted, table

HELP = """
usage: nodelaunch check [FLAGS]

Run a built-in all-reduce, here or on the hosts that run's flags name, and describe each host.
If it fails, test the hosts in pairs to find the bad one.

  nodelaunch check
  nodelaunch check --hostfile hosts
"""
_COLUMNS = {
    "versions": "nodelaunch, Python, torch",
    "devices": "devices",
    "address": "address",
    "shm": "/dev/shm free",
    "files": "open files",
    "memlock": "memlock",
    "bandwidth": "all-reduce",
}


class CheckSpec(RunSpec):
    timeout = Group("The check").value("SECONDS", seconds, 60.0, "For each collective.")


class Trial(NamedTuple):
    status: int
    facts: dict[int, dict[str, Any]]  # by node rank
    report: str


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    spec = parse_run(CheckSpec, argv, environ)
    if spec.words:
        raise LaunchError(f"check runs a program of its own; drop {quoted(spec.words[0])}")
    hosts = find_hosts(spec, environ)
    filters = {
        host.name: ":".join(filter(None, (host.name, ",".join(host.only)))) for host in hosts
    }

    def attempt(names: Sequence[str] = ()) -> Trial:
        flags = spec.narrow(RunSpec)
        if names:  # whichever host comes first is then the master
            unset = dict.fromkeys(("num_nodes", "nnodes", "master_addr", "master_port"))
            flags = flags.replace(include="@".join(filters[name] for name in names), **unset)
        return _run(_selftest(spec, flags), environ)

    if spec.dry_run:
        return run_main(_selftest(spec, spec.narrow(RunSpec)), environ)
    whole, names = attempt(), list(filters)
    if not whole.facts:  # it never began, and the report says which hosts are to blame
        print(whole.report, file=sys.stderr)
        return whole.status
    rows = [
        [n, *(whole.facts.get(i, {}).get(k, "-") for k in _COLUMNS)] for i, n in enumerate(names)
    ]
    print(table([["host", *_COLUMNS.values()], *rows]), flush=True)
    if not whole.status:
        print("the all-reduce works")
        return 0
    print(whole.report, file=sys.stderr)
    if len(names) > 1:
        print("the all-reduce failed; testing the hosts in pairs", flush=True)
        print(_find_bad_hosts(names, lambda group: not attempt(group).status))
    return 1


def _selftest(spec: CheckSpec, flags: RunSpec) -> list[str]:
    quietly = flags.replace(module=1, no_local_rank=1, quiet=1)
    return [*quietly.argv(), "nodelaunch.remote.selftest", str(spec.timeout)]


def _run(argv: Sequence[str], environ: Mapping[str, str]) -> Trial:
    command = [sys.executable, "-m", "nodelaunch", "run", *argv]
    # Should we be killed, the reader of its output is gone, and that stops it.
    done = subprocess.run(command, env=environ, capture_output=True, text=True, errors="replace")
    facts: dict[int, dict[str, Any]] = {}
    for line in done.stdout.splitlines():
        if MARK in line:
            told = json.loads(line.partition(MARK)[2])
            facts.setdefault(told["node"], {}).update(told)
    _, first, rest = done.stderr.partition("nodelaunch: first failure")
    return Trial(done.returncode, facts, (first + rest or done.stderr).rstrip())


def _find_bad_hosts(names: list[str], works: Callable[[Sequence[str]], bool]) -> str:
    def passing(groups: list[list[str]]) -> set[str]:
        with ThreadPoolExecutor(16) as pool:
            results = zip(groups, pool.map(works, groups), strict=True)
            return {name for group, passed in results if passed for name in group}

    good: set[str] = set()
    for shift in range(3 if len(names) > 2 else 0):  # until some pair works
        turned = names[shift:] + names[:shift]
        if good := passing([turned[n : n + 2] for n in range(0, len(turned) - 1, 2)]):
            break
    if not good:
        bad = [name for name in names if name not in passing([[name]])]
        alone = f"{', '.join(bad)} fails even alone" if bad else "each host works alone"
        return f"no pair works, and {alone}" + ("" if bad else ": suspect the network between them")
    partners, suspects = sorted(good), [name for name in names if name not in good]
    while suspects:  # each with a good host of its own, as two jobs cannot share a GPU
        good |= passing([list(pair) for pair in zip(partners, suspects, strict=False)])
        suspects = suspects[len(partners) :]
    if bad := [name for name in names if name not in good]:
        return f"bad: {', '.join(bad)} (fails beside a host that works with another)"
    return "every host works in a pair, so the fault shows only with more hosts, or only at times"
