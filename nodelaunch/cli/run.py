"""nodelaunch run: one job on many hosts."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TypeVar

from nodelaunch.cli.parsing import parse_as_typed
from nodelaunch.errors import LaunchError
from nodelaunch.record.plans import show_ranks
from nodelaunch.remote.hosts import Launch, is_this_host, place_run, read_env_files
from nodelaunch.spec.agents import agent_spec, needs_counting, plan_offline
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.spec.envfile import apply_settings, gather_settings
from nodelaunch.spec.machine import visible_devices
from nodelaunch.spec.values import OWN_PID
from nodelaunch.system.defaults import apply_defaults, tell_origins
from nodelaunch.system.machine import read_machine
from nodelaunch.system.programs import with_interpreter_on_path
from nodelaunch.wording import quoted

T = TypeVar("T", bound=RunSpec)

HELP = """
usage: nodelaunch run [FLAGS] SCRIPT [ARGS...]

Start an agent on every host, and behave like one local job. With no hosts, run here.

  nodelaunch run --hostfile hosts train.py --lr 3e-4
  nodelaunch run --host 'gpu[01-16]' --nproc_per_node 8 --max_restarts 3 train.py
  nodelaunch run --hostfile hosts --include boxa@boxb:0,2 --dry_run train.py
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    spec = parse_run(RunSpec, argv, environ)
    spec.check()
    tell_origins(spec)
    spec, hosts = place_run(spec, environ)
    settings, warnings = gather_settings(spec, environ, read_env_files(environ))
    idle = [*(() if spec.detach else ("name", "job_dir")), *(("stdin_rank",) if hosts[1:] else ())]
    typed = spec.given.keys() - spec.origins.keys()
    warnings += [f"--{name} has no effect on this job" for name in idle if name in typed]
    notes = [f"warning: {warning}" for warning in warnings if spec.verbosity != "error"]
    if spec.dry_run or spec.verbosity == "debug":
        notes.append(
            f"forwarding {', '.join(dict.fromkeys(s.name for s in settings)) or 'nothing'}"
        )
    for note in notes:
        print(f"nodelaunch: {note}", file=sys.stderr, flush=True)

    launch = Launch(spec, hosts, settings, environ)
    if spec.detach and not spec.dry_run:
        from nodelaunch.jobs.detach import detach

        return detach(_start, launch)
    return _start(launch)


def parse_run(kind: type[T], argv: Sequence[str], environ: Mapping[str, str]) -> T:
    # On a pod, an operator's PET_NODE_RANK and the like describe that pod and not our hosts.
    environ = {name: value for name, value in environ.items() if not name.startswith("PET_")}
    spec = parse_as_typed(kind, argv)
    if spec.extra_launch_args:
        extra = [f"--{flag.strip().lstrip('-')}" for flag in spec.extra_launch_args.split(",")]
        spec = parse_as_typed(kind, [*extra, *spec.replace(extra_launch_args=None).argv()])
    spec = apply_defaults(spec, environ)
    # Use the driver's pid on every host, as our caller knows that one.
    if spec.save_pid == OWN_PID:
        spec = spec.replace(save_pid=os.getpid())
    return spec.replace(enable_elastic_training=1) if spec.elastic_training else spec


def _start(launch: Launch) -> int:
    spec, hosts = launch.spec, launch.hosts
    elsewhere = spec.force_multi or spec.launcher != "ssh" or spec.python or spec.venv_script
    if spec.no_ssh or (len(hosts) == 1 and is_this_host(hosts[0]) and not elsewhere):
        return _run_one_node(launch)
    if spec.dry_run and not (spec.binds or needs_counting(spec, hosts)):
        print("nodelaunch: planned without asking the hosts", file=sys.stderr)
        print(show_ranks(plan_offline(spec, hosts, sys.executable), spec.json))
        return 0
    if spec.dry_run and spec.launcher == "slurm" and "SLURM_JOB_ID" not in launch.environ:
        raise LaunchError(
            "a dry run submits no job, so it cannot ask Slurm's hosts for their GPUs or cores; "
            "give --num_gpus and no binding, or run it inside an allocation"
        )
    from nodelaunch.remote.driver import run_fleet

    return run_fleet(launch)


def _run_one_node(launch: Launch) -> int:
    from nodelaunch.cli.agent import run_here

    spec, hosts, settings, environ, on_start, _ = launch
    if hosts[1:] and not {"node_rank", "master_addr"} <= spec.given.keys():
        raise LaunchError(
            "--no_ssh needs this host's --node_rank, and the first one's --master_addr"
        )
    if spec.python or spec.venv_script:
        raise LaunchError(
            "--no_ssh starts no interpreter; activate the one you want, and run in it"
        )
    try:
        os.chdir(spec.workdir or ".")
    except OSError as error:
        raise LaunchError(f"--workdir: {error.strerror}: {quoted(spec.workdir, 300)}") from None
    environ = with_interpreter_on_path(apply_settings(environ, settings))
    visible = visible_devices(read_machine(environ))
    # Other hosts cannot be asked, so one without a count is taken to be like this one.
    agent = agent_spec(spec, hosts, {host.name: visible for host in hosts})
    return run_here(agent, environ, on_start, typed=spec)
