"""Makes a node's job, and chooses who decides its rounds: the node alone, or a rendezvous."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

from nodelaunch.errors import LaunchError
from nodelaunch.host.allocation import has_uneven_gpus
from nodelaunch.host.machine import dlts_variables, read_machine
from nodelaunch.node.job import Job
from nodelaunch.node.node import Node
from nodelaunch.node.rounds import Rounds
from nodelaunch.plan.spec import Spec


def make_job(spec: Spec, environ: Mapping[str, str], led: bool = False) -> Job:
    """`led` says that a driver ties this agent to the job's others."""
    if spec.enable_elastic_training:
        environ = {**environ, **dlts_variables(environ.get("NODELAUNCH_SYSROOT", ""))}
    machine = read_machine(environ, spec.binds)
    if _counts_on_even_nodes(spec, environ):
        machine = machine._replace(uneven_gpus=has_uneven_gpus(environ))
    job = Job(spec, machine)
    world = job.world
    if spec.hang_timeout and world.size > len(world.local_ranks) and not (led or world.meets):
        job.warnings.append(
            "--hang_timeout sees only this agent's ranks: they must print, or call heartbeat()"
        )
    return job


def _counts_on_even_nodes(spec: Spec, environ: Mapping[str, str]) -> bool:
    """Whether this is one srun task of several, each of which counts its own node's GPUs."""
    if spec.world_info or spec.is_torchrun or spec.nproc_per_node or spec.wants_rendezvous:
        return False
    nodes = environ.get("SLURM_STEP_NUM_NODES", "1")
    is_step = {"SLURM_JOB_ID", "SLURM_GPUS_ON_NODE"} <= environ.keys() and nodes != "1"
    was_even = "SLURM_GPUS_PER_NODE" in environ or "SLURM_GPUS_PER_TASK" in environ
    return is_step and not was_even and environ.get("SLURM_STEP_NUM_TASKS") == nodes


def rounds_for(job: Job) -> Callable[[Node], Rounds]:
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
