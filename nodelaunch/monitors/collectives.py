"""Reads what worker/collectives.py offers of a rank's Flight Recorder."""

from __future__ import annotations

import contextlib
import http.client
import json
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from nodelaunch.host.files import read_text
from nodelaunch.protocol.evidence import Call, Group

Entry = dict[str, Any]

_HANDLERS = ("fr_trace_json", "dump_nccl_trace_json")
_PATIENCE = 3.0
_WINDOW = 4  # the calls that are kept on either side of the first unfinished one
_HABIT = 3  # calls after which one that is new stands out


def read_groups(state_file: str, can_answer: bool, has_failed: bool) -> tuple[Group, ...] | None:
    """None if there are no records. It blocks."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        final = read_text(f"{state_file}.final")
        dumps = None if final or not can_answer else _ask_server(f"{state_file}.socket")
        dumps = dumps or json.loads(final or read_text(f"{state_file}.records"))
        entries = [entry for dump in dumps for entry in dump.get("entries", ())]
        entries.sort(key=lambda entry: entry["time_created_ns"])
        if has_failed and entries and all(map(_has_finished, entries)):
            entries[-1].update(retired=False, state="")  # gloo retires the one that has failed
        members = json.loads(read_text(f"{state_file}.groups"))
        return tuple(_summarise(entries, members)) if entries or _is_recording(dumps) else None
    return None


def _is_recording(dumps: Sequence[Any]) -> bool:
    return any(dump.get("pg_config") for dump in dumps)


def _ask_server(path: str) -> list[Any]:
    dumps = []
    folder, name = os.path.split(path)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.ExitStack() as undo:
        undo.callback(os.close, handle := os.open(folder, os.O_PATH))
        for handler in _HANDLERS:
            server = http.client.HTTPConnection("localhost")
            server.sock = undo.enter_context(socket.socket(socket.AF_UNIX))
            server.sock.settimeout(_PATIENCE)
            server.sock.connect(f"/proc/self/fd/{handle}/{name}")
            server.request("POST", f"/handler/{handler}")
            if (response := server.getresponse()).status == 200:
                dumps.append(json.load(response))
        return dumps
    return []  # one backend's records alone would hide where the rank waits


def _summarise(entries: Sequence[Entry], members: dict[str, list[int]]) -> Iterator[Group]:
    calls, now = [_call(entry) for entry in entries], time.time()
    names = [entry["process_group"][0] for entry in entries]
    habits = list(pairwise([None, *zip(names, (call[1:4] for call in calls), strict=True)]))
    seen = Counter[object]()
    by_group: dict[str, list[Call]] = {name: [] for name in members}
    idle_for: dict[str, float] = {}
    for place, (entry, call, name) in enumerate(zip(entries, calls, names, strict=True)):
        seen[habits[place]] += 1
        idle_for[name] = now - entry["time_created_ns"] / 1e9
        waited = None if _has_finished(entry) else idle_for[name]
        is_unusual = place >= _HABIT and seen[habits[place]] == 1
        own = by_group.get(name, [])
        if own and 0 < call.number < own[-1].number:  # destroyed, and made again under its name
            own.clear()
        own.append(call._replace(waited=waited, is_unusual=is_unusual))
    for name, own in by_group.items():
        first = next((n for n, call in enumerate(own) if call.waited is not None), len(own))
        entered = max((call.number for call in own), default=0)
        window = tuple(own[max(first - _WINDOW, 0) : first + _WINDOW])
        yield Group(name, _spans(members[name]), entered, window, idle_for.get(name))


def _call(entry: Entry) -> Call:
    name = entry["profiling_name"].partition(":")[2]
    number = 0 if entry["is_p2p"] else entry["collective_seq_id"]
    elements = sum(map(math.prod, entry["input_sizes"]))
    return Call(number, name, elements, next(iter(entry["input_dtypes"]), ""))


def _has_finished(entry: Entry) -> bool:
    """Gloo only ever sets `retired`."""
    return bool(entry["retired"] or entry["state"] == "completed")


def _spans(ranks: list[int]) -> tuple[tuple[int, int, int], ...]:
    """Most groups are evenly spaced, and so take three numbers at any size."""
    ranks = sorted(ranks)
    span = (ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if ranks[1:] else 1)
    return (span,) if ranks == list(range(*span)) else tuple((r, r + 1, 1) for r in ranks)
