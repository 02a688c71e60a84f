"""Acts on a module as soon as it has been imported."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    Patches = Mapping[str, Callable[[ModuleType], object]]

# Those that --auto_snapshot has an adapter for.
TRAINER_MODULES = (
    "transformers.trainer",
    "lightning.pytorch.trainer.trainer",
    "pytorch_lightning.trainer.trainer",
)


def when_imported(patches: Patches) -> None:
    """By module name. A module that is there already is patched at once."""
    present = patches.keys() & sys.modules.keys()
    sys.meta_path.insert(0, _Finder({n: patch for n, patch in patches.items() if n not in present}))
    for name in present:
        patches[name](sys.modules[name])


class _Finder:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        """Only the modules to be patched are loaded through a frame of ours."""
        if name not in self._patches:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # so it loads no other module
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                execute(module)
                self._patches[name](module)

            loader.exec_module = exec_module
        return spec


def adapt_trainers() -> None:
    """For --auto_snapshot. A rank that imports no trainer imports nothing more of ours."""
    when_imported(dict.fromkeys(TRAINER_MODULES, _import_adapters))


def _import_adapters(_: ModuleType) -> None:
    try:
        __import__("nodelaunch.snapshot.auto")
    except ModuleNotFoundError as error:  # A framework would take this for an error of its own.
        raise SystemExit(
            f"nodelaunch: --auto_snapshot needs nodelaunch in the ranks' own Python ({error}); "
            f"install it for {sys.executable}"
        ) from None
