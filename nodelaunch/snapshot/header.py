"""How a snapshot lies in its buffer. This needs no torch.

    prefix | each tensor's bytes | table | skeleton

The table is JSON, and describes the tensors. The skeleton is the state's pickle, in which each
tensor is only its number.
"""

from __future__ import annotations

import json
import os
import struct
from typing import NamedTuple

# The table's offset and size, the skeleton's size, and `is_from_disk`.
PREFIX = struct.Struct("<QQQ?")
ALIGNMENT = 64


class Entry(NamedTuple):
    offset: int
    size: int  # in bytes
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    device: str
    requires_grad: bool


class Header(NamedTuple):
    start: int
    table: bytes
    skeleton: bytes
    is_from_disk: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.table) + len(self.skeleton)

    @property
    def entries(self) -> list[Entry]:
        return list(map(Entry._make, json.loads(self.table)))

    def write(self, fd: int) -> None:
        # Opened anew, as `fd` shares its file offset with other processes.
        with open(f"/proc/self/fd/{fd}", "r+b") as file:
            file.write(
                PREFIX.pack(self.start, len(self.table), len(self.skeleton), self.is_from_disk)
            )
            file.seek(self.start)
            file.writelines((self.table, self.skeleton))

    @staticmethod
    def read(fd: int) -> Header:
        start, table, skeleton, is_from_disk = PREFIX.unpack(os.pread(fd, PREFIX.size, 0))
        with open(f"/proc/self/fd/{fd}", "rb") as file:
            file.seek(start)
            return Header(start, file.read(table), file.read(skeleton), is_from_disk)
