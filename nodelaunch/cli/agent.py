"""The default command: supervise this node's ranks, for the user or for another program."""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

from nodelaunch.agent.setup import JobSetup
from nodelaunch.agent.starter import run_agent
from nodelaunch.cli.commands import COMMANDS
from nodelaunch.cli.parsing import parse
from nodelaunch.errors import LaunchError
from nodelaunch.record.plans import describe_idle_flags, describe_world, show_ranks
from nodelaunch.record.runrecord import write_result
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.tasks import is_submitted
from nodelaunch.spec.variables import CALL
from nodelaunch.system.defaults import apply_defaults, tell_origins
from nodelaunch.system.feature import Starter
from nodelaunch.system.files import remove_folder
from nodelaunch.system.signals import cause_now
from nodelaunch.system.tree import die_with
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
  run        start a job on many hosts
  exec       run a tool that starts torchrun or deepspeed itself, with nodelaunch in their place
  check      prove that ranks can all-reduce, here or on many hosts
  submit     start a job on Slurm; then status, wait, logs and stop
  report     what has happened to a job, and where its time went
  snapshots  list the steps that a job has kept, or export one
  signal     steer a running job; also restart and drain
  stacks     show where the ranks of a live job are
  clean      remove what a destroyed launcher has left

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
    starter, features = Starter(typed=typed), []
    if is_submitted(environ):
        from nodelaunch.slurm.agent import SubmittedJob, describe_starter

        starter, features = describe_starter(spec, environ), [SubmittedJob]
    job = JobSetup(spec, environ, starter._replace(result_folder=result_folder))
    if spec.dry_run:
        return _dry_run(job)
    with job.prepared():
        on_start()
        return run_agent(job, features)


def _refuse_if_meant_for_a_command(spec: Spec) -> None:
    script = spec.words[0]
    if spec.is_job_file:
        raise LaunchError(f"{quoted(script)} is a job file; give it to nodelaunch submit")
    if "." not in script and not os.path.exists(script):
        harmless = COMMANDS.keys() - {"stop", "restart"}  # never suggest one that stops ranks
        for command in closest(script, [*harmless, "--help"]):
            problem = f"there is no script {quoted(script)}, and a command must be the first word"
            raise LaunchError(f"{problem}; did you mean nodelaunch {command}?")


def _dry_run(job: JobSetup) -> int:
    spec, plan = job.spec, job.plan()
    notes = [f"would start {describe_world(plan)}", *describe_idle_flags(spec, plan)]
    if plan.world.has_rendezvous:
        notes.append("these ranks are provisional: a rendezvous settles them, and the master")
    for note in [*notes, *(f"warning: {warning}" for warning in (*job.warnings, *plan.warnings))]:
        print(f"nodelaunch: {note}", file=sys.stderr)
    print(show_ranks(plan.ranks, spec.json))
    return 0


def torchrun(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    """Left to itself torchrun starts one rank, where nodelaunch starts one for each GPU."""
    spec = parse(Spec, argv, environ)
    is_counted = spec.nproc_per_node or spec.world_info or spec.gpus_per_rank
    return launch(spec if is_counted else spec.replace(nproc_per_node=1), environ)


def for_python(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    """The caller reads the cause from its folder."""
    environ = dict(environ)
    caller, folder, import_path, turned_off = json.loads(environ.pop(CALL))
    die_with(caller, signal.SIGTERM)
    if import_path:
        inherited = filter(None, environ.get("PYTHONPATH", "").split(":"))
        environ["PYTHONPATH"] = ":".join(dict.fromkeys([*import_path, *inherited]))
    try:
        spec = apply_defaults(Spec.from_argv(argv).turn_off(turned_off), environ)
        return launch(spec, environ, result_folder=folder)
    except LaunchError as error:
        write_result(folder, environ, cause_now("launch", error.status, str(error)))
        return error.status
    finally:
        if os.getppid() != caller:
            remove_folder(folder)
