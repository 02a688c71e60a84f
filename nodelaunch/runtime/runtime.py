"""What a guarded process runs on, be it a node's supervisor or the driver of `run`."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

from nodelaunch.config.spec import Spec
from nodelaunch.host.processes import Process, read_process
from nodelaunch.output.console import Console, open_screens
from nodelaunch.output.logwriter import LogWriter
from nodelaunch.runtime.front import run_guarded
from nodelaunch.system.loop import Loop
from nodelaunch.system.signals import Signals, signals_to_handle
from nodelaunch.system.spawn import raise_file_limit
from nodelaunch.system.tree import Tree


class Runtime(NamedTuple):
    loop: Loop
    tree: Tree
    signals: Signals
    console: Console
    writer: LogWriter
    launchers: tuple[Process, ...]  # the front, then this process


def run_with_runtime(
    work: Callable[[Runtime], int],
    spec: Spec,
    secrets: Mapping[str, str],
    undo: contextlib.ExitStack,
    open_console: Callable[[Loop, Signals], Console] | None = None,
) -> int:
    """Do `work` behind a front, deliver its output, and return its status.

    `undo` is closed after the work. The caller closes it too, since either process may be killed.
    """
    front, handled = os.getpid(), signals_to_handle(spec.signals_to_handle)

    def guarded(line: int) -> int:
        with undo:
            raise_file_limit()
            loop = Loop()
            tree = Tree(loop)
            signals = Signals(loop, tree, line, handled, spec.signals_to_handle)
            if open_console:
                console = open_console(loop, signals)
            else:
                screens = open_screens(loop, signals.reader_gone)
                console = Console(loop, screens, spec.verbosity, secrets)
            launchers = tuple(filter(None, map(read_process, (front, os.getpid()))))
            status = work(
                Runtime(loop, tree, signals, console, LogWriter(loop, console), launchers)
            )
        console.finish(status == 0, signals)
        return status

    return run_guarded(guarded, handled)
