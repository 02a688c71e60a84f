"""The files in Inductor's and Triton's caches: which are worth having on another node, how they are
packed and unpacked, and which ones a killed compiler has left unfinished.

Torch's own way, torch.compiler.save_cache_artifacts, has to run inside a rank, and leaves out the
C++ kernels. So the folders are copied. Each entry is named by a hash of all that it depends on, so
one that is stale is never found.
"""

from __future__ import annotations

import contextlib
import fcntl
import getpass
import hashlib
import io
import json
import os
import platform
import re
import stat
import struct
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from nodelaunch.system.files import is_ours, read_fields, read_text
from nodelaunch.worker.compiling import CPP, TRITON

MOST_BYTES = 256 << 20
_FOLDERS = "folders.json"  # The first member of an archive.
# Precompiled headers take hundreds of megabytes, so a spare's standby makes its own.
_LEFT_OUT = re.compile(r"\..*|tmp\..*|locks?|precompiled_headers")
_NETWORK_FILE_SYSTEMS = re.compile(r"nfs4?|lustre|gpfs|ceph|beegfs|wekafs|panfs|cifs|fuse\..*")
_ELF = struct.Struct("<4s36xQ10xHH")  # The magic, and the offset, size and count of the sections.

Folders = Mapping[str, str]  # By kind: INDUCTOR or TRITON.


class Entry(NamedTuple):
    kind: str
    name: str  # Relative to the kind's folder.
    size: int
    modified: float


def describe_machine() -> str:
    """Inductor compiles for the very CPU that it runs on, and does not name it in its keys."""
    cpu = read_fields("/proc/cpuinfo")
    facts = (platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"), cpu.get("Features"))
    flags = sorted(cpu.get("flags", "").split())
    return hashlib.sha256(repr((facts, flags)).encode()).hexdigest()[:12]


def usual_folder(kind: str) -> str:
    """Where a rank keeps that cache, unless its script names another folder."""
    if kind == TRITON:
        home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
        return os.path.abspath(os.environ.get("TRITON_CACHE_DIR") or f"{home}/.triton/cache")
    return os.path.abspath(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or _inductors_default())


def _inductors_default() -> str:
    user = f"uid_{os.getuid()}"
    with contextlib.suppress(KeyError, OSError):
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return f"{tempfile.gettempdir()}/torchinductor_{user}"


def is_on_network(folder: str) -> bool:
    mounts = [line.split()[1:3] for line in read_text("/proc/self/mounts").splitlines()]
    real = Path(folder).resolve()
    kinds = {Path(point): kind for point, kind in mounts}
    kind = next((kinds[above] for above in (real, *real.parents) if above in kinds), "")
    return bool(_NETWORK_FILE_SYSTEMS.fullmatch(kind))


def choose_entries(folders: Folders) -> list[Entry]:
    """Those that were last used, up to MOST_BYTES. A folder also holds other jobs' entries."""
    found = [
        (max(status.st_atime, status.st_mtime), Entry(kind, name, status.st_size, status.st_mtime))
        for kind, folder in folders.items()
        for name, status in _own_files(folder)
    ]
    chosen, room = [], MOST_BYTES
    for _, entry in sorted(found, reverse=True):
        if entry.size <= room:
            chosen.append(entry)
            room -= entry.size
    # In the order in which they were written, so that none arrives before those that it refers to.
    return sorted(chosen, key=lambda entry: (entry.modified, entry))


def _own_files(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for parent, inner, names in os.walk(folder):
        inner[:] = [name for name in inner if not _LEFT_OUT.fullmatch(name)]
        for path in (f"{parent}/{name}" for name in names if not _LEFT_OUT.fullmatch(name)):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                    yield os.path.relpath(path, folder), status


def pack(folders: Folders, entries: list[Entry]) -> bytes:
    # The usual folder may have another name on another node, as under a TMPDIR of its own.
    named = {kind: "" if path == usual_folder(kind) else path for kind, path in folders.items()}
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))

        add(_FOLDERS, json.dumps(named).encode())
        for kind, name, _, _ in entries:
            with contextlib.suppress(OSError):
                if not is_unfinished(path := Path(folders[kind], name)):
                    add(f"{kind}/{name}", path.read_bytes())
    return out.getvalue()


def unpack(data: bytes) -> tuple[int, set[str]]:
    """Adds what is missing, while a rank may be using the cache. Returns the number of those
    files, and the kinds of code in the archive.
    """
    folders: dict[str, str] = {}
    added, kinds = 0, set()
    with tarfile.open(fileobj=io.BytesIO(data), mode="r|gz") as archive:
        for member in archive:
            content = archive.extractfile(member)
            assert content
            if member.name == _FOLDERS:
                folders = {k: _claim(p or usual_folder(k)) for k, p in json.load(content).items()}
                continue
            kind, *parts = PurePosixPath(member.name).parts
            path = Path(folders[kind], *parts)
            kinds |= {kind, CPP} if path.suffix == ".cpp" else {kind}
            if ".." not in parts and not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
                    file.write(content.read())
                os.replace(file.name, path)
                added += 1
    return added, kinds


def _claim(folder: str) -> str:
    """Ranks run what is in it, so it must not be one that another user has made."""
    os.makedirs(folder, 0o700, exist_ok=True)
    if not is_ours(os.path.realpath(folder)):
        raise PermissionError(f"{folder} belongs to another user")
    return folder


def is_unfinished(path: Path) -> bool:
    """The C++ compiler writes in place, and Inductor takes any file of that name for its result."""
    if path.suffix not in (".so", ".o", ".gch"):
        return False
    with path.open("rb") as file:
        start = file.read(_ELF.size)
    if path.suffix == ".gch":  # GCC replaces this mark when it has written the rest.
        return not start or start.startswith(b"gpcWrite")
    magic, offset, size, count = _ELF.unpack(start.ljust(_ELF.size, b"\0"))
    return bool(magic != b"\x7fELF" or offset + size * count > path.stat().st_size)


def remove_unfinished(inductor_folder: str, since: float) -> None:
    """Of the files that were made since then, unless another job is compiling them just now."""
    headers = Path(_inductors_default(), "precompiled_headers")  # They ignore the variable.
    for folder in {headers, *Path(inductor_folder).iterdir()}:
        with contextlib.suppress(OSError):
            for path in folder.iterdir() if folder.stat().st_mtime >= since else ():
                locks = folder if path.suffix == ".gch" else folder.parent
                with contextlib.suppress(OSError):
                    if is_unfinished(path):
                        _remove_unless_locked(path, locks / f"locks/{path.name.split('.')[0]}.lock")


def _remove_unless_locked(path: Path, lock: Path) -> None:
    with contextlib.ExitStack() as held:
        with contextlib.suppress(FileNotFoundError):
            fcntl.flock(held.enter_context(lock.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
