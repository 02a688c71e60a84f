"""The launcher's opening and closing words."""

from __future__ import annotations

import signal
import sys
import time
from collections.abc import Mapping, Sequence

from nodelaunch.config.ranges import format_ranges, name_ranks
from nodelaunch.config.spec import Spec
from nodelaunch.host.processes import Process
from nodelaunch.plan.machine import Machine
from nodelaunch.plan.ranks import Plan
from nodelaunch.protocol.cause import Cause
from nodelaunch.report.blame import failed_by_itself, lost_peer
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import RankEnd, describe_exit, status_of
from nodelaunch.report.secrets import is_secret
from nodelaunch.wording import endpoint


def describe_world(plan: Plan) -> str:
    world = plan.world
    ranks = name_ranks(rank.rank for rank in plan.ranks)
    origin = f" ({world.origin})" if world.origin else ""
    master = endpoint(world.master_addr, world.master_port)
    return f"{ranks} of {world.size} on {world.host}{origin}, master {master}"


def describe_versions(machine: Machine) -> str:
    python = "Python {}.{}.{}".format(*sys.version_info)
    python = f"Python at {other}" if (other := machine.environ.get("PYTHON_EXEC")) else python
    return f"{python}, " + (f"torch {machine.torch}" if machine.torch else "no torch")


def describe_idle_flags(spec: Spec, plan: Plan) -> list[str]:
    attempt = plan.attempt
    idle = spec.idle_flags(
        plan.world.has_rendezvous, bool(attempt.log_folder), attempt.has_job_folder
    )
    return [f"{flag} has no effect on this job" for flag in idle]


def describe_start(spec: Spec, plan: Plan, environ: Mapping[str, str]) -> list[str]:
    lines = [f"starting {describe_world(plan)}", *describe_idle_flags(spec, plan)]
    if plan.attempt.log_folder:
        lines.append(f"logs are in {plan.attempt.log_folder}")
    nccl = [name for name in sorted(environ) if name.startswith(("NCCL", "TORCH_NCCL"))]
    if nccl:
        lines.append(" ".join(f"{n}={'<hidden>' if is_secret(n) else environ[n]}" for n in nccl))
    for rank in plan.ranks:
        if rank.binding:
            cpus, nodes = format_ranges(rank.binding.cpus), format_ranges(rank.binding.nodes)
            lines.append(f"rank {rank.rank} is bound to CPUs {cpus} (NUMA node {nodes})")
    return lines


def describe_cause(cause: Cause) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(cause.time))
    lines = [
        f"first failure, at {when}: {cause.summary}" if cause.kind == "rank" else cause.summary
    ]
    lines += [f"    {line}".rstrip() for line in cause.error.splitlines()]
    lines += [f"  > {note}" for note in cause.notes]
    return "\n".join(lines)


def fates(ranks: Sequence[RankEnd], cause: Cause | None) -> tuple[tuple[str, tuple[int, ...]], ...]:
    found: dict[str, list[int]] = {}
    for rank in ranks:
        found.setdefault(_fate(rank, cause), []).append(rank.rank)
    return tuple((fate, tuple(numbers)) for fate, numbers in found.items())


def _fate(rank: RankEnd, cause: Cause | None) -> str:
    if rank.code is None:
        return "did not end"
    if signal.SIGKILL in rank.sent:
        return "did not stop in time and got SIGKILL from nodelaunch"
    if rank.code and lost_peer(rank):
        return "followed with errors about a lost peer"
    if cause and cause.kind == "signal" and status_of(rank.code) == cause.status:
        return "stopped when told to"  # maybe not by us: Slurm signals every process of a step
    if failed_by_itself(rank):
        said = last_words(rank.stderr).last_line[:200]
        return f"also failed ({said or describe_exit(rank.code)})"
    if rank.sent and rank.code > 0 and rank.code - 128 not in rank.sent:
        words = last_words(rank.stderr)  # such as a checkpoint that could not be saved
        said = f" ({words.last_line[:200]})" if words.is_final else ""
        return f"{describe_exit(rank.code)} when told to stop{said}"
    return "stopped when told to" if rank.sent else "had finished"


def describe_survivors(survivors: Sequence[Process]) -> str:
    names = ", ".join(f"{p.name} (pid {p.pid}, state {p.state})" for p in survivors[:20])
    return (
        f"still there after SIGKILL: {names}; a process in state D is stuck in a driver or a "
        "file system, and any other belongs to another user"
    )
