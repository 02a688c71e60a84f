"""Shows log files, or their last lines, and follows them as they grow and are rotated."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nodelaunch.record.history import fold
from nodelaunch.record.reading import find_records, plans_in
from nodelaunch.system.files import list_folder

_BLOCK = 1 << 20


class Log(NamedTuple):
    prefix: str  # tells one rank's lines from another's
    paths: tuple[str, ...]  # oldest first


class Choice(NamedTuple):
    ranks: Collection[int] = ()
    host: str = ""
    attempt: int | None = None  # A negative number counts from the last attempt.


def rank_logs(folder: str, choice: Choice) -> list[Log]:
    records = find_records(folder)
    attempts = fold(records.events()).attempts
    by_rank: dict[int, list[tuple[int, str]]] = {}
    for node in records.nodes:
        for plan in plans_in(node):
            # A requeue numbers the folders afresh.
            like = [attempt for attempt in attempts if attempt.number == plan["attempt"]]
            number = min(like, key=lambda a: abs(a.started - plan["time"])).attempt if like else -1
            if choice.attempt not in (None, number, number - len(attempts)):
                continue
            for rank in plan["ranks"]:
                is_on_host = choice.host in ("", rank["host"], rank["host"].partition(".")[0])
                if is_on_host and rank["rank"] in (choice.ranks or [rank["rank"]]):
                    own = f"{node}/attempt_{plan['attempt']}/{rank['local_rank']}"
                    by_rank.setdefault(rank["rank"], []).append((number, own))
    return [
        Log(
            "" if len(choice.ranks) == 1 else f"rank {rank}: ",
            tuple(path for _, own in sorted(folders) for path in _pieces(own)),
        )
        for rank, folders in sorted(by_rank.items())
    ]


def _pieces(folder: str) -> Iterator[str]:
    names = list_folder(folder)
    for log in ("stdout.log", "stderr.log"):
        numbers = (name.removeprefix(f"{log}.") for name in names)
        yield from (f"{folder}/{log}.{n}" for n in sorted(filter(str.isdecimal, numbers), key=int))
        yield f"{folder}/{log}"


class Printer:
    """Remembers how far it has come in each file, by its inode, which a rotation keeps."""

    def __init__(self, last_lines: int | None) -> None:
        self._last_lines = last_lines  # How much of the existing log is shown.
        self._offsets: dict[tuple[str, int], int] = {}
        self._open_line: str | None = None  # the prefix of the line that has not ended
        self.has_printed = False

    def show(self, logs: Sequence[Log]) -> None:
        for log in logs:
            if self._last_lines is not None:
                self._skip(log, self._last_lines)
            for path in log.paths:
                with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                    key, size = _identify(path, file.fileno())
                    known = self._offsets.get(key, 0)
                    file.seek(known if known <= size else 0)
                    while block := file.read(_BLOCK):
                        self._print(log.prefix, block)
                    self._offsets[key] = file.tell()
        self._last_lines = None
        sys.stdout.buffer.flush()

    def _skip(self, log: Log, lines: int) -> None:
        for path in reversed(log.paths):
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
                key, start = _identify(path, file.fileno())
                while lines and start:
                    start, lines = _line_before(file.fileno(), start), lines - 1
                self._offsets[key] = start

    def _print(self, prefix: str, block: bytes) -> None:
        out, mark = sys.stdout.buffer, prefix.encode()
        if self._open_line != prefix:
            out.write(mark if self._open_line is None else b"\n" + mark)
        out.write(block[:-1].replace(b"\n", b"\n" + mark) + block[-1:])
        self._open_line, self.has_printed = None if block.endswith(b"\n") else prefix, True


def _identify(path: str, fd: int) -> tuple[tuple[str, int], int]:
    found = os.fstat(fd)
    return (os.path.dirname(path), found.st_ino), found.st_size


def _line_before(fd: int, end: int) -> int:
    """Where the line that ends at `end` starts."""
    end -= 1
    while end > 0:
        start = max(end - 4096, 0)
        if (found := os.pread(fd, end - start, start).rfind(b"\n")) >= 0:
            return start + found + 1
        end = start
    return 0
