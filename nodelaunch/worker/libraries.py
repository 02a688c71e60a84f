"""Tells installed libraries, which may be imported early, from the user's own code."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

_SITES = ("site-packages", "dist-packages")


class Libraries:
    def __init__(self) -> None:
        standard = os.path.dirname(os.__file__)
        self.roots = [
            path
            for path in sys.path
            if path == standard or os.path.basename(path) in (*_SITES, "lib-dynload")
        ]
        # The program is the user's even when it is installed.
        program = sys.orig_argv[len(sys.orig_argv) - len(sys.argv)]
        self._package = program.partition(".")[0] if sys.argv[0] == "-m" else None
        self._folder = "" if self._package else os.path.dirname(os.path.abspath(program))
        self._verdicts: dict[str, bool] = {}

    def has_module(self, spec: ModuleSpec) -> bool:
        if spec.name.partition(".")[0] == self._package:
            return False
        return not (spec.has_location and spec.origin) or self.has_file(spec.origin)

    def has_file(self, path: str) -> bool:
        root = max(
            (root for root in self.roots if path.startswith(root + "/")), key=len, default=""
        )
        if not root or (
            self._folder.startswith(root + "/") and path.startswith(self._folder + "/")
        ):
            return False
        name = path[len(root) + 1 :].partition("/")[0]
        top = f"{root}/{name}"
        if top not in self._verdicts:
            # A link out of site-packages is an editable install. Nix and Spack link to another.
            real = os.path.realpath(top) if root.endswith(_SITES) and os.path.islink(top) else ""
            self._verdicts[top] = not real or any(f"/{site}/" in real for site in _SITES)
        return self._verdicts[top] and name != self._package


def is_native(spec: ModuleSpec) -> bool:
    """Whether it may read variables where we cannot see it. Python's own extensions read none."""
    return (spec.origin or "").endswith(".so") and "/lib-dynload/" not in (spec.origin or "")
