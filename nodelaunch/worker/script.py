"""What the script has done between its imports, as far as a later import could notice it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from .libraries import Libraries
from .process import changes, read
from .watching import contents

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_SEPARATORS = {code: " " for code in range(128) if not (chr(code).isalnum() or chr(code) == "_")}
_PADDING = dict.fromkeys(map(ord, " \"'"))

# State that goes to whoever changes it last, or first, by the module that holds it.
_SHARED: dict[str, tuple[str, Callable[[Any], object]]] = {
    "Python's random stream": ("random", lambda module: module.getstate()),
    "numpy's random stream": ("numpy.random", lambda module: _numpy_state(*module.get_state())),
    "torch's random stream": ("torch", lambda m: m.default_generator.get_state().tolist()),
    "the root logger": ("logging", lambda module: (module.root.level, *module.root.handlers)),
    **{
        f"the handler of {name}": ("sys", lambda _, name=name: _handler(name))
        for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGUSR2")
    },
}
# Settings that an import obeys, by the word with which a script changes them.
_SETTINGS: dict[str, tuple[str, Callable[[Any], object]]] = {
    "set_default_dtype": ("torch", lambda module: module.get_default_dtype()),
    "meta_path": ("sys", lambda module: list(module.meta_path)),
}


def _numpy_state(_: str, keys: Any, *position: object) -> object:
    return keys.tobytes(), position


def _handler(name: str) -> object:
    return _signal.getsignal(getattr(_signal, name))


def _probe(table: dict[str, tuple[str, Callable[[Any], object]]]) -> dict[str, object]:
    found = {}
    for name, (home, probe) in table.items():
        try:  # noqa: SIM105
            found[name] = probe(sys.modules[home])
        except Exception:  # not imported yet, or a module of the user's with that name
            pass
    return found


def shared_state() -> dict[str, object]:
    return _probe(_SHARED)


def differences(before: dict[str, object], after: dict[str, object]) -> set[str]:
    return {name for name in before.keys() & after.keys() if before[name] != after[name]}


def words_in(text: str) -> set[str]:
    return set(text.translate(_SEPARATORS).split())


class Script:
    """Call `observe` before a library is imported, and `settle` after. Whatever changes from a
    `settle` to the next `observe` is the script's doing.
    """

    def __init__(self, libraries: Libraries | None = None) -> None:
        self.libraries = libraries or Libraries()
        self.variables: dict[str, str | None] = {}  # that it has set or removed
        self.paths: set[str] = set()  # that it has added to sys.path
        self.touched: set[str] = set()  # of the shared state
        self.patch = ""  # the first thing of a library's that it has replaced
        self.words: set[str] = set()  # in its source, and that of its own modules
        self.files: set[str] = set()
        self._assignments = ""  # its lines about os.environ, without spaces and quotes
        self._stores: dict[str, set[str]] = {}  # from its lines like owner.name = ...
        self._members: dict[str, object] = {}
        self._known: set[str] = set()
        # Comparing all of the thousands of modules at each import would slow the start. The
        # script can hardly patch one that its source does not name.
        self._watched = {"builtins", "os", "sys", "time"}
        self.settle()

    def read_source(self, path: str) -> None:
        if os.path.dirname(path) == os.path.dirname(__file__):  # the hook's patches are our own
            return
        if path not in self.files and path.endswith(".py") | (path == self._main()):
            self.files.add(path)
            text = read(path)
            self.words |= words_in(text)
            lines = (line for line in text.splitlines() if "environ" in line)
            self._assignments += "\n".join(lines).translate(_PADDING) + "\n"
            for statement in text.translate(_PADDING).replace(";", "\n").splitlines():
                target = statement.partition("=")[0].replace("]", "").replace("[", ".").split(".")
                if "=" in statement and target[1:] and target[-2] not in ("self", "environ"):
                    self._stores.setdefault(target[-2].rpartition(":")[2], set()).add(target[-1])
            self._watch(set(sys.modules))
            self._members = self._read_members() | self._members

    def sets_literally(self, name: str) -> bool:
        value = (self.variables[name] or "").translate(_PADDING)
        forms = (f"{name}]={value}\n", f"{name}]={value}#", f"{name},{value})")
        return any(form in self._assignments for form in forms)

    def observe(self) -> None:
        self.read_source(self._main())
        self.variables |= changes(self._environ, dict(os.environ))
        self.paths |= {path for path in sys.path if isinstance(path, str)} - self._path
        self.touched |= differences(self._shared, shared_state())
        self.patch = self.patch or self._find_patch()

    def settle(self) -> None:
        self._environ = dict(os.environ)
        self.variables = {n: v for n, v in self.variables.items() if self._environ.get(n) == v}
        self._path = set(map(str, sys.path))
        self._shared, self._settings = shared_state(), _probe(_SETTINGS)
        self._contents: dict[str, tuple[object, dict[str, object]]] = {}
        names = set(sys.modules)
        self._watch(self._watched | (names - self._known))
        self._known, self._members = names, self._read_members()

    def _main(self) -> str:
        return getattr(sys.modules["__main__"], "__file__", None) or ""

    def _watch(self, names: set[str]) -> None:
        for name in names - self._contents.keys():
            module = sys.modules.get(name)
            if name in self._watched or self.words.issuperset(name.split(".")):
                file = contents(module).get("__file__")
                if name != "__main__" and (not file or self.libraries.has_file(str(file))):
                    self._watched.add(name)
                    self._contents[name] = (module, contents(module).copy())

    def _read_members(self) -> dict[str, object]:
        """Of the libraries' classes and dicts, the members that the source has a line to set."""
        found = {}
        for name, (_, before) in self._contents.items():
            for owner in self._stores.keys() & before.keys():
                value = before[owner]
                members: Any = vars(value) if issubclass(type(value), type) else value
                if type(members) in (dict, type(vars(type))) and value is not sys.modules:
                    for member in self._stores[owner]:
                        found[f"{name}.{owner}.{member}"] = members.get(member)
        return found

    def _find_patch(self) -> str:
        for path, value in self._read_members().items():
            if value is not self._members.get(path, value):
                return f"sets {path}"
        for word in differences(self._settings, _probe(_SETTINGS)) & self.words:
            return f"uses {word}"
        for name, (module, before) in self._contents.items():
            if sys.modules.get(name) is not module:
                return f"replaces the module {name}"
            now = contents(module)
            is_lazy = "__getattr__" in now or type(module) is not type(sys)  # it gains names itself
            for word in self.words.intersection(before if is_lazy else now):
                value = now.get(word)
                if value is not before.get(word) and word[:2] != "__" and not _is_module(value):
                    return f"sets {name}.{word}"
        for name in sys.modules.keys() - self._known if "modules" in self.words else ():
            is_made_up = not contents(sys.modules.get(name)).get("__spec__")
            if is_made_up and name.partition(".")[0] in self.words:
                return f"replaces the module {name}"
        return ""


def _is_module(value: object) -> bool:
    return issubclass(type(value), type(sys))
