"""The default command: supervise this node's ranks."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.host.machine import read_machine
from nodelaunch.node.agent import run_agent
from nodelaunch.node.job import Job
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
    job = Job(spec, read_machine(environ, spec.binds))
    return _dry_run(job) if spec.dry_run else run_agent(job)


def _dry_run(job: Job) -> int:
    from nodelaunch.report.plans import plan_json, plan_table

    spec, plan = job.spec, job.plan()
    notes = [f"would start {describe_world(plan)}", *describe_idle_flags(spec)]
    for note in [*notes, *(f"warning: {warning}" for warning in plan.warnings)]:
        print(f"nodelaunch: {note}", file=sys.stderr)
    print(plan_json(plan.ranks) if spec.json else plan_table(plan.ranks))
    return 0
