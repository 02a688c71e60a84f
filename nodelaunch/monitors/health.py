"""--health_check: the user's command, run before each attempt."""

from __future__ import annotations

import os
from collections.abc import Callable

from nodelaunch.config.spec import Spec
from nodelaunch.plan.machine import Machine
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import describe_exit
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.kernel import nameless_file
from nodelaunch.system.spawn import spawn


def check_health(
    spec: Spec, machine: Machine, runtime: Runtime, unless: Callable[[], object]
) -> str | None:
    """What is wrong with this node, if anything."""
    command, timeout = spec.health_check, spec.health_check_timeout
    if not command:
        return None
    codes: list[int] = []
    with open(nameless_file(), "rb") as output, open(os.devnull) as nothing:
        stdio = (nothing.fileno(), output.fileno(), output.fileno())
        pid = spawn(["/bin/sh", "-c", command], machine.environ, stdio)
        runtime.tree.adopt(pid, lambda code, _: codes.append(code))
        ended = runtime.loop.run_until(lambda: codes or unless(), timeout)
        runtime.tree.kill()
        if codes == [0] or unless():
            return None
        output.seek(max(output.seek(0, os.SEEK_END) - 1000, 0))
        said = last_words(output.read()).last_line
    how = describe_exit(codes[0]) if ended else f"did not end within {timeout:g} s"
    return f"the health check on {machine.host} {how}" + (f": {said}" if said else "")
