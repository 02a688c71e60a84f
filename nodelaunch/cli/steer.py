"""nodelaunch signal, restart and drain: changing a running job."""

from __future__ import annotations

import signal as signals
from collections.abc import Mapping, Sequence
from typing import TypeVar

from nodelaunch.cli.parsing import parse
from nodelaunch.errors import LaunchError
from nodelaunch.jobs.snapshots import snapshots_of
from nodelaunch.jobs.targets import find_target, request
from nodelaunch.snapshot.listing import find_whole_step
from nodelaunch.spec.commandflags import RestartFlags, SteerFlags
from nodelaunch.wording import quoted

F = TypeVar("F", bound=SteerFlags)
HELP = """
usage: nodelaunch signal JOB NAME   send a signal, such as USR1, to every rank
       nodelaunch restart JOB       start a new attempt, which uses up no restart
           [--step N]               from that snapshot; nodelaunch snapshots lists them
       nodelaunch drain JOB HOST    go on with a spare in its place, or without it

JOB is the id, the name or the log folder of a running job of yours. Each waits for the outcome.
Before a restart or a drain, the ranks get SIGTERM and the whole --grace.
"""


def signal(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = _parse(SteerFlags, argv, environ, "signal JOB NAME")
    name = flags.words[1].upper().removeprefix("SIG")
    known = {text: s for s in signals.Signals for text in (s.name[3:], str(s.value))}
    if name not in known:
        raise LaunchError(f"expected a signal, such as USR1, got {quoted(flags.words[1])}")
    return _steer(flags, "signal", str(known[name].value), environ)


def restart(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = _parse(RestartFlags, argv, environ, "restart JOB")
    if flags.step is None:
        return _steer(flags, "restart", "", environ)
    target = find_target(flags.words, environ, must_run=True)
    find_whole_step(snapshots_of(target, environ)[1], flags.step)
    return _steer(flags, "restart", str(flags.step), environ)


def drain(argv: Sequence[str], environ: Mapping[str, str]) -> int:
    flags = _parse(SteerFlags, argv, environ, "drain JOB HOST")
    return _steer(flags, "drain", flags.words[1], environ)


def _parse(kind: type[F], argv: Sequence[str], environ: Mapping[str, str], usage: str) -> F:
    flags = parse(kind, argv, environ)
    if len(flags.words) != usage.count(" "):
        raise LaunchError(f"expected nodelaunch {usage}; nodelaunch status lists your jobs")
    return flags


def _steer(flags: SteerFlags, action: str, argument: str, environ: Mapping[str, str]) -> int:
    target = find_target(flags.words[:1], environ, must_run=True)
    answer = request(target, action, argument, environ, flags.timeout)
    if not answer.is_done:
        raise LaunchError(f"job {target.id}: {answer.text}", 1)
    print(f"job {target.id}: {answer.text}")
    return 0
