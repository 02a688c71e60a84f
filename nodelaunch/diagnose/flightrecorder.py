"""Reads what worker/collectives.py offers of a rank's Flight Recorder."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from nodelaunch.control.evidence import Call, Group
from nodelaunch.system.files import read_text

Entry = dict[str, Any]

_PATIENCE = 2.0  # Seconds to wait for a rank. One that holds the GIL never answers.
_WINDOW = 4  # the calls that are kept on either side of the first unfinished one
_HABIT = 3  # After so many calls in a group, a new kind of call counts as unusual.


def read_groups(state_file: str, can_answer: bool, has_failed: bool) -> tuple[Group, ...] | None:
    """None if there are no records. It blocks."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        final = f"{state_file}.final"
        answer = _ask(state_file) if can_answer and not os.path.exists(final) else None
        members, *dumps = answer or json.loads(
            read_text(final) or read_text(f"{state_file}.records")
        )
        return summarise(dumps, members, has_failed)
    return None


def _ask(state_file: str) -> list[Any] | None:
    asked_at = time.monotonic()
    try:
        with open(os.open(f"{state_file}.ask", os.O_WRONLY | os.O_NONBLOCK), "wb") as fifo:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{state_file}.answer")
            fifo.write(b"?")
    except OSError:  # The rank has no process group.
        return None
    while time.monotonic() < asked_at + _PATIENCE and not os.path.exists(f"{state_file}.final"):
        if text := read_text(f"{state_file}.answer"):
            return list(json.loads(text))
        time.sleep(0.01)
    return None


def summarise(
    dumps: Sequence[Any], members: dict[str, list[int]], has_failed: bool = False
) -> tuple[Group, ...] | None:
    entries = [entry for dump in dumps for entry in _without_batches(dump.get("entries", ()))]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    if not (entries or any(dump.get("pg_config") for dump in dumps)):  # the recorder is off
        return None
    is_gloo = entries and _backend(entries[-1]) == "gloo"
    if has_failed and is_gloo and all(map(_has_finished, entries)):
        entries[-1].update(retired=False, state="")  # gloo retires the one that has failed
    return tuple(_groups(entries, members))


def _without_batches(entries: Sequence[Entry]) -> list[Entry]:
    """NCCL records each call of a batch, and leaves it "scheduled" for ever. Only the entry that
    closes the batch has its state. After transfers, that one bears the last collective's number.
    """
    kept: list[Entry | None] = []
    # For each group, where in `kept` its entries since its last batch are.
    places: dict[str, list[int]] = {}
    for entry in entries:
        earlier = places.setdefault(entry["process_group"][0], [])
        last = kept[earlier[-1]] if earlier else None
        if not (last and entry["profiling_name"].endswith("coalesced") and _is_open(last, entry)):
            earlier.append(len(kept))
            kept.append(entry)
            continue
        count = "p2p_seq_id" if last["is_p2p"] else "collective_seq_id"
        state = {name: entry[name] for name in ("state", "retired")}
        for place in earlier:
            each = kept[place]
            if each and (each["is_p2p"], each[count]) == (last["is_p2p"], last[count]):
                kept[place] = each | state if last["is_p2p"] else None
        earlier.clear()
        if not last["is_p2p"]:
            kept.append(entry)
    return list(filter(None, kept))


def _is_open(last: Entry, closing: Entry) -> bool:
    """Whether `last` is of the batch that `closing` ends, and no call of its own."""
    return bool(last["collective_seq_id"] == closing["collective_seq_id"] and not last["retired"])


def _groups(entries: Sequence[Entry], members: dict[str, list[int]]) -> Iterator[Group]:
    """One for each backend of a group, as each counts for itself."""
    entries = [entry for entry in entries if entry["process_group"][0] in members]
    keys = [(entry["process_group"][0], _backend(entry)) for entry in entries]
    calls = [_call(entry, members[name]) for entry, (name, _) in zip(entries, keys, strict=True)]
    habits = list(pairwise([None, *zip(keys, (call[1:4] for call in calls), strict=True)]))
    seen, now = Counter[object](), time.time()
    unused = members.keys() - {name for name, _ in keys}
    by_group: dict[tuple[str, str], list[Call]] = {(name, ""): [] for name in sorted(unused)}
    idle_for: dict[tuple[str, str], float] = {}
    for place, (entry, call, key) in enumerate(zip(entries, calls, keys, strict=True)):
        seen[habits[place]] += 1
        idle_for[key] = now - entry["time_created_ns"] / 1e9
        waited = None if _has_finished(entry) else idle_for[key]
        is_unusual = place >= _HABIT and seen[habits[place]] == 1
        own = by_group.setdefault(key, [])
        # The group was destroyed, and made again under the same name.
        if own and 0 < call.number < own[-1].number:
            own.clear()
        own.append(call._replace(waited=waited, is_unusual=is_unusual))
    last_numbers = {
        key: entry["collective_seq_id"] for key, entry in zip(keys, entries, strict=True)
    }
    for (name, backend), own in by_group.items():
        first = next((n for n, call in enumerate(own) if call.waited is not None), len(own))
        yield Group(
            name,
            _spans(members[name]),
            entered=last_numbers.get((name, backend), 0),
            calls=tuple(own[max(first - _WINDOW, 0) : first + _WINDOW]),
            idle_for=idle_for.get((name, backend)),
            backend=backend,
            has_transfers=any(not call.number for call in own),
        )


def _backend(entry: Entry) -> str:
    return str(entry["profiling_name"].partition(":")[0])


def _call(entry: Entry, members: Sequence[int]) -> Call:
    name = entry["profiling_name"].partition(":")[2]
    number = 0 if entry["is_p2p"] else entry["collective_seq_id"]
    elements = sum(map(math.prod, entry["input_sizes"]))
    call = Call(number, name, elements, next(iter(entry["input_dtypes"]), ""))
    if transfer := re.fullmatch(r"(send|recv) \d+(?:->|<-)(\d+)", name):  # ranks within the group
        call = call._replace(name=transfer[1], peer=members[int(transfer[2])])
    if _backend(entry) == "nccl":
        call = call._replace(is_started=entry["state"] != "scheduled")
    return call


def _has_finished(entry: Entry) -> bool:
    """Gloo only ever sets `retired`."""
    return bool(entry["retired"] or entry["state"] == "completed")


def _spans(ranks: list[int]) -> tuple[tuple[int, int, int], ...]:
    """Most groups are evenly spaced, and so take three numbers at any size."""
    ranks = sorted(ranks)
    span = (ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if ranks[1:] else 1)
    return (span,) if ranks == list(range(*span)) else tuple((r, r + 1, 1) for r in ranks)
