"""Reading and writing small files: the kernel's, the launcher's own, and those that people type."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat

from nodelaunch.errors import LaunchError
from nodelaunch.spec.values import parse_ranges
from nodelaunch.wording import quoted

_LARGEST = 16 << 20


def read_text(path: str) -> str:
    """The file's stripped text; empty if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return file.read().decode(errors="replace").strip("\0 \n")
    except OSError:
        return ""


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def read_list(path: str) -> frozenset[int]:
    """A set written as 0-3,8."""
    return as_set(read_text(path))


def as_set(text: str) -> frozenset[int]:
    try:
        return frozenset(parse_ranges(text))
    except ValueError:
        return frozenset()


def read_mask(path: str) -> frozenset[int]:
    """A set written as 00000000,0000ffff."""
    try:
        mask = int(read_text(path).replace(",", ""), 16)
    except ValueError:
        return frozenset()
    return frozenset(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def read_fields(path: str) -> dict[str, str]:
    """A file of "Name: value" lines."""
    pairs = (line.partition(":") for line in read_text(path).splitlines())
    return {name.strip(): value.strip() for name, _, value in pairs}


def read_typed_file(path: str, what: str, fix: str = "check its path") -> str:
    """With plain line ends. Bytes that are not UTF-8 are kept."""
    shown = f"the {what} {quoted(path, 300)}"
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_LARGEST + 1)
    except OSError as error:
        raise LaunchError(f"cannot read {shown} ({error.strerror}); {fix}") from None
    if len(text) > _LARGEST:
        raise LaunchError(f"{shown} is over 16 MiB; check its path")
    if "\0" in text:
        raise LaunchError(f"{shown} has NUL bytes, as UTF-16 does; save it as UTF-8")
    # As arguments are read, so that its bytes reach a rank unchanged in any locale.
    return os.fsdecode(text.encode(errors="surrogateescape"))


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
    partial = f"{path}.{os.urandom(4).hex()}.partial"  # a pid may be the same on another host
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
    shutil.rmtree(path, ignore_errors=True)
