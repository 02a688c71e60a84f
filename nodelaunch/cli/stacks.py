"""nodelaunch stacks: where the ranks of a live job are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.control.stacks import describe_ranks
from nodelaunch.diagnose.stacks import take_stacks
from nodelaunch.errors import LaunchError
from nodelaunch.jobs.targets import Target, find_target, request
from nodelaunch.spec.options import Options
from nodelaunch.system.statefolder import LiveJob, find_jobs
from nodelaunch.wording import quoted

HELP = """
usage: nodelaunch stacks [JOB...]

Show where each rank of a running job is, with like stacks grouped, and which rank holds up a
collective. The job goes on unharmed. JOB is its id, name or log folder, or the pid of its launcher
or of a rank. With none, it shows all of your jobs on this host.
"""
_PATIENCE = 90.0


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    wanted = parse(Options, argv, environ).words
    jobs = [job for job in find_jobs(environ) if job.is_running]
    if not (jobs or wanted):
        fix = "name one that runs elsewhere, as nodelaunch status lists it"
        raise LaunchError(f"you have no running job on this host; {fix}", 1)
    for job in jobs:
        if not wanted or _names(job).intersection(wanted):
            print(f"{job.script} (pid {job.launchers[0].pid}): ", end="")
            print(_describe(job, environ))
    for word in wanted:
        if not any(word in _names(job) for job in jobs):
            print(_ask_by_name(word, jobs, environ))
    return 0


def _describe(job: LiveJob, environ: Mapping[str, str]) -> str:
    if not job.has_peers:  # Taken from here, the stacks come even if the launcher is stuck.
        return describe_ranks(take_stacks(job.ranks, environ))
    try:
        target = Target(job.id, job.script, job.folder, live=job)
        return request(target, "stacks", "", environ, _PATIENCE).text
    except (LaunchError, OSError):
        return "its launcher did not answer"


def _ask_by_name(word: str, here: Sequence[LiveJob], environ: Mapping[str, str]) -> str:
    try:
        target = find_target([word], environ, must_run=True)
    except LaunchError as error:
        running = ", ".join(f"{job.launchers[0].pid} ({job.script})" for job in here)
        if word.isdecimal() and running:
            problem = f"no job has the pid {quoted(word)}; these are running: {running}"
            raise LaunchError(problem, 1) from None
        raise LaunchError(str(error), 1) from None
    answer = request(target, "stacks", "", environ, _PATIENCE)
    if not answer.is_done:
        raise LaunchError(f"job {target.id}: {answer.text}", 1)
    return f"job {target.id}: {answer.text}"


def _names(job: LiveJob) -> set[str]:
    return {job.id, *(str(p.pid) for p in job.launchers), *(str(rank.pid) for rank in job.ranks)}
