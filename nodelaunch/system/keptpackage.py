"""Keeps this package's source in memory, so that a running job outlives an upgrade or a removal."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import NoReturn

from nodelaunch.worker.process import stamp

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HOME = os.path.dirname(_PACKAGE)
_kept: dict[str, tuple[object, bytes]] = {}  # by path: each file's stamp and content


@functools.cache
def keep_package() -> None:
    """From now on, a module that has changed on disk is imported as it was."""
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = set(inner) - {"__pycache__"}
        for path in (f"{folder}/{name}" for name in names if name.endswith(".py")):
            with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
                _kept[path] = stamp(path), file.readall()
    sys.meta_path.insert(0, _Finder())


def package_home() -> str:
    """An entry for sys.path, by which a child of this process imports this version."""
    return _archive() if any(map(_has_changed, _kept)) else _HOME


def is_installed_one(home: str) -> bool:
    return home == _HOME


@functools.cache
def _archive() -> str:
    """A zip file with no name, which no cleaner of /tmp can remove."""
    import zipfile

    from nodelaunch.system.tree import nameless_file

    fd = nameless_file()
    with open(fd, "wb", closefd=False) as file, zipfile.ZipFile(file, "w") as archive:
        for path, (_, source) in _kept.items():
            archive.writestr(os.path.relpath(path, _HOME), source)
    return f"/proc/{os.getpid()}/fd/{fd}"


def _has_changed(path: str) -> bool:
    return stamp(path) != _kept[path][0]


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        stem = f"{_HOME}/{name.replace('.', '/')}"
        for file in (f"{stem}/__init__.py", f"{stem}.py"):
            if file in _kept and _has_changed(file):
                return spec_from_file_location(name, file, loader=_Loader(name, file))
        return None


class _Loader(SourceFileLoader):
    def get_data(self, path: str) -> bytes:
        return _kept[path][1]

    def path_stats(self, path: str) -> NoReturn:
        raise OSError("no bytecode is read or written for it")


def own_command(code: str, is_this_copy: bool = False) -> list[str]:
    """No file in the user's folder can shadow a module. This copy of nodelaunch serves an
    interpreter that has none and, with `is_this_copy`, also one that has its own.
    """
    home = package_home()
    path = f"sys.path[:] = [*filter(None, sys.path), {home!r}]"
    # All else must still be the interpreter's own, as the ranks' torch is.
    if is_this_copy or not is_installed_one(home):
        path += f"; sys.path.insert(0, {home!r}); import nodelaunch; del sys.path[0]"
    return [sys.executable, "-c", f"import sys; {path}; {code}"]
