"""--health_check: the user's command, run before each round."""

from __future__ import annotations

import os

from nodelaunch.node.kernel import nameless_file
from nodelaunch.node.node import Node
from nodelaunch.node.spawn import spawn
from nodelaunch.report.lastwords import last_words
from nodelaunch.report.outcome import describe_exit


def check_health(node: Node) -> str | None:
    """What is wrong with this node, if anything."""
    command, timeout = node.spec.health_check, node.spec.health_check_timeout
    if not command:
        return None
    codes: list[int] = []
    with open(nameless_file(), "rb") as output, open(os.devnull) as nothing:
        stdio = (nothing.fileno(), output.fileno(), output.fileno())
        pid = spawn(["/bin/sh", "-c", command], node.machine.environ, stdio)
        node.tree.adopt(pid, lambda code, _: codes.append(code))
        ended = node.loop.run_until(lambda: codes or node.orders.stop, timeout)
        node.tree.kill()
        if codes == [0] or node.orders.stop:
            return None
        output.seek(max(output.seek(0, os.SEEK_END) - 1000, 0))
        said = last_words(output.read()).last_line
    how = describe_exit(codes[0]) if ended else f"did not end within {timeout:g} s"
    return f"the health check on {node.machine.host} {how}" + (f": {said}" if said else "")
