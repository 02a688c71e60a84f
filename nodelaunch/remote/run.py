"""A job on many hosts, from connecting to the closing report."""

from __future__ import annotations

import contextlib
import os

from nodelaunch.control.causes import Cause
from nodelaunch.errors import LAUNCH_FAILED, NOT_FOUND, LaunchError
from nodelaunch.record.plans import show_plan
from nodelaunch.record.results import leave_result, leave_termination_message, result_folder_in
from nodelaunch.remote.driver import Driver
from nodelaunch.remote.fleet import Fleet
from nodelaunch.remote.hosts import Launch
from nodelaunch.remote.launchers import PROGRAMS
from nodelaunch.remote.preflight import Interrupted, Preflight
from nodelaunch.spec.commandflags import RunSpec
from nodelaunch.system.logs import check_metrics_file
from nodelaunch.system.programs import which
from nodelaunch.system.runtime import Runtime, run_with_runtime
from nodelaunch.system.signals import cause_now
from nodelaunch.system.statefolder import LiveJob, own_state_folder
from nodelaunch.wording import counted


def run_fleet(launch: Launch) -> int:
    spec, environ = launch.spec, launch.environ
    if not which(program := PROGRAMS[spec.launcher], environ):
        problem = f"--launcher {spec.launcher} needs {program}, which is not on PATH"
        raise LaunchError(f"{problem}; install it, or choose another launcher", NOT_FOUND)
    if spec.metrics_file and not spec.dry_run:
        check_metrics_file(spec.metrics_file)
    id = os.urandom(4).hex()

    def drive(runtime: Runtime) -> int:
        (live := LiveJob(id, folder, spec.words[0], None, runtime.launchers)).save()
        cause = _drive(launch, runtime, live)
        leave_result(runtime.writer, result_folder_in(environ), environ, cause)
        leave_termination_message(runtime.writer, spec, launch.secrets, cause)
        runtime.writer.finish(runtime.signals)
        return cause.status if cause else 0

    with contextlib.ExitStack() as undo:
        folder = undo.enter_context(own_state_folder(environ, id))
        return run_with_runtime(drive, spec, launch.secrets, undo)


def _drive(launch: Launch, runtime: Runtime, live: LiveJob) -> Cause | None:
    spec, console, signals = launch.spec, runtime.console, runtime.signals
    fleet = Fleet(launch, runtime, live.folder)
    try:
        agent, plans = Preflight(spec, fleet, runtime).run(live.id, launch)
    except (LaunchError, Interrupted, OSError) as error:
        status = error.status if isinstance(error, LaunchError) else LAUNCH_FAILED
        refusal = signals.stop or cause_now("launch", status, str(error))
        fleet.close(patience=0.2)
        console.error(refusal.summary)
        return refusal

    if spec.dry_run:
        rows, ranks = [r for p in plans for r in p.rows], [r for p in plans for r in p.ranks]
        console.out.write(console, os.fsencode(show_plan(rows, ranks, spec.json) + "\n"))
        fleet.close(patience=2)
        return None
    ranks_in_all = counted(sum(plan.size for plan in plans), "rank")
    console.info(f"{ranks_in_all} on {counted(len(plans), 'host')}, by {spec.launcher}")
    launch.on_start()
    record = launch.job_folder or _record_folder(spec, live.id, plans[0].log_folder)
    return Driver(launch, agent, fleet, runtime, live, record).run()


def _record_folder(spec: RunSpec, id: str, first_hosts: str | None) -> str:
    """Where the --log_dir is shared, it gains no folder: programs take each for a node's."""
    if not (spec.log_dir and first_hosts):
        return ""
    if os.path.isdir(first_hosts):
        return first_hosts
    name = f".{(spec.rdzv_id or id).replace('/', '-')}_driver"
    with contextlib.suppress(OSError):
        os.makedirs(path := os.path.abspath(os.path.join(spec.log_dir, name)), exist_ok=True)
        return path
    return ""
