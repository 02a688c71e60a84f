"""The helper process that offers a node's compile caches to the job, or fetches those of others.

An archive lies in the folder of a submitted job, where it outlives a requeue. Any other job's is
served from a store of torch's. Whoever reaches that store can write to it, so an archive's digest
travels with the job's own messages, and is checked before anything is unpacked.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import tarfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

from nodelaunch.control import cachemessages as m
from nodelaunch.control.codec import Decoder, encode
from nodelaunch.system.channel import Inbox
from nodelaunch.system.files import is_ours, make_private
from nodelaunch.system.memory import read_headroom
from nodelaunch.system.network import address_towards
from nodelaunch.warm import cachefiles

_SETTLED = 2.0  # Seconds for which the caches must be unchanged before they are packed.
_LONGEST_PAUSE = 30.0
_IDLE_FOR_WORK = 20  # After each look at the caches, the helper sleeps so many times as long.
_PIECE = 4 << 20  # A store refuses a value of more than 8 MiB.
_TIMEOUT = timedelta(seconds=20)
_MEMORY = 3 * cachefiles.MOST_BYTES  # An archive twice over, and torch.

Tell = Callable[[object], object]


def share(order: m.Share, tell: Tell) -> None:
    """Runs until it is killed, and offers the caches anew whenever they have grown."""
    folders = {kind: path for kind, path in order.folders if not cachefiles.is_on_network(path)}
    publish = _Folder(order.folder, order.slot) if order.folder else _Store(order.master_addr)
    seen: list[cachefiles.Entry] = []
    offered, pause = seen, _SETTLED
    while folders:
        began, before, seen = time.thread_time(), seen, cachefiles.choose_entries(folders)
        pause = min(2 * pause, _LONGEST_PAUSE) if seen == offered != [] else _SETTLED
        if seen == before != offered and read_headroom() > _MEMORY:
            data, offered = cachefiles.pack(folders, seen), seen
            packed, digest = time.thread_time(), hashlib.sha256(data).hexdigest()
            tell(publish(m.CacheOffer(order.slot, cachefiles.describe_machine(), digest), data))
            began += time.thread_time() - packed  # The import of torch is no reason to sleep.
        time.sleep(max(pause, _IDLE_FOR_WORK * (time.thread_time() - began)))


class _Folder:
    def __init__(self, folder: str, slot: int) -> None:
        self._folder, self._slot = Path(folder), slot

    def __call__(self, offer: m.CacheOffer, data: bytes) -> m.CacheOffer:
        make_private(str(self._folder))
        path = self._folder / f"{self._slot}-{offer.machine}-{offer.digest}.tgz"
        (partial := path.with_suffix(".partial")).write_bytes(data)
        partial.replace(path)
        for older in set(self._folder.glob(f"{self._slot}-*")) - {path}:
            older.unlink(missing_ok=True)
        return offer._replace(path=str(path))


class _Store:
    def __init__(self, master_addr: str) -> None:
        self._master_addr, self._port = master_addr, 0
        self._keys: list[str] = []

    def __call__(self, offer: m.CacheOffer, data: bytes) -> m.CacheOffer:
        from torch._C._distributed_c10d import TCPStore

        if not self._port:
            self._address = address_towards(self._master_addr)
            self._store = TCPStore(self._address, 0, is_master=True, wait_for_workers=False)
            self._port = self._store.port
        while self._keys:
            self._store.delete_key(self._keys.pop())
        for number, start in enumerate(range(0, len(data), _PIECE)):
            self._keys.append(key := f"{offer.digest}/{number}")
            self._store.set(key, data[start : start + _PIECE])  # type: ignore[arg-type]
        return offer._replace(address=self._address, port=self._port, pieces=len(self._keys))


def fetch(order: m.Fetch, tell: Tell) -> None:
    for offer in order.offers or _left_in(order.folder, order.slot):
        try:
            added, kinds = cachefiles.unpack(_read(offer))
        except (OSError, RuntimeError, ValueError, tarfile.TarError) as error:
            tell(m.Fetched(problem=str(error).partition("\n")[0][:200]))
        else:
            tell(m.Fetched(added, tuple(kinds)))


def _left_in(folder: str, slot: int) -> list[m.CacheOffer]:
    """From before a requeue. The node that had this one's place has compiled the same code."""
    offers = []
    for path in Path(folder).glob("*.tgz") if is_ours(folder) else ():
        with contextlib.suppress(ValueError):
            its_slot, machine, digest = path.stem.split("-")
            offers.append(m.CacheOffer(int(its_slot), machine, digest, path=str(path)))
    return sorted(offers, key=lambda offer: abs(offer.slot - slot))[:1]


def _read(offer: m.CacheOffer) -> bytes:
    if offer.machine != cachefiles.describe_machine():
        raise ValueError("it was compiled for another kind of CPU")
    if offer.path:
        data = Path(offer.path).read_bytes()
    else:
        from torch._C._distributed_c10d import TCPStore

        store = TCPStore(offer.address, offer.port, timeout=_TIMEOUT)
        data = b"".join(store.get(f"{offer.digest}/{number}") for number in range(offer.pieces))
    if hashlib.sha256(data).hexdigest() != offer.digest:
        raise ValueError("it is damaged")
    return data


def main() -> None:
    os.umask(0o077)
    out = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What torch prints is not a message.

    def tell(message: object) -> None:
        out.write(encode(message) + b"\n")

    match order := Inbox(sys.stdin.fileno(), Decoder()).receive():
        case m.Share():
            share(order, tell)
        case m.Fetch():
            fetch(order, tell)
