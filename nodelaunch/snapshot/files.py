"""Snapshots on disk, in the format of torch.save, but written without torch.

That is a zip file, so each member has a checksum. Beside torch's members are a buffer's table and
skeleton, from which it is filled again. Run as a program, this writes buffers to disk.
"""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import pickle
import pickletools
import re
import shutil
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator

from nodelaunch.errors import LAUNCH_FAILED, LaunchError
from nodelaunch.protocol.snapshots import Copy
from nodelaunch.snapshot.header import Entry, Header

VERSION = 1
_PIECE = 8 << 20
_STORAGES = {"float16": "Half", "bfloat16": "BFloat16", "float32": "Float", "float64": "Double"}
_STORAGES |= {"uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long"}
_STORAGES |= {"bool": "Bool", "complex64": "ComplexFloat", "complex128": "ComplexDouble"}


def list_copies(folder: str, rank: int) -> list[Copy]:
    """Those that have a file for this rank, or are whole for another number of ranks."""
    found = _survey(folder) if folder else ()
    return [copy for copy, files in found if files >= copy.world or _has(folder, copy, rank)]


def read_file(path: str, fd: int, reserve: Callable[[int], None]) -> str:
    """Fill the buffer `fd`. Returns what is wrong with the file, if anything."""
    try:
        with zipfile.ZipFile(path) as archive, open(f"/proc/self/fd/{fd}", "r+b") as buffer:
            about = json.loads(archive.read("snapshot/nodelaunch/about.json"))
            if about["version"] > VERSION:
                problem = (
                    f"{path} has format {about['version']}, and this nodelaunch knows {VERSION}"
                )
                raise LaunchError(f"{problem}; install a newer one", LAUNCH_FAILED)
            parts = (archive.read(f"snapshot/nodelaunch/{name}") for name in ("table", "skeleton"))
            header = Header(about["start"], next(parts), next(parts), is_from_disk=True)
            reserve(header.end)
            for number, entry in enumerate(header.entries):
                buffer.seek(entry.offset)
                with archive.open(f"snapshot/data/{number}") as member:
                    shutil.copyfileobj(member, buffer, _PIECE)
        header.write(fd)
    except (FileNotFoundError, EOFError, zipfile.BadZipFile, LookupError, ValueError) as error:
        return str(error) or "it is cut short"
    except OSError as error:  # it may be whole, and an older one would cost the work since
        raise LaunchError(
            f"cannot read the snapshot {path}: {error.strerror}", LAUNCH_FAILED
        ) from None
    return ""


def write_file(path: str, fd: int, step: int) -> None:
    header, draft = Header.read(fd), f"{path}.{os.urandom(4).hex()}.partial"
    entries = header.entries
    small = {
        "data.pkl": b"".join(_for_torch(step, header.skeleton, entries)),
        "version": b"3\n",  # of torch's format
        "byteorder": sys.byteorder.encode(),
        "nodelaunch/about.json": json.dumps({"version": VERSION, "start": header.start}).encode(),
        "nodelaunch/table": header.table,
        "nodelaunch/skeleton": header.skeleton,
    }
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with open(draft, "wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                for name, data in small.items():
                    archive.writestr(f"snapshot/{name}", data)
                for number, (offset, size, *_) in enumerate(entries):
                    with archive.open(
                        f"snapshot/data/{number}", "w", force_zip64=size > 1 << 30
                    ) as out:
                        for done in range(0, size, _PIECE):
                            out.write(os.pread(fd, min(_PIECE, size - done), offset + done))
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
        os.fsync(os.open(os.path.dirname(path), os.O_RDONLY))  # before an older one is removed
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def _for_torch(step: int, skeleton: bytes, entries: list[Entry]) -> Iterator[bytes]:
    """The pickle of {"version", "step", "state"}. The skeleton is never unpickled here, since its
    classes are the script's: each tensor's number is replaced by the opcodes that rebuild it.
    """
    yield b"\x80\x02}(" + b"".join(map(_opcodes, ("version", VERSION, "step", step, "state")))
    done, number, number_at, seen = 2, 0, 0, set()
    for opcode, argument, at in pickletools.genops(skeleton):
        assert at is not None
        if opcode.name == "BINPERSID":
            memo = struct.pack("<I", 2**22 + number)  # beyond those of the skeleton
            rebuilt = (
                b"j" + memo if number in seen else _rebuild(number, entries[number]) + b"r" + memo
            )
            yield skeleton[done:number_at] + rebuilt
            done = at + 1
            seen.add(number)
        elif isinstance(argument, int):
            number, number_at = argument, at
    yield skeleton[done:-1] + b"u."


def _rebuild(number: int, entry: Entry) -> bytes:
    """Newer dtypes have no storage class, and torch cannot rebuild them with requires_grad."""
    name, shape = _STORAGES.get(entry.dtype), tuple(entry.shape)
    kind = f"ctorch\n{name}Storage\n" if name else "ctorch.storage\nUntypedStorage\n"
    where = (str(number), entry.device, math.prod(shape) if name else entry.size)
    form = (0, shape, tuple(entry.stride), entry.requires_grad and bool(name))
    return b"".join(
        [
            b"ctorch._utils\n_rebuild_tensor_v%d\n(" % (2 if name else 3),
            b"(%s%s%stQ" % (_opcodes("storage"), kind.encode(), b"".join(map(_opcodes, where))),
            *map(_opcodes, form),
            b"ccollections\nOrderedDict\n)R",
            b"tR" if name else b"ctorch\n%s\ntR" % entry.dtype.encode(),
        ]
    )


def _opcodes(value: object) -> bytes:
    """With no header, no end, and no use of the memo."""
    pickler = pickle.Pickler(out := io.BytesIO(), 2)
    pickler.fast = True
    pickler.dump(value)
    return out.getvalue()[2:-1]


def _has(folder: str, copy: Copy, rank: int) -> bool:
    return os.path.exists(f"{folder}/{copy.file(rank)}")


def _survey(folder: str) -> list[tuple[Copy, int]]:
    """Each with the number of its files, newest first. One with none counts as a shard's."""
    found = []
    for name in os.listdir(folder):
        if match := re.fullmatch(r"step-(\d+)-([0-9a-f]+)", name):
            with contextlib.suppress(OSError):
                files = "\n".join(os.listdir(f"{folder}/{name}"))
                worlds = re.findall(r"(?m)^(?:rank-\d+-of-(\d+)|replicated)\.pt$", files)
                world = int(worlds[0] or 0) if worlds else 1
                found.append((Copy(int(match[2], 16), int(match[1]), world), len(worlds)))
    return sorted(found, reverse=True)


def _prune(folder: str, keep: int) -> None:
    for copy, files in _survey(folder):
        if keep <= 0:
            shutil.rmtree(f"{folder}/{copy.folder}", ignore_errors=True)
        keep -= files >= copy.world


def main() -> None:
    folder, keep, copy, buffers = json.loads(sys.argv[1])
    os.nice(10)
    try:
        for rank, fd in buffers:
            if not _has(folder, Copy(*copy), rank):
                write_file(f"{folder}/{Copy(*copy).file(rank)}", fd, Copy(*copy).step)
        _prune(folder, keep)
    except OSError as error:
        sys.exit(error.strerror)
