"""One rank's snapshot as a file in the format of torch.save, but written without torch.

That is a zip file, so each member has a checksum. Beside torch's members are a buffer's table and
skeleton, from which it is filled again.
"""

from __future__ import annotations

import io
import json
import math
import mmap
import os
import pickle
import pickletools
import shutil
import struct
import sys
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

from nodelaunch.errors import LaunchError, SnapshotError
from nodelaunch.snapshot.header import Entry, Header

VERSION = 1
_PIECE = 8 << 20
_SYNC_EVERY = 64 << 20
_STORAGES = {"float16": "Half", "bfloat16": "BFloat16", "float32": "Float", "float64": "Double"}
_STORAGES |= {"uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long"}
_STORAGES |= {"bool": "Bool", "complex64": "ComplexFloat", "complex128": "ComplexDouble"}


def read_file(path: str, allocate: Callable[[int], int]) -> str:
    """Fill the buffer whose descriptor `allocate` gives for a size. Returns what is wrong with the
    file, if anything.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            header = read_header(archive)
            with open(f"/proc/self/fd/{(fd := allocate(header.end))}", "r+b") as buffer:
                for number, entry in enumerate(header.entries):
                    buffer.seek(entry.offset)
                    with archive.open(member_name(number)) as member:
                        shutil.copyfileobj(member, buffer, _PIECE)
                    if buffer.tell() != entry.offset + entry.size:
                        return f"{path} is damaged (tensor {number} has the wrong size)"
        header.write(fd)
    except (LaunchError, MemoryError):
        raise
    except Exception as error:  # zipfile raises a different error for nearly every damaged field.
        return describe_damage(path, error)
    return ""


def read_header(archive: zipfile.ZipFile) -> Header:
    about = json.loads(archive.read("snapshot/nodelaunch/about.json"))
    check_version(about["version"], VERSION, str(archive.filename))
    table, skeleton = (archive.read(f"snapshot/nodelaunch/{n}") for n in ("table", "skeleton"))
    return Header(about["start"], table, skeleton, is_from_disk=True)


def member_name(number: int) -> str:
    return f"snapshot/data/{number}"


def describe_damage(path: str, error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{path} cannot be read ({error.strerror or error})"
    return f"{path} is damaged ({str(error) or 'it is cut short'})"


def check_version(found: int, known: int, path: str) -> None:
    if found > known:
        problem = f"{path} has format {found}, and this nodelaunch knows {known}"
        raise SnapshotError(f"{problem}; install a newer one")


def write_file(file: BinaryIO, fd: int, step: int) -> None:
    """Write the buffer `fd`, and return once it is on the disk."""
    header = Header.read(fd)
    entries = header.entries
    small = {
        "data.pkl": b"".join(_for_torch(step, header.skeleton, entries)),
        "version": b"3\n",  # of torch's format
        "byteorder": sys.byteorder.encode(),
        "nodelaunch/about.json": json.dumps({"version": VERSION, "start": header.start}).encode(),
        "nodelaunch/table": header.table,
        "nodelaunch/skeleton": header.skeleton,
    }
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    buffer = memoryview(mmap.mmap(fd, header.start, flags, mmap.PROT_READ))
    with ThreadPoolExecutor(1) as pool, zipfile.ZipFile(file, "w") as archive:
        sync: Future[None] = pool.submit(os.fdatasync, file.fileno())
        synced = 0
        for name, data in small.items():
            archive.writestr(f"snapshot/{name}", data)
        for number, (offset, size, *_) in enumerate(entries):
            with archive.open(member_name(number), "w", force_zip64=size > 1 << 30) as out:
                for start in range(offset, offset + size, _PIECE):
                    out.write(buffer[start : min(start + _PIECE, offset + size)])
                    # The disk works on what it has while the next checksums are computed.
                    if start > synced + _SYNC_EVERY and sync.done():
                        sync.result()  # Linux reports a failed write only to the first sync
                        sync, synced = pool.submit(os.fdatasync, file.fileno()), start
        sync.result()
    file.flush()
    os.fsync(file.fileno())


def _for_torch(step: int, skeleton: bytes, entries: list[Entry]) -> Iterator[bytes]:
    """The pickle of {"version", "step", "state"}. The skeleton is never unpickled here, since its
    classes are the script's: each tensor's number is replaced by the opcodes that rebuild it.
    """
    yield b"\x80\x02}(" + b"".join(map(_opcodes, ("version", VERSION, "step", step, "state")))
    done, number, number_at, seen = 2, 0, 0, set()
    for opcode, argument, at in pickletools.genops(skeleton):
        assert at is not None
        if opcode.name == "BINPERSID":
            # A memo index above any that the skeleton uses.
            memo = struct.pack("<I", 2**22 + number)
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
