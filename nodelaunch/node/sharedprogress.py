"""In a submitted job with no rendezvous, nodes tell each other of progress through its folder."""

from __future__ import annotations

import contextlib
import os

from nodelaunch.host.sysfs import read_text
from nodelaunch.node.node import Node
from nodelaunch.node.watchdog import ProgressNews
from nodelaunch.plan.variables import RESULT_FOLDER


def share_progress(node: Node) -> None:
    """The file's text changes with each report. Its time would depend on the nodes' clocks."""
    spec, news = node.spec, ProgressNews(node)
    path = f"{node.machine.environ[RESULT_FOLDER]}/progress-{spec.role_name.replace('/', '-')}"
    interval = min(filter(None, (spec.hang_timeout, spec.first_progress_timeout))) / 20

    def exchange(seen: str) -> None:
        if (text := read_text(path)) != seen:
            node.hear_of_progress(node.attempt)
        if news.take() is not None:
            with contextlib.suppress(OSError), open(path, "w") as file:
                file.write(text := os.urandom(8).hex())
        node.loop.after(interval, lambda: exchange(text))

    exchange(read_text(path))
