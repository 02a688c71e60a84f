"""How a standby or a fork server sees what is imported, and what an import reads."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from typing import Any

    Load = Callable[[ModuleSpec], object]

ALL = "*"
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_importlib: Any = sys.modules["_frozen_importlib"]


def watch_loads(around: Callable[[ModuleSpec, Load], object]) -> Callable[[], None]:
    """Have `around(spec, load)` load each module that an import finds. Returns the undoing."""
    load = _importlib._load_unlocked
    _importlib._load_unlocked = lambda spec: around(spec, load)
    return lambda: setattr(_importlib, "_load_unlocked", load)


def watch_variables(
    on_read: Callable[[str], object], before_fork: bool = False
) -> Callable[[], None]:
    """Call `on_read` before os.environ gives out a variable. Returns the undoing.

    Going through all of them, as tqdm and fsspec do to find their own, is one read of ALL. In an
    import `before_fork`, torch.cuda.is_available() is made to leave the GPU alone.
    """
    kind: Any = os._Environ  # the script may have put something else in os.environ
    read, iterate = kind.__getitem__, kind.__iter__
    listed: dict[int, object] = {}  # Names that came from listing os.environ, by identity.

    def watched_read(environ: object, name: str | bytes) -> object:
        if before_fork and name == _NVML_CHECK and _is_called_from("torch.cuda"):
            return "1"
        if isinstance(name, str | bytes) and id(name) not in listed:
            on_read(os.fsdecode(name))
        return read(environ, name)

    def watched_iteration(environ: object) -> object:
        on_read(ALL)
        names = list(iterate(environ))
        listed.update({id(name): name for name in names})
        return iter(names)

    def undo() -> None:
        kind.__getitem__, kind.__iter__ = read, iterate

    kind.__getitem__, kind.__iter__ = watched_read, watched_iteration
    return undo


def keeps_environment(modules: Iterable[str]) -> bool:
    """Whether one holds a copy of it, going by a variable that no library has a table with."""
    values = (value for name in modules for value in [*contents(sys.modules.get(name)).values()])
    return any(type(value) is dict and "NODELAUNCH_RANK_STATE" in value for value in values)


def contents(module: object) -> dict[str, object]:
    """Not through getattr, which would make a lazy module load itself."""
    found: dict[str, object] = {}
    if issubclass(type(module), type(sys)):
        found = object.__getattribute__(module, "__dict__")
    return found


def _is_called_from(module: str) -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("os", "collections.abc"):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__") == module)
