"""DeepSpeed's --world_info: URL-safe base64 of the JSON object {host: [device ids]}."""

from __future__ import annotations

import binascii
import functools
import json

from nodelaunch.config.limits import MAX_LOCAL_RANKS, MAX_NODES
from nodelaunch.errors import LaunchError
from nodelaunch.wording import quoted

WorldInfo = dict[str, list[int | str]]

_FORM = 'expected base64 of JSON such as {"boxa": [0, 1], "boxb": [0, 1]}'


@functools.lru_cache(maxsize=1)  # a plan for every host reads the same one again
def decode_world_info(text: str) -> WorldInfo:
    pairs = _decode(text)
    if not isinstance(pairs, tuple):
        raise _error(f"it is not a JSON object; {_FORM}")
    if not pairs:
        raise _error(f"it names no host; {_FORM}")
    if len(pairs) > MAX_NODES:
        raise _error(f"it names {len(pairs):,} hosts, and the limit is {MAX_NODES:,}")
    world: WorldInfo = {}
    for host, ids in pairs:
        if host in world:
            raise _error(f"host {quoted(host)} is named twice; list its devices in one entry")
        _check(host, ids)
        world[host] = ids
    return world


def _decode(text: str) -> object:
    standard = text.strip().rstrip("=").replace("-", "+").replace("_", "/")
    try:
        data = binascii.a2b_base64(standard + "==")
        # a2b_base64 skips what it does not know, which would hide a damaged value.
        if len(data) != len(standard) * 3 // 4:
            raise ValueError
    except ValueError:
        raise _error(f"{quoted(text)} is not base64; {_FORM}") from None
    try:
        return json.loads(data, object_pairs_hook=tuple)  # a dict would hide a repeated host
    except (ValueError, RecursionError):
        shown = quoted(data.decode(errors="replace"))
        raise _error(f"it decodes to {shown}, which is not JSON; {_FORM}") from None


def _check(host: str, ids: object) -> None:
    if not host or not host.isprintable():
        raise _error(f"{quoted(host)} is not a host name; {_FORM}")
    if not isinstance(ids, list) or not ids:
        raise _error(f"host {quoted(host)} needs a list of one or more device ids, such as [0, 1]")
    if len(ids) > MAX_LOCAL_RANKS:
        raise _error(
            f"host {quoted(host)} has {len(ids):,} ranks, and the limit is {MAX_LOCAL_RANKS:,}"
        )
    for id in ids:
        if type(id) is int and id >= 0:
            continue
        if not (isinstance(id, str) and id and id.isprintable() and "," not in id):
            raise _error(
                f"host {quoted(host)} has the device id {quoted(id)}; "
                "expected a number from 0 up, or a name such as a UUID"
            )


def _error(problem: str) -> LaunchError:
    return LaunchError(f"--world_info: {problem}")
