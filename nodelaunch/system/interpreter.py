"""The command that runs code of ours in a fresh process of this interpreter."""

from __future__ import annotations

import sys

from nodelaunch.system.keptpackage import is_installed_one, package_home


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
