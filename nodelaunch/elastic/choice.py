"""Chooses who decides a job's rounds: the node alone, or a rendezvous."""

from __future__ import annotations

import sys
from collections.abc import Callable

from nodelaunch.errors import LaunchError
from nodelaunch.node.job import NodeJob
from nodelaunch.node.node import Node
from nodelaunch.node.rounds import Rounds


def rounds_for(job: NodeJob) -> Callable[[Node], Rounds]:
    if not job.world.meets:
        return Rounds
    from importlib.util import find_spec

    from nodelaunch.elastic.rounds import ElasticRounds
    from nodelaunch.plan.meeting import plan_meeting

    meeting = plan_meeting(job.spec, job.world)
    job.warnings += [f"--rdzv_conf {key} has no effect" for key in meeting.unused_settings()]
    if not job.spec.dry_run and not find_spec("torch"):
        raise LaunchError(
            f"a rendezvous needs torch, which {sys.executable} lacks; install nodelaunch's extra "
            "named torch: pip install '.[torch]' in its clone"
        )
    return lambda node: ElasticRounds(node, meeting)
