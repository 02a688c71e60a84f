"""nodelaunch check: prove that ranks can all-reduce, and find the host, device or link that fails
or is slow.
"""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from nodelaunch.cli.run import main as run_main
from nodelaunch.cli.run import parse_run
from nodelaunch.diagnose.selftest import MARK
from nodelaunch.errors import LaunchError
from nodelaunch.remote.hosts import find_hosts
from nodelaunch.spec.commandflags import CheckSpec, RunSpec
from nodelaunch.wording import quoted, table

# A GPU is slow below this share of its kind's median. Sound ones differ by a few percent.
_SLOW_GPU = 0.8
_SLOW_CPU = 0.4  # cores are shared, and their clocks vary
# A share of the fastest link, not the median: one slow host slows two of three links.
_SLOW_LINK = 0.4
HELP = """
usage: nodelaunch check [FLAGS]

Time a matmul and an all-reduce, here or on the hosts that run's flags name, describe each host, and
name a slow device or link. If the all-reduce fails, test the hosts in pairs to find the bad one.

  nodelaunch check
  nodelaunch check --hostfile hosts --json
"""
_VERSION = 1  # of the JSON
_COLUMNS = {
    "versions": "nodelaunch, Python, torch",
    "devices": "devices",
    "address": "address",
    "shm": "/dev/shm free",
    "files": "open files",
    "memlock": "memlock",
}


class Matmul(NamedTuple):
    host: str
    rank: int
    device: str  # such as cuda:3
    model: str
    flops: float


class Slow(NamedTuple):
    kind: str  # "device" or "link"
    hosts: tuple[str, ...]
    rank: int | None
    summary: str


def find_slow_devices(timings: Sequence[Matmul]) -> Iterator[Slow]:
    for model in dict.fromkeys(timing.model for timing in timings):
        alike = [timing for timing in timings if timing.model == model]
        usual = statistics.median_high(timing.flops for timing in alike)
        for host, rank, device, _, flops in alike:
            if flops < usual * (_SLOW_CPU if device == "cpu" else _SLOW_GPU):
                speed = f"multiplies matrices at {flops / usual:.0%} of the usual speed"
                yield Slow("device", (host,), rank, f"{device} of {host} (rank {rank}) {speed}")


def find_slow_links(rates: Mapping[tuple[str, str], float]) -> Iterator[Slow]:
    """`rates` are between each host and the next, in a ring. A host with two slow links is slow."""
    best = max(rates.values(), default=0)
    slow = {pair: rate for pair, rate in rates.items() if rate < best * _SLOW_LINK}
    hosts = [host for host, _ in slow if any(host == other for _, other in slow)]
    for host in hosts:
        share = max(rate for pair, rate in slow.items() if host in pair) / best
        speed = f"all-reduces with both its neighbours at {share:.0%} of the best speed"
        yield Slow("link", (host,), None, f"{host} {speed}")
    for pair, rate in slow.items():
        if not set(pair).intersection(hosts):
            speed = f"all-reduces at {rate / best:.0%} of the best speed"
            yield Slow("link", pair, None, f"the link between {' and '.join(pair)} {speed}")


Facts = dict[str, Any]


class Trial(NamedTuple):
    status: int
    facts: dict[int, Facts]  # by node rank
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
        flags = spec.narrow(RunSpec).replace(json=None)
        if names:  # whichever host comes first is then the master
            unset = dict.fromkeys(("num_nodes", "nnodes", "master_addr", "master_port"))
            flags = flags.replace(include="@".join(filters[name] for name in names), **unset)
        return _run(_selftest(spec, flags), environ)

    if spec.dry_run:
        return run_main(_selftest(spec, spec.narrow(RunSpec)), environ)
    whole, names = attempt(), list(filters)
    hosts_facts = {name: whole.facts.get(node, {}) for node, name in enumerate(names)}
    slow, bad = _find_slow(hosts_facts), list[str]()
    say = partial(print, file=sys.stderr if spec.json else sys.stdout, flush=True)
    # With no facts the check never began, and the job's report says why.
    if whole.facts and not spec.json:
        say(_tabulate(hosts_facts))
    if whole.status:
        print(whole.report, file=sys.stderr)
    elif not spec.json:
        say("\n".join(["the all-reduce works", *(f"slow: {each.summary}" for each in slow)]))
    if whole.status and whole.facts and len(names) > 1:
        say("the all-reduce failed; testing the hosts in pairs")
        bad, verdict = _find_bad_hosts(names, lambda group: not attempt(group).status)
        say(verdict)
    if spec.json:
        print(json.dumps(_as_json(whole, hosts_facts, slow, bad), indent=2))
    return min(whole.status, 1) if whole.facts else whole.status


def _matmuls(host: str, facts: Facts) -> list[Matmul]:
    return sorted(Matmul(host, *timing) for timing in facts.get("matmuls", ()))


def _find_slow(hosts: Mapping[str, Facts]) -> list[Slow]:
    names = [name for name, facts in hosts.items() if facts]
    ring = zip(names, [*names[1:], *names[:1]], strict=True)
    rates = {pair: hosts[pair[0]]["to_next"] for pair in ring if "to_next" in hosts[pair[0]]}
    timings = [timing for name in names for timing in _matmuls(name, hosts[name])]
    return [*find_slow_devices(timings), *find_slow_links(rates)]


def _tabulate(hosts: Mapping[str, Facts]) -> str:
    rows = [["host", *_COLUMNS.values(), "slowest matmul", "all-reduce"]]
    for name, facts in hosts.items():
        flops = min((timing.flops for timing in _matmuls(name, facts)), default=0)
        rate = facts.get("bandwidth")
        rows.append([name, *(facts.get(key, "-") for key in _COLUMNS)])
        rows[-1].append(f"{flops / 1e12:.3g} TFLOPS" if flops else "-")
        rows[-1].append("-" if rate is None else f"{rate / 1e9:.2f} GB/s" if rate else "one rank")
    return table(rows)


def _as_json(
    whole: Trial, hosts: Mapping[str, Facts], slow: Sequence[Slow], bad: Sequence[str]
) -> dict[str, object]:
    described = [
        {
            "host": name,
            **{key: facts.get(key) for key in _COLUMNS},
            "all_reduce_bytes_per_second": facts.get("bandwidth") or None,
            "to_next_host_bytes_per_second": facts.get("to_next"),
            "matmuls": [timing._asdict() for timing in _matmuls(name, facts)],
        }
        for name, facts in hosts.items()
    ]
    return {
        "version": _VERSION,
        "ok": not whole.status,
        "error": whole.report if whole.status else None,
        "hosts": described,
        "slow": [each._asdict() for each in slow],
        "bad_hosts": bad,
    }


def _selftest(spec: CheckSpec, flags: RunSpec) -> list[str]:
    quietly = flags.replace(module=1, no_local_rank=1, quiet=1, no_defaults=1)
    # These folders belong to the real job.
    quietly = quietly.replace(snapshot_dir=None, resume_from=None)
    return [*quietly.argv(), "nodelaunch.diagnose.selftest", str(spec.timeout)]


def _run(argv: Sequence[str], environ: Mapping[str, str]) -> Trial:
    command = [sys.executable, "-m", "nodelaunch", "run", *argv]
    # Should we be killed, the reader of its output is gone, and that stops it.
    done = subprocess.run(command, env=environ, capture_output=True, text=True, errors="replace")
    facts: dict[int, Facts] = {}
    for line in done.stdout.splitlines():
        if MARK in line:
            told = json.loads(line.partition(MARK)[2])
            own = facts.setdefault(told["node"], {"matmuls": []})
            own["matmuls"] += [told.pop("matmul")] if "matmul" in told else []
            own.update(told)
    _, first, rest = done.stderr.partition("nodelaunch: first failure")
    return Trial(done.returncode, facts, (first + rest or done.stderr).rstrip())


def _find_bad_hosts(
    names: list[str], works: Callable[[Sequence[str]], bool]
) -> tuple[list[str], str]:
    """With a sentence that says so."""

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
        network = "" if bad else ": suspect the network between them"
        return bad, f"no pair works, and {alone}{network}"
    partners, suspects = sorted(good), [name for name in names if name not in good]
    while suspects:  # Each suspect gets its own good host, as two jobs cannot share a GPU.
        good |= passing([list(pair) for pair in zip(partners, suspects, strict=False)])
        suspects = suspects[len(partners) :]
    if bad := [name for name in names if name not in good]:
        return bad, f"bad: {', '.join(bad)} (fails beside a host that works with another)"
    return [], "every host works in a pair, so the fault shows only with more hosts, or at times"
