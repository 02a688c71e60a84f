"""The folder in which a running job keeps its private files."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Mapping


def state_root(environ: Mapping[str, str]) -> str:
    # Not under TMPDIR or XDG_RUNTIME_DIR: they differ between a job and a later login.
    return os.path.abspath(environ.get("NODELAUNCH_STATE_DIR") or f"/tmp/nodelaunch-{os.getuid()}")


def make_private(path: str) -> None:
    """Create the folder, or check that the one that is there is ours alone."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(path, 0o700)
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(0, "it is not a folder of yours", path)
    if found.st_mode & 0o077:
        os.chmod(path, 0o700)


def remove_folder(path: str) -> None:
    """As shutil.rmtree, without its import time. What cannot be removed stays."""
    with contextlib.suppress(OSError):
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False):
                remove_folder(entry.path)
            else:
                os.unlink(entry.path)
        os.rmdir(path)
