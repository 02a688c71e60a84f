"""Making, writing and removing the launcher's own files."""

from __future__ import annotations

import contextlib
import json
import os
import stat


def make_private(path: str) -> None:
    """Create the folder, or check that the one that is there is ours alone."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(path, 0o700)
    if not is_ours(path):
        raise PermissionError(0, "it is not a folder of yours", path)
    if os.stat(path).st_mode & 0o077:
        os.chmod(path, 0o700)


def is_ours(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def write_json(path: str, value: object) -> None:
    write_whole(path, json.dumps(value) + "\n")


def write_whole(path: str, text: str) -> None:
    """A reader sees the whole file or none."""
    partial = f"{path}.{os.getpid()}.partial"
    try:
        with open(partial, "w", encoding="utf-8", errors="replace") as file:
            file.write(text)
        os.replace(partial, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        raise


def remove_folder(path: str) -> None:
    """What cannot be removed stays."""
    if os.path.lexists(path):
        import shutil  # here, as it costs as much as starting a rank

        shutil.rmtree(path, ignore_errors=True)
