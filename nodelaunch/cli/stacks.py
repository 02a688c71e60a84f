"""nodelaunch stacks: where the ranks of a live job are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from nodelaunch.cli.parsing import parse
from nodelaunch.config.options import Options
from nodelaunch.errors import LaunchError
from nodelaunch.monitors.live import LiveJob, find_jobs
from nodelaunch.monitors.stackrequests import ask_launcher, takes_requests
from nodelaunch.monitors.stacks import take_stacks
from nodelaunch.report.hang import describe_ranks
from nodelaunch.wording import quoted

HELP = """
usage: nodelaunch stacks [PID...]

Show where each rank of your running jobs is, with like stacks grouped, and which rank holds up
a collective. The jobs go on unharmed. A PID, of the launcher or of any rank, picks one job.
"""


def main(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    wanted = parse(Options, argv, environ).words
    jobs = [job for job in find_jobs(environ) if job.is_running]
    if not jobs:
        fix = "for a Slurm job, write: srun --jobid ID --overlap -N1 -n1 nodelaunch stacks"
        raise LaunchError(f"you have no running job on this host; {fix}", 1)
    for word in wanted:
        if not any(word in _names(job) for job in jobs):
            running = ", ".join(f"{job.launchers[0].pid} ({job.script})" for job in jobs)
            raise LaunchError(f"no job has the pid {quoted(word)}; these are running: {running}", 1)
    for job in jobs:
        if not wanted or _names(job).intersection(wanted):
            print(f"{job.script} (pid {job.launchers[0].pid}): ", end="")
            if takes_requests(job):
                print(ask_launcher(job))
            else:
                print(describe_ranks(take_stacks(job.ranks, environ)))
    return 0


def _names(job: LiveJob) -> set[str]:
    return {job.id, *(str(p.pid) for p in job.launchers), *(str(rank.pid) for rank in job.ranks)}
