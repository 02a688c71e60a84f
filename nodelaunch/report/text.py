"""The launcher's opening and closing words."""

from __future__ import annotations

import signal
import time
from collections.abc import Mapping, Sequence
from itertools import pairwise, zip_longest

from nodelaunch.host.processes import Process
from nodelaunch.plan.ranges import format_ranges, name_ranks
from nodelaunch.plan.ranks import Plan
from nodelaunch.plan.spec import Spec
from nodelaunch.report.blame import failed_by_itself, lost_peer
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import Cause, Outcome, RankEnd, describe_exit, status_of
from nodelaunch.report.secrets import is_secret
from nodelaunch.wording import endpoint


def describe_world(plan: Plan) -> str:
    world = plan.world
    ranks = name_ranks(rank.rank for rank in plan.ranks)
    origin = f" ({world.origin})" if world.origin else ""
    master = endpoint(world.master_addr, world.master_port)
    return f"{ranks} of {world.size} on {world.host}{origin}, master {master}"


def describe_idle_flags(spec: Spec, plan: Plan) -> list[str]:
    return [f"{flag} has no effect on this job" for flag in spec.idle_flags(plan.world.meets)]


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


def describe_outcome(outcome: Outcome) -> list[str]:
    paragraphs = []
    if cause := outcome.cause:
        paragraphs.append(describe_cause(cause))
        if rest := describe_the_rest(cause, outcome.ranks):
            paragraphs.append(rest)
    if outcome.survivors:
        paragraphs.append(describe_survivors(outcome.survivors))
    return paragraphs


def describe_cause(cause: Cause) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(cause.time))
    lines = [
        f"first failure, at {when}: {cause.summary}" if cause.kind == "rank" else cause.summary
    ]
    lines += [f"    {line}".rstrip() for line in cause.error.splitlines()]
    lines += [f"  > {note}" for note in cause.notes]
    return "\n".join(lines)


def describe_attempts(attempts: Sequence[Outcome]) -> str:
    lines = []
    for outcome, following in zip_longest(attempts, attempts[1:]):
        line = f"  attempt {outcome.attempt} ran {outcome.failed - outcome.started:.1f} s"
        if following:
            line += f", and the next started {following.started - outcome.failed:.2f} s later"
        success = "succeeded on this node" if following else "succeeded"
        lines.append(f"{line}: {outcome.cause.summary if outcome.cause else success}")
    return "\n".join([f"{len(attempts)} attempts, with {_describe_gaps(attempts)}:", *lines])


def _describe_gaps(attempts: Sequence[Outcome]) -> str:
    """Says exactly what it counts: we cannot see a script's steps, nor the work that it redoes."""
    if not attempts[-1].first_output:
        gaps = sum(after.started - before.failed for before, after in pairwise(attempts))
        return f"{gaps:.2f} s from each failure to the next start, in all"
    spoken = [attempts[0], *(outcome for outcome in attempts[1:] if outcome.first_output)]
    gaps = sum(after.first_output - before.last_sign for before, after in pairwise(spoken))
    return f"{gaps:.2f} s from the last progress before each failure to the first output after it"


def describe_the_rest(cause: Cause, ranks: Sequence[RankEnd]) -> str:
    """One line for all the ranks that are not the cause."""
    rest = [rank for rank in ranks if (rank.rank, rank.pid) != (cause.rank, cause.pid)]
    return "; ".join(
        f"{name_ranks(numbers)} {fate}" for fate, numbers in fates(rest, cause).items()
    )


def fates(ranks: Sequence[RankEnd], cause: Cause | None) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for rank in ranks:
        found.setdefault(_fate(rank, cause), []).append(rank.rank)
    return found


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
