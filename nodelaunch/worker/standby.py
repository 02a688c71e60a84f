"""A process that imports ahead and waits for a rank. warm/standby.py is the other end.

Every warm process gets its rank here, be it fresh or forked by --preload. One that does not fit the
rank exits before the script's first line, and the agent starts the rank cold.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from . import process
from .earlyimports import EarlyImports
from .importlog import ImportLogger
from .patching import when_imported
from .storewait import await_store_first
from .yielding import Yielding

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

    from .importlog import Step
    from .line import Line, Message


class Standby:
    def __init__(self, line: Line) -> None:
        self._line, self._yielding = line, Yielding()
        self._environ = dict(os.environ)
        self._imports = EarlyImports(self._tell_of_obstacle, self._leave)

    def run(self, record: bool) -> None:
        """Returns only as a rank."""
        order: Message = {}
        steps: list[Step] = []
        while True:
            while steps and not self._line.has_message():
                with process.RareCollections():
                    self._imports.take(steps.pop(0), order["unknown"], order["left_out"])
            if order and not steps:
                if self._imports.is_spoilt:
                    self._leave()
                if not self._line.has_message():
                    self._imports.probe_compiler(order["compiled"])
                self._line.send(ready=order["number"])
            order, fds = self._line.receive()
            if not order:
                self._exit()
            if fds:
                self._become_rank(order["env"], fds, record)
                return
            steps = order["steps"][len(self._imports.steps) :]

    def _become_rank(self, env: dict[str, str], stdio: list[int], record: bool) -> None:
        self._yielding.end()
        # Files may have come since the finders looked. PathFinder's own way to forget imports json
        # and more in Python 3.13, which would hide the user's modules of those names.
        sys.path_importer_cache.clear()
        for finder in sys.meta_path:
            if finder is not sys.modules["_frozen_importlib_external"].PathFinder:
                getattr(finder, "invalidate_caches", bool)()
        moved = {name: value for name, value in env.items() if self._environ.get(name) != value}
        if why := self._imports.find_stale(moved):
            self._line.send(cold=why)
            self._exit()
        self._line.send(promoted=True)
        self._line.close()
        process.take_stdio(stdio)
        process.set_variables(moved)
        self._imports.take_rank(int(env["RANK"]))
        process.set_imports_aside()
        when_imported({"torch.distributed.rendezvous": await_store_first})
        if record:
            ImportLogger().start(self._imports.steps)

    def _tell_of_obstacle(self, modules: list[str], why: str) -> None:
        self._line.send(left_out=modules, why=why)

    def _leave(self) -> NoReturn:
        self._line.send(leaving=True)
        self._exit()

    def _exit(self) -> NoReturn:
        for child in process.children():
            os.kill(child, _signal.SIGKILL)
        process.remove_temporary_folders()
        os._exit(0)
