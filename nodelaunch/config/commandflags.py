"""The flags of the smaller commands, and which command takes which."""

from __future__ import annotations

from nodelaunch.config.options import Group, Options
from nodelaunch.config.ranges import parse_ranges
from nodelaunch.config.runspec import RunSpec
from nodelaunch.config.spec import Spec
from nodelaunch.config.submitspec import SubmitSpec
from nodelaunch.config.values import integer, nonempty, seconds

_flags = Group("Flags")


class CheckSpec(RunSpec):
    timeout = Group("The check").value("SECONDS", seconds, 60.0, "For each collective.")

    def takes_default(self, name: str) -> bool:
        """Those for a user's job would be lost on the check, or tell of it as if it were one."""
        is_of_hosts = name in vars(RunSpec) and name not in ("detach", "name", "job_dir")
        is_wanted = is_of_hosts or name in ("timeout", "dry_run", "nproc_per_node")
        return name == "json" or (is_wanted and super().takes_default(name))

    def _check_json(self) -> None:
        """Here it also gives the result."""


class CleanFlags(Options):
    dry_run = _flags.switch("Only list them.")


class JobFlags(Options):
    interleaved = True
    json = _flags.switch("Print the jobs as JSON.")


class StatusFlags(JobFlags):
    watch = _flags.switch("Keep showing its nodes and ranks, the odd ones first, until it ends.")


class WaitFlags(JobFlags):
    timeout = _flags.value("SECONDS", seconds, None, "Give up after so long, with status 124.")


class StopFlags(JobFlags):
    all = _flags.switch("All of your nodelaunch jobs.")

    def takes_default(self, name: str) -> bool:
        return name != "all"  # it would turn the stop of one job into that of all


class LogsFlags(JobFlags):
    follow = _flags.switch(
        "Go on until the job ends, across restarts and requeues.", aliases=["-f"]
    )
    lines = _flags.value(
        "N",
        integer(0, 10**9),
        None,
        "Only the last N lines; of each rank, where they are told apart.",
        aliases=["-n"],
    )
    rank = _flags.value("RANKS", parse_ranges, None, "Only these ranks, such as 0 or 0-3,8.")
    host = _flags.value("NAME", nonempty, None, "Only the ranks of this host.")
    attempt = _flags.value(
        "N",
        integer(-(10**9), 10**9),
        None,
        "Only this attempt, as report numbers it; -1 is the latest.",
    )

    def takes_default(self, name: str) -> bool:
        return name != "host"  # that is meant for `run`, where it names all of a job's hosts


class ReportFlags(Options):
    interleaved = True
    json = _flags.switch("Print it as JSON.")
    html = _flags.value("FILE", nonempty, None, "Write it as one page, with a timeline.")


class SteerFlags(Options):
    interleaved = True
    timeout = _flags.value(
        "SECONDS", seconds, 900.0, "Stop waiting after so long, with status 124."
    )


FLAGS: dict[str, type[Options]] = {
    "run": RunSpec,
    "check": CheckSpec,
    "submit": SubmitSpec,
    "exec": Spec,
    "status": StatusFlags,
    "wait": WaitFlags,
    "logs": LogsFlags,
    "stop": StopFlags,
    "report": ReportFlags,
    **dict.fromkeys(("signal", "restart", "drain"), SteerFlags),
    "stacks": Options,
    "clean": CleanFlags,
}
