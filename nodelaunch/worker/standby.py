"""A process that imports ahead and waits for a rank. agent/standby.py is the other end.

Every warm process gets its rank here, be it fresh or forked by --preload.
"""

from __future__ import annotations

import _thread
import os
import sys

from . import process
from .libraries import is_native
from .promoted import Promoted, WarmStep, stamp
from .recorder import ImportRecorder, is_foreign
from .script import Script, differences, shared_state
from .watching import (
    ALL,
    as_machinery,
    keeps_environment,
    watch_files,
    watch_loads,
    watch_variables,
)
from .yielding import Yielding

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from typing import NoReturn

    from .line import Line, Message
    from .recorder import Step
    from .watching import Load


class Standby:
    def __init__(self, line: Line) -> None:
        self._line = line
        self._origin, self._script, self._yielding = process.Origin(), Script(), Yielding()
        self._environ, self._thread = dict(os.environ), _thread.get_ident()
        self._order: Message = {}  # the last order to import
        self._warm: list[WarmStep] = []

    def run(self, record: bool) -> None:
        """Returns only as a rank."""
        steps: list[Step] = []
        while True:
            if steps and not self._line.has_message():
                self._take(steps.pop(0))
                if not steps:
                    self._line.send(ready=self._order["number"])
                continue
            message, fds = self._line.receive()
            if not message:
                process.remove_temporary_folders()
                os._exit(0)
            if fds:
                self._become_rank(message, fds, record)
                return
            self._order, steps = message, message["steps"][len(self._warm) :]
            if not steps:
                self._line.send(ready=message["number"])

    def _become_rank(self, rank: Message, stdio: list[int], record: bool) -> None:
        self._yielding.end()
        self._line.send(promoted=True)
        self._line.close()
        process.take_stdio(stdio)
        # What the imports have set comes back when the script reaches them.
        process.set_variables(process.changes(dict(os.environ), self._environ | rank["env"]))
        # Files may have come since the finders looked. PathFinder's own way to forget imports json
        # and more in Python 3.13, which would hide the user's modules of those names.
        sys.path_importer_cache.clear()
        for finder in sys.meta_path:
            if finder is not sys.modules["_frozen_importlib_external"].PathFinder:
                getattr(finder, "invalidate_caches", bool)()
        if record:
            recorder = ImportRecorder(self._script)
            recorder.start([warm.step for warm in self._warm])
            moved = set(process.changes(self._environ, self._environ | rank["env"]))
            Promoted(self._warm, self._script, recorder, self._origin, rank).start(moved)

    def _take(self, step: Step) -> None:
        warm = WarmStep(step)
        self._warm.append(warm)
        warm.stamps.update({root: stamp(root) for root in self._script.libraries.roots})
        for _ in _as_in_the_script(step):
            warm.environ, shared, self._path = dict(os.environ), shared_state(), list(sys.path)
            self._import(warm)
            warm.writes = process.changes(warm.environ, dict(os.environ))
            warm.leading_paths = [path for path in sys.path[:1] if path not in self._path]
            if (sys.argv, os.getcwd()) != (step["argv"], step["cwd"]):
                self._give_up("it changes sys.argv or the current folder")
        process.set_variables(warm.writes)
        if process.has_opened_gpu():
            self._give_up("it opens the GPU")
        if process.children():
            self._give_up("it starts a process")
        warm.changed = differences(shared, shared_state())
        for state in warm.changed.intersection(step["touched"]):
            self._give_up(f"it changes {state}, as the script does before it")

    def _import(self, warm: WarmStep) -> None:
        def on_read(name: str) -> None:
            warm.reads.add(name)
            if name in self._order["unknown"] and name not in warm.step["variables"]:
                self._give_up(f"it reads {name}, which is not known until the restart")

        def on_open(path: str, mode: str) -> None:
            if path.startswith(("/proc/", "/sys/", "/dev/")):
                return
            if "w" in mode and os.path.isfile(path):  # the running rank may be using it
                self._give_up(f"it overwrites {path}")
            elif "r" in mode and not self._script.libraries.has_file(path):
                warm.files[path] = stamp(path)

        undoings = [watch_loads(self._around_load), watch_files(on_open)]
        undoings.append(watch_variables(on_read, early=True))
        self._yielding.begin_slice()
        try:
            if self._is_installed(warm.step["module"]):
                __import__(warm.step["module"], fromlist=warm.step.get("names", ()))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            self._give_up(f"it raises {type(error).__name__} when imported alone")
        for undo in undoings:
            undo()
        if ALL in warm.reads and keeps_environment(warm.modules):
            self._give_up("it keeps a copy of the environment")

    def _is_installed(self, module: str) -> bool:
        top = module.partition(".")[0]
        spec = (
            None if top in sys.modules else sys.modules["_frozen_importlib"]._find_spec(top, None)
        )
        return top in sys.modules or bool(spec and self._script.libraries.has_module(spec))

    @as_machinery
    def _around_load(self, spec: ModuleSpec, load: Load) -> object:
        if is_foreign(spec, self._script, self._path):
            self._give_up(f"it imports your own module {spec.name}")
        self._warm[-1].add(spec, is_native(spec))
        if (
            _thread.get_ident() == self._thread
            and (pause := self._yielding.pause_due()) is not None
        ):
            self._line.has_message(pause)  # a promotion ends this pause, and prevents any other
            self._yielding.begin_slice()
        return load(spec)

    def _give_up(self, why: str) -> NoReturn:
        """An import cannot be undone, so start again. A promotion on its way stays in the line."""
        self._line.send(module=self._warm[-1].step["module"], obstacle=why)
        self._yielding.end()
        environ = {**self._order["environ"], "NODELAUNCH_HOOK": f"record line={self._line.fd}"}
        self._origin.start_afresh(self._order["argv"], environ, self._line.fd)


def _as_in_the_script(step: Step) -> Iterator[None]:
    """Runs a loop's body once, with the process as the script had it at this import."""
    variables = {name: os.environ.get(name) for name in step["variables"]}
    argv, cwd, (front, back) = list(sys.argv), os.getcwd(), step["path"]
    process.set_variables(step["variables"])
    sys.argv[:], sys.path[:] = step["argv"], [*front, *sys.path, *back]
    os.chdir(step["cwd"])
    yield
    os.chdir(cwd)
    sys.argv[:] = argv
    for entry in (*front, *back):
        sys.path.remove(entry)
    process.set_variables(variables)
