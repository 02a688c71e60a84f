"""A plan in words: as a job starts, and as --dry_run shows it."""

from __future__ import annotations

import json
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence

from nodelaunch.record.formats import rank_fields
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine
from nodelaunch.spec.plan import Plan, RankPlan
from nodelaunch.spec.secrets import is_secret
from nodelaunch.wording import endpoint, format_ranges, name_ranks, table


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


def plan_rows(ranks: Iterable[RankPlan]) -> list[Sequence[object]]:
    rows: list[Sequence[object]] = []
    for rank in ranks:
        cpus, nodes = (rank.binding.cpus, rank.binding.nodes) if rank.binding else ((), ())
        placement = (",".join(rank.devices), format_ranges(cpus), format_ranges(nodes))
        rows.append((rank.rank, rank.host, *(p or "-" for p in placement), shlex.join(rank.argv)))
    return rows


def show_plan(rows: Sequence[Sequence[object]], fields: Sequence[object], as_json: bool) -> str:
    if as_json:
        return json.dumps({"ranks": fields}, indent=2)
    return table([("rank", "host", "devices", "cores", "NUMA", "command"), *rows])


def show_ranks(ranks: Sequence[RankPlan], as_json: bool) -> str:
    return show_plan(plan_rows(ranks), [rank_fields(rank) for rank in ranks], as_json)
