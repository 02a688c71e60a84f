"""What a guarded process runs on, be it a node's supervisor or the driver of `run`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nodelaunch.host.processes import Process, read_process
from nodelaunch.node.front import run_guarded
from nodelaunch.node.loop import Loop
from nodelaunch.node.orders import Orders, signals_to_handle
from nodelaunch.node.output.console import Console
from nodelaunch.node.spawn import raise_file_limit
from nodelaunch.node.tree import Tree
from nodelaunch.plan.spec import Spec


class Runtime(NamedTuple):
    loop: Loop
    tree: Tree
    orders: Orders
    console: Console
    launchers: tuple[Process, ...]  # the front, then this process


def run_with_runtime(
    work: Callable[[Runtime], int],
    spec: Spec,
    secrets: Mapping[str, str],
    undo: contextlib.ExitStack,
) -> int:
    """Do `work` behind a front, deliver its output, and return its status.

    `undo` is closed after the work. The caller closes it too, since either process may be killed.
    """
    front, signals = os.getpid(), signals_to_handle(spec.signals_to_handle)

    def guarded(line: int) -> int:
        with undo:
            raise_file_limit()
            loop = Loop()
            tree = Tree(loop)
            orders = Orders(loop, tree, line, signals, spec.signals_to_handle)
            console = Console(loop, spec.verbosity, secrets)
            for outlet in console.outlets:
                outlet.on_gone = orders.reader_gone
            launchers = tuple(filter(None, map(read_process, (front, os.getpid()))))
            status = work(Runtime(loop, tree, orders, console, launchers))
        console.finish(status == 0, orders)
        return status

    return run_guarded(guarded, signals)
