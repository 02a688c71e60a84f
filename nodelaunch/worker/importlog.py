"""Notes which known libraries a rank imports, for its standby. It only looks on.

The notes go to the rank's import log, which warm/imports.py reads. A *step* is one import of a
known library from outside the import of any other:

    module     its name
    names      only in a spare's guess: those that follow `from module import`
    parts      the modules of known libraries that were imported in turn, and between them, as
               dicts, the variables that they set
    variables  those that the script had set by then, or removed (None)
    unsure     those of them that may have another value in the next attempt
    is_seeded  whether the script may have seeded a global random stream by then
    sources    the script's files that are new since the last step, each with its settings
    path       the entries of sys.path before and after the interpreter's own
    cwd
    memory     the bytes by which it grew the process
    is_named   only for --preload: the module may be the user's own
    obstacle   why a standby can go no further; empty if it can
"""

from __future__ import annotations

import marshal
import os
import sys
import time

from .libraries import is_installed, is_known
from .process import private_memory, read
from .settings import (
    is_under_a_condition,
    may_seed,
    read_settings,
    set_under_a_condition,
    sets_literally,
)
from .watching import contents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from types import FrameType
    from typing import Any

    Step = dict[str, Any]

_BUSY_EVERY = 0.1
_OF_ENVIRON = ("os", "collections.abc")


class ImportLogger:
    """A finder that finds nothing, so no frame of ours is on the stack while a module runs."""

    def __init__(self) -> None:
        self._log, self._pid = os.environ["NODELAUNCH_RANK_STATE"] + ".imports", os.getpid()
        self._path = list(sys.path)
        self._variables: dict[str, str | None] = {}
        self._unsure: set[str] = set()
        self._seen = set(sys.modules) - {"__main__"}
        self._asked_for: set[str] = set()
        self._own: set[str] = set()  # the names of the script's modules
        self._lines: dict[str, list[str]] = {}  # by file
        # For each known library: whether it is installed, and not the user's.
        self._is_installed: dict[str, bool] = {}
        self._noted_at = 0.0
        self._memory = 0  # at the start of the latest step
        self._is_seeded = self._is_done = False

    def start(self, steps: Sequence[Step] = ()) -> None:
        """`steps` were taken before this process was a rank."""
        self._guarded(lambda: self._note(steps=list(steps)))
        sys.meta_path.insert(0, self)
        put, unset = os.putenv, os.unsetenv

        def putenv(name: Any, value: Any, /) -> None:
            put(name, value)
            caller = sys._getframe(1)
            self._guarded(lambda: self._note_variable(name, os.fsdecode(value), caller))

        def unsetenv(name: Any, /) -> None:
            unset(name)
            caller = sys._getframe(1)
            self._guarded(lambda: self._note_variable(name, None, caller))

        os.putenv, os.unsetenv = putenv, unsetenv

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # Libraries ask for a missing module again at each step. If that were noted, the log would
        # grow for ever, and the agent would never find the rank quiet and start its standby.
        if name in self._asked_for:
            return
        if is_known(name):
            caller = sys._getframe(1)
            self._guarded(lambda: self._note_import(name, caller))
            return
        self._asked_for.add(name)
        if time.monotonic() > self._noted_at + _BUSY_EVERY:
            # Tell the agent that imports go on, as a standby would slow them.
            self._guarded(lambda: self._note(busy=True))

    def _guarded(self, work: Callable[[], object]) -> None:
        """A script can do things that we cannot follow. They must never fail it."""
        if self._is_done or os.getpid() != self._pid:
            return
        try:
            work()
        except Exception:
            self._is_done = True

    def _note(self, **record: object) -> None:
        self._noted_at = time.monotonic()
        # Opened each time: no descriptor is left for a fork or a closerange() to trip over.
        with open(self._log, "ab") as log:
            log.write(marshal.dumps(record, 2))

    def _note_import(self, module: str, frame: FrameType) -> None:
        if not any(each.f_code.co_name == "_find_and_load_unlocked" for each in _outward(frame, 3)):
            return  # importlib.util.find_spec only asks whether it is there
        self._asked_for.add(module)
        if self._is_within_library(frame):
            self._note(part=module, memory=private_memory() - self._memory)
            return
        sources = {file: read_settings(file) for file in self._find_new_sources()}
        is_statement = self._look_at_statement(frame, sources)
        obstacle = _find_patch(self._own) if is_statement else ""
        first = next((n for n, entry in enumerate(sys.path) if entry in self._path), 0)
        added = [
            [entry for entry in part if isinstance(entry, str) and entry not in self._path]
            for part in (sys.path[:first], sys.path[first:])
        ]
        step = {"module": module, "parts": [], "memory": 0, "obstacle": obstacle}
        step |= {"variables": self._variables, "unsure": sorted(self._unsure)}
        step |= {"is_seeded": self._is_seeded or not is_statement}
        self._note(step={**step, "sources": sources, "path": added, "cwd": os.getcwd()})
        self._memory, self._is_done = private_memory(), bool(obstacle)

    def _note_variable(self, key: str | bytes, value: str | None, caller: FrameType) -> None:
        name = os.fsdecode(key)
        if self._is_within_library(caller):
            self._note(part={name: value}, memory=private_memory() - self._memory)
            return
        self._variables[name] = value
        frames = [f for f in _outward(caller) if f.f_globals.get("__name__") not in _OF_ENVIRON]
        if self._is_of_library(frames[0]):
            return
        above = [self._source(f)[: f.f_lineno] for f in frames if _is_scripts(f) or f is frames[0]]
        is_plain = value is None or sets_literally("".join(above[0][-1:]), name, value)
        if not is_plain or any(map(is_under_a_condition, above)):
            self._unsure.add(name)

    def _is_within_library(self, frame: FrameType) -> bool:
        """Whether the import of a known library is under way."""
        running = (each for each in _outward(frame) if each.f_code.co_name == "<module>")
        return any(map(self._is_of_library, running))

    def _is_of_library(self, frame: FrameType) -> bool:
        """The user's own code may have a known library's name."""
        top = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_known(top) and top not in self._is_installed:
            self._is_installed[top] = is_installed(frame.f_code.co_filename)
        return self._is_installed.get(top, False)

    def _find_new_sources(self) -> Iterator[str]:
        for name in sys.modules.keys() - self._seen:
            self._seen.add(name)
            file = contents(sys.modules.get(name)).get("__file__")
            is_ours = name.lstrip("_").partition(".")[0] == "nodelaunch"
            is_library = self._is_installed.get(name.partition(".")[0])
            if isinstance(file, str) and not (is_ours or is_library or is_installed(file)):
                self._own.add(name)
                yield os.path.abspath(file)

    def _look_at_statement(self, frame: FrameType, new_files: Iterable[str]) -> bool:
        """Whether an import statement of the script is under way, and not a lazy import."""
        is_statement = False
        for file in new_files:
            top_level = (line for line in read(file).split("\n") if not line[:1].isspace())
            is_running = any(each.f_globals.get("__file__") == file for each in _outward(frame))
            self._is_seeded |= not is_running and may_seed(top_level)
        for each in _outward(frame):
            name, file = each.f_globals.get("__name__"), each.f_code.co_filename
            if each.f_code.co_name == "<module>" and "-packages/" in file:
                self._own.add(str(name))  # An installed module may be the user's own project.
            if name in self._own:
                lines = self._source(each)[each.f_code.co_firstlineno - 1 : each.f_lineno]
                if lines and "import" in lines[-1]:
                    is_statement = True
                    self._unsure |= set_under_a_condition(lines[:-1], lines[-1])
                    self._is_seeded |= may_seed(lines) or each.f_code.co_name != "<module>"
        return is_statement

    def _source(self, frame: FrameType) -> list[str]:
        if (file := frame.f_code.co_filename) not in self._lines:
            self._lines[file] = read(file).split("\n")
        return self._lines[file]


def _outward(frame: FrameType | None, most: int = -1) -> Iterator[FrameType]:
    while frame and most:
        yield frame
        frame, most = frame.f_back, most - 1


def _is_scripts(frame: FrameType) -> bool:
    return not (frame.f_code.co_filename.startswith("<") or is_installed(frame.f_code.co_filename))


def _find_patch(own: set[str]) -> str:
    """What the script has changed that a later import would take up."""
    torch: Any = contents(sys.modules.get("torch"))
    if "float32" in torch and torch["get_default_dtype"]() != torch["float32"]:
        return "the script sets torch's default dtype before it"
    if "unsloth" in sys.modules:
        return "unsloth must be imported before it"
    for name, module in list(sys.modules.items()):
        if module is None:
            return f"the script blocks the module {name} before it"
        if is_known(name) and name not in own and name.count(".") <= 2:
            for member, value in list(contents(module).items()):
                if _home_of(value) in own:
                    return f"the script sets {name}.{member} before it"
    return ""


def _home_of(value: Any) -> object:
    """The module that has defined a function or a class, whatever functools.wraps says."""
    if type(value) is type(_home_of):
        return value.__globals__.get("__name__")
    return str(vars(value).get("__module__")) if issubclass(type(value), type) else None
