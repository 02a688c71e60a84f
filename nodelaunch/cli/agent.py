"""The default command: supervise this node's ranks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.host.machine import dlts_variables, read_machine
from nodelaunch.node.agent import run_agent
from nodelaunch.node.job import Job
from nodelaunch.node.node import Node
from nodelaunch.node.rounds import Rounds
from nodelaunch.plan.spec import Spec
from nodelaunch.report.text import describe_idle_flags, describe_world

HELP = """
usage: nodelaunch [FLAGS] SCRIPT [ARGS...]

Start one process for each GPU of this node, and leave nothing running when the job ends.

  nodelaunch train.py --lr 3e-4
  nodelaunch --nproc_per_node 4 train.py
  nodelaunch --world_info=B64 --node_rank=1 --master_addr=boxa train.py
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    spec = parse(Spec, argv, environ)
    spec.check()
    job = make_job(spec, environ)
    rounds = rounds_for(job)
    return _dry_run(job) if spec.dry_run else run_agent(job, rounds)


def make_job(spec: Spec, environ: Mapping[str, str]) -> Job:
    if spec.enable_elastic_training:
        environ = {**environ, **dlts_variables(environ.get("NODELAUNCH_SYSROOT", ""))}
    return Job(spec, read_machine(environ, spec.binds))


def rounds_for(job: Job) -> Callable[[Node], Rounds]:
    if not job.world.meets:
        return Rounds
    from nodelaunch.elastic.rounds import ElasticRounds, check_torch
    from nodelaunch.plan.meeting import plan_meeting

    meeting = plan_meeting(job.spec, job.world)
    job.warnings += [f"--rdzv_conf {key} has no effect" for key in meeting.unused_settings()]
    if not job.spec.dry_run:
        check_torch()
    return lambda node: ElasticRounds(node, meeting)


def _dry_run(job: Job) -> int:
    from nodelaunch.report.plans import plan_json, plan_table

    spec, plan = job.spec, job.plan()
    notes = [f"would start {describe_world(plan)}", *describe_idle_flags(spec, plan)]
    if plan.world.meets:
        notes.append("these ranks are provisional: a rendezvous settles them, and the master")
    for note in [*notes, *(f"warning: {warning}" for warning in plan.warnings)]:
        print(f"nodelaunch: {note}", file=sys.stderr)
    print(plan_json(plan.ranks) if spec.json else plan_table(plan.ranks))
    return 0
