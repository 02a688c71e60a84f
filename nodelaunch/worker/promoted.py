"""Checks that what a standby imported early is what the script's own imports would have given.

When the script reaches such an import, the process must look as the standby took it to look. If it
does not, the rank starts again cold, and later standbys stop short of that module.
"""

from __future__ import annotations

import builtins
import os
import sys

from .process import changes, read, set_variables
from .script import words_in
from .watching import ALL, as_machinery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

    from .line import Message
    from .process import Origin
    from .recorder import ImportRecorder, Step
    from .script import Script

_importlib: Any = sys.modules["_frozen_importlib"]
_path_finder: Any = sys.modules["_frozen_importlib_external"].PathFinder


class WarmStep:
    """A step as the standby took it."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.environ: dict[str, str] = {}  # before it
        self.reads: set[str] = set()
        self.writes: dict[str, str | None] = {}
        self.is_native = False
        self.modules: dict[str, str] = {}  # and their files
        self.stamps: dict[str, object] = {}  # of those, and of the folders of libraries
        self.files: dict[str, object] = {}  # the stamps of other files that it read
        self.changed: set[str] = set()  # of the shared state
        self.leading_paths: list[str] = []  # that it put first in sys.path

    def add(self, spec: ModuleSpec, is_native: bool) -> None:
        file = self.modules[spec.name] = (spec.has_location and spec.origin) or ""
        self.is_native |= is_native
        if file:
            self.stamps[file] = stamp(file)


class Promoted:
    def __init__(
        self,
        steps: Sequence[WarmStep],
        script: Script,
        recorder: ImportRecorder,
        origin: Origin,
        rank: Message,
    ) -> None:
        self._steps, self._script, self._recorder = steps, script, recorder
        self._origin, self._rank = origin, rank
        self._reached = 0
        self._ahead = {name: n for n, warm in enumerate(steps) for name in warm.modules}
        self._import: Any = builtins.__import__
        self._find = _importlib._find_and_load

    def start(self, moved: set[str]) -> None:
        """`moved` are the launcher's variables that the standby had other values for."""
        self._moved = moved
        if why := self._find_stale():
            self._start_cold(why)
        if self._ahead:
            builtins.__import__ = self._on_statement  # type: ignore[assignment]
            _importlib._find_and_load = self._on_call
        self._script.settle()

    def _find_stale(self) -> str:
        users_words = {by: words_in(read(by)) for by in {warm.step["by"] for warm in self._steps}}
        for warm in self._steps:
            module, by = warm.step["module"], warm.step["by"]
            for name in warm.reads & self._moved - warm.step["variables"].keys():
                return f"{module} reads {name}, which has changed"
            for file, old in warm.stamps.items():
                if stamp(file) != old:
                    return f"{file} has changed"
            if by and module.partition(".")[0] not in users_words[by]:
                return f"{by} no longer imports {module}"
        return ""

    @as_machinery
    def _on_statement(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        full = name
        if level and globals:
            package = (globals.get("__package__") or "").rsplit(".", level - 1)[0]
            full = f"{package}.{name}" if name else package
        self._reach(full)
        for item in fromlist or ():
            self._reach(f"{full}.{item}")
        return self._import(name, globals, locals, fromlist, level)

    @as_machinery
    def _on_call(self, name: str, *rest: object) -> object:
        """importlib.import_module() comes here, and not through __import__."""
        self._reach(name)
        return self._find(name, *rest)

    def _reach(self, module: str) -> None:
        if (last := self._ahead.get(module, -1)) >= self._reached:
            self._recorder.guarded(lambda: self._advance_to(last))

    def _advance_to(self, last: int) -> None:
        # Inside another import, or in another thread, what the script has done cannot be told.
        is_observed = self._recorder.is_between_steps()
        first, self._reached = self._reached, last + 1
        if is_observed:
            self._script.observe()
        for warm in self._steps[first : last + 1]:
            # A lazy import that was passed over may have been due at any time since the last.
            if self._recorder.is_own_process() and (warm.step["by"] or warm is self._steps[last]):
                self._check(warm, may_start_again=is_observed)
            set_variables(warm.writes)
            sys.path[:] = sorted(sys.path, key=lambda path: path not in warm.leading_paths)
        if is_observed:
            self._script.settle()
        if self._reached > max(self._ahead.values()):
            _importlib._find_and_load = self._find
            if builtins.__import__ == self._on_statement:
                builtins.__import__ = self._import

    def _check(self, warm: WarmStep, may_start_again: bool) -> None:
        module, variables = warm.step["module"], self._script.variables
        differing = {
            name
            for name in changes(warm.environ, dict(os.environ))
            if name not in self._moved or name in variables or name in warm.step["variables"]
        }
        reads_any = warm.is_native or ALL in warm.reads
        why = self._find_difference(warm, differing & warm.reads)
        if (
            not why
            and differing
            and reads_any
            and may_start_again
            and not self._recorder.has_gone_far()
        ):
            why = f"the script sets {min(differing)} differently before it"
        if not why:
            return
        is_late = not may_start_again or self._recorder.has_gone_far()
        self._recorder.note(module=module, obstacle=why, missed=is_late)
        if not is_late:
            self._start_cold(f"{module} was imported early, but {why}")

    def _find_difference(self, warm: WarmStep, variables: set[str]) -> str:
        if variables:
            return f"the script sets {min(variables)} differently before it"
        if self._script.patch:
            return f"the script {self._script.patch} before it"
        if (sys.argv[1:], os.getcwd()) != (warm.step["argv"][1:], warm.step["cwd"]):
            return "the script has other arguments or another folder by then"
        for state in warm.changed & self._script.touched:
            return f"it changes {state}, as the script does before it"
        for file, old in warm.files.items():
            if stamp(file) != old:
                return f"it reads {file}, which has changed"
        own = [path for path in sys.path if path not in self._script.libraries.roots]
        for name, file in warm.modules.items():
            if file and "." not in name and _path_finder.find_spec(name, own):
                found = _path_finder.find_spec(name)
                if found.origin not in (file, None) and not self._script.libraries.has_module(
                    found
                ):
                    return f"{found.origin} now comes before it in sys.path"
        return ""

    def _start_cold(self, why: str) -> None:
        self._recorder.note(cold=why)
        self._origin.start_afresh(self._rank["argv"], self._rank["environ"])


def stamp(file: str) -> object:
    try:
        found = os.stat(file)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size
