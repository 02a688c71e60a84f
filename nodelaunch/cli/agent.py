"""The default command: supervise this node's ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.node.agent import run_agent
from nodelaunch.plan.spec import Spec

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
    return run_agent(spec, environ)
