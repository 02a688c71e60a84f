"""The default command: supervise this node's ranks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.agent.job import NodeJob
from nodelaunch.agent.local import run_agent
from nodelaunch.cli.commands import COMMANDS
from nodelaunch.cli.parsing import parse
from nodelaunch.config.spec import Spec
from nodelaunch.errors import LaunchError
from nodelaunch.report.origins import tell_origins
from nodelaunch.report.text import describe_idle_flags, describe_world
from nodelaunch.wording import closest, quoted

HELP = """
usage: nodelaunch [FLAGS] SCRIPT [ARGS...]
       nodelaunch COMMAND --help

Start one process for each GPU of this node, and leave nothing running when the job ends.

  nodelaunch train.py --lr 3e-4
  nodelaunch --nproc_per_node 4 --max_restarts 3 train.py
  nodelaunch --nnodes 2:4 --rdzv_backend c10d --rdzv_endpoint boxa train.py
  nodelaunch --world_info=B64 --node_rank=1 --master_addr=boxa train.py

Commands:
  run      start a job on many hosts
  exec     run a tool that starts torchrun or deepspeed itself, with nodelaunch in their place
  check    prove that ranks can all-reduce, here or on many hosts
  submit   start a job on Slurm; then status, wait, logs and stop
  report   what has happened to a job, and where its time went
  signal   steer a running job; also restart and drain
  stacks   show where the ranks of a live job are
  clean    remove what a destroyed launcher has left

Also: nodelaunch --version, and eval "$(nodelaunch --completion bash)", or zsh.
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    spec = parse(Spec, argv, environ)
    return launch(spec, environ, typed=spec)


def launch(
    spec: Spec, environ: Mapping[str, str], result_folder: str = "", typed: Spec | None = None
) -> int:
    spec.check()
    tell_origins(spec)
    if spec.runs_file:
        _refuse_if_meant_for_a_command(spec)
    return run_here(spec, environ, result_folder=result_folder, typed=typed)


def run_here(
    spec: Spec,
    environ: Mapping[str, str],
    on_start: Callable[[], object] = lambda: None,
    result_folder: str = "",
    typed: Spec | None = None,
) -> int:
    """`typed` is the user's command line, unless another program has asked for the launch."""
    job = NodeJob(spec, environ)
    job.typed = None if job.is_submitted else typed
    job.result_folder = result_folder or job.result_folder
    if spec.dry_run:
        return _dry_run(job)
    with job.prepared():
        on_start()
        return run_agent(job)


def _refuse_if_meant_for_a_command(spec: Spec) -> None:
    script = spec.words[0]
    if spec.is_job_file:
        raise LaunchError(f"{quoted(script)} is a job file; give it to nodelaunch submit")
    if "." not in script and not os.path.exists(script):
        for command in closest(
            script, [*(COMMANDS.keys() - {"stop", "restart"}), "--help"]
        ):  # never one that stops ranks
            problem = f"there is no script {quoted(script)}, and a command must be the first word"
            raise LaunchError(f"{problem}; did you mean nodelaunch {command}?")


def _dry_run(job: NodeJob) -> int:
    from nodelaunch.report.plans import show_ranks

    spec, plan = job.spec, job.plan()
    notes = [f"would start {describe_world(plan)}", *describe_idle_flags(spec, plan)]
    if plan.world.has_rendezvous:
        notes.append("these ranks are provisional: a rendezvous settles them, and the master")
    for note in [*notes, *(f"warning: {warning}" for warning in (*job.warnings, *plan.warnings))]:
        print(f"nodelaunch: {note}", file=sys.stderr)
    print(show_ranks(plan.ranks, spec.json))
    return 0
