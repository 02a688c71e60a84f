"""Notes which libraries a rank imports, and in what circumstances, for its standby.

The notes go to the rank's import log, which agent/importlog.py reads. A *step* is one import of a
library from outside any other, with all that it imports in turn:

    module     its name
    by         the user's file that asked for it; empty for a library's lazy import
    variables  those that the script had set by then, or removed (None)
    path       the script's entries before and after the interpreter's own in sys.path
    argv, cwd
    touched    the shared state that the script had changed by then
    reads      the variables that the import read
    memory     the bytes by which it grew the process
    obstacle   why no standby can import it; empty if one can
"""

from __future__ import annotations

import _thread
import marshal
import os
import sys

from .libraries import is_native
from .process import has_gone_far, open_files, private_memory
from .watching import ALL, as_machinery, importing_file, watch_loads, watch_variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

    from .script import Script
    from .watching import Load

    Step = dict[str, Any]

_COUNT = "TORCHELASTIC_RESTART_COUNT"


class ImportRecorder:
    def __init__(self, script: Script) -> None:
        self._script = script
        self._log = os.environ["NODELAUNCH_RANK_STATE"] + ".imports"
        self._count = os.environ[_COUNT]
        self._owner = (os.getpid(), _thread.get_ident())
        self._files = open_files()
        self._step: Step = {}  # the one under way
        self._is_native = self._is_done = False

    def start(self, steps: Sequence[Step] = ()) -> None:
        """`steps` were taken before this process was a rank."""
        self.note(steps=list(steps))
        watch_loads(self._around_load)

    def note(self, **record: object) -> None:
        # Opened each time: no descriptor is left for a fork or a closerange() to trip over.
        try:
            with open(self._log, "ab") as log:
                log.write(marshal.dumps(record, 2))
        except (OSError, ValueError):
            self._is_done = True  # the rank matters more than its standby

    def is_own_process(self) -> bool:
        return self._owner[0] == os.getpid()

    def is_between_steps(self) -> bool:
        return not self._step and self._owner == (os.getpid(), _thread.get_ident())

    def has_gone_far(self) -> bool:
        return has_gone_far(self._files)

    @as_machinery
    def _around_load(self, spec: ModuleSpec, load: Load) -> object:
        if self._is_done or self._owner != (os.getpid(), _thread.get_ident()):
            return load(spec)
        if self._step:
            self.guarded(lambda: self._note_part(spec))
            return load(spec)
        if not self.guarded(lambda: self._begin(spec)):
            return load(spec)
        stop_watching, loaded = watch_variables(self._step["reads"].add), False
        try:
            module, loaded = load(spec), True
            return module
        finally:
            stop_watching()
            self.guarded(lambda: self._end(loaded))

    def guarded(self, work: Callable[[], object]) -> object:
        """A script can do things that we cannot follow. They must never fail its import."""
        try:
            return work()
        except Exception:
            self._is_done, self._step = True, {}
            self.note(step=None)
            return None

    def _begin(self, spec: ModuleSpec) -> bool:
        script = self._script
        if not script.libraries.has_module(spec):
            script.read_source(spec.origin or "")
            return False
        if not spec.origin:  # a namespace package, which has no code
            return False
        script.observe()
        first = next((n for n, path in enumerate(sys.path) if path in script.libraries.roots), 0)
        self._step = {
            "module": spec.name,
            "by": by if (by := importing_file()) in script.files else "",
            "variables": dict(script.variables),
            "path": [
                [path for path in part if isinstance(path, str) and path in script.paths]
                for part in (sys.path[:first], sys.path[first:])
            ],
            "argv": [str(word) for word in sys.argv],
            "cwd": os.getcwd(),
            "touched": sorted(script.touched),
            "reads": set(),
            "memory": -private_memory(),
            "obstacle": script.patch and f"the script {script.patch} before it",
        }
        self._is_native, self._path = is_native(spec), list(sys.path)
        self._had_gpu = _has_context()
        self.note(begin=spec.name)
        return True

    def _note_part(self, spec: ModuleSpec) -> None:
        self._is_native |= is_native(spec)
        if is_foreign(spec, self._script, self._path):
            self._step["obstacle"] = f"it imports your own module {spec.name}"

    def _end(self, loaded: bool) -> None:
        step, self._step = self._step, {}
        step["memory"] = max(step["memory"] + private_memory(), 0)
        step["obstacle"] = step["obstacle"] or self._find_obstacle(step["reads"])
        self._script.settle()
        self.note(step=step if loaded else None)
        self._is_done |= loaded and bool(step["obstacle"])  # a standby goes no further

    def _find_obstacle(self, reads: set[str]) -> str:
        script = self._script
        if _has_context() and not self._had_gpu:
            return "it opens the GPU"
        if self._is_native and "putenv" in script.words:
            return "it has native code, and the script may call putenv before it"
        for name, value in script.variables.items():
            may_read = name in reads or ALL in reads or self._is_native
            if not may_read or name not in script.words or script.sets_literally(name):
                continue
            # Any other value is taken to be the same next time, which the promoted rank checks.
            marks = (str(os.getpid()), *([self._count] if _COUNT in script.words else []))
            varies = any(mark in (value or "") for mark in marks)
            if varies or (name in reads and self.has_gone_far()):
                return f"the script computes {name} before it"
        return ""


def is_foreign(spec: ModuleSpec, script: Script, path_before: Sequence[str]) -> bool:
    """Whether a library is importing the user's code, and not a file that it has just generated."""
    if script.libraries.has_module(spec):
        return False
    folder = os.path.dirname(spec.origin or "")
    return folder in path_before or folder not in sys.path


def _has_context() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))
