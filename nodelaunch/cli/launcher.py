"""Runs a launcher on behalf of a Python program. It is a process of its own, since it forks, takes
over signals and adopts orphans.
"""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Sequence

from nodelaunch.control.causes import Cause, describe_cause
from nodelaunch.errors import LaunchError, RankError
from nodelaunch.record.runrecord import first_cause
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.variables import CALL
from nodelaunch.system.keptpackage import own_command
from nodelaunch.system.signals import cause_now
from nodelaunch.wording import describe_exit, status_of


def run_launcher(spec: Spec, folder: str, import_path: Sequence[str] = ()) -> Cause | None:
    """Returns once nothing of the job is left. `import_path` is put before the ranks' own."""
    # A notebook or pytest has put something else there, which a child's output would bypass.
    streams = (sys.stdout, sys.stderr)
    is_relayed = streams != (sys.__stdout__, sys.__stderr__)
    for stream in filter(None, streams):
        stream.flush()
    with subprocess.Popen(
        [*launcher_command("for_python"), *spec.argv()],
        env={
            **os.environ,
            CALL: json.dumps([os.getpid(), folder, import_path, sorted(spec.turned_off)]),
        },
        stdin=subprocess.DEVNULL if is_relayed else None,
        stdout=subprocess.PIPE if is_relayed else None,
        stderr=subprocess.PIPE if is_relayed else None,
    ) as launcher:
        _await_end(launcher)
    if not (code := launcher.returncode):
        return None
    unexplained = cause_now("launch", status_of(code), f"the launcher {describe_exit(code)}")
    return first_cause(folder) or unexplained


def error_for(cause: Cause) -> LaunchError:
    if not cause.is_failure:
        return LaunchError(describe_cause(cause), cause.status)
    error = RankError(describe_cause(cause), cause.status)
    error.rank, error.host, error.traceback = cause.rank, cause.host, cause.error
    return error


def _await_end(launcher: subprocess.Popen[bytes]) -> None:
    """An exception, such as KeyboardInterrupt, stops the job, and goes on once the job has gone."""
    interruption: BaseException | None = None
    with selectors.PollSelector() as pipes:
        for pipe, stream in ((launcher.stdout, sys.stdout), (launcher.stderr, sys.stderr)):
            if pipe:
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                pipes.register(pipe, selectors.EVENT_READ, (stream, decoder))
        while launcher.returncode is None:
            try:
                _relay(pipes)
                launcher.wait()
            except BaseException as error:
                interruption = interruption or error
                is_ctrl_c = isinstance(error, KeyboardInterrupt)
                launcher.send_signal(signal.SIGINT if is_ctrl_c else signal.SIGTERM)
    if interruption:
        raise interruption


def _relay(pipes: selectors.BaseSelector) -> None:
    while pipes.get_map():
        for key, _ in pipes.select():
            stream, decoder = key.data
            if not (data := os.read(key.fd, 1 << 16)):
                pipes.unregister(key.fileobj)
            with contextlib.suppress(ValueError, AttributeError):  # it is closed, or None
                stream.write(decoder.decode(data, final=not data))
                stream.flush()


def launcher_command(entry: str) -> list[str]:
    """`entry` is for cli/main.py."""
    return own_command(f"from nodelaunch.cli.main import main; main({entry!r})", is_this_copy=True)
