"""The few operations that a rendezvous needs, on each kind of store. Any may raise or block."""

from __future__ import annotations

import contextlib
import os
import time
from datetime import timedelta
from typing import Any

_WAKEUPS_KEPT = 64
_ETCD_TTL = 7200
# Starts each value. Before 2.4, torch makes a reply's bytes without the GIL, and on Python 3.10
# that crashes if they are fewer than two.
_PAD = b"::"


class Store:
    """A key that is missing reads as empty."""

    poll = 0.05  # seconds between two looks at one key

    def get(self, key: str) -> bytes:
        raise NotImplementedError

    def set(self, key: str, value: bytes) -> None:
        raise NotImplementedError

    def claim(self, key: str, value: bytes) -> bytes:
        """Set it unless it has a value. Returns the one that it has now."""
        raise NotImplementedError

    def take_slot(self, group: str, agent: str) -> str:
        """A key of the agent's own, which `get_slots` reads."""
        return f"{group}/{agent}"

    def get_slots(self, group: str) -> list[bytes]:
        raise NotImplementedError

    def wake(self, wakeup: str, number: int) -> None:
        """Wake those who await that number."""

    def await_wakeup(self, wakeup: str, number: int, timeout: float) -> None:
        """May return early."""
        time.sleep(self.poll)


class TorchStore(Store):
    poll = 0.01

    def __init__(self, client: Any, name: str, is_shared: bool = False) -> None:
        """A client that `is_shared` among threads must not wait, as that would block the others."""
        self._client, self._prefix, self._is_shared = client, f"{name}/", is_shared
        self._slots: list[str] = []

    def get(self, key: str) -> bytes:
        # Its own get() would wait for the key. This hands back what it expected of a missing one.
        return self._compare_set(key, _PAD, b"")

    def set(self, key: str, value: bytes) -> None:
        self._client.set(self._prefix + key, _PAD + value)

    def claim(self, key: str, value: bytes) -> bytes:
        return self._compare_set(key, b"", value)

    def take_slot(self, group: str, agent: str) -> str:
        return f"{group}/{self._client.add(self._prefix + group, 1)}"

    def get_slots(self, group: str) -> list[bytes]:
        client = self._client
        for number in range(len(self._slots), client.add(self._prefix + group, 0)):
            # Close the gap that an agent leaves if it dies between taking a number and writing.
            self.claim(f"{group}/{number + 1}", b"")
            self._slots.append(f"{self._prefix}{group}/{number + 1}")
        if self._slots and hasattr(client, "multi_get"):  # since torch 2.1
            values = client.multi_get(self._slots)
        else:
            values = map(client.get, self._slots)
        return [value.removeprefix(_PAD) for value in values]

    def wake(self, wakeup: str, number: int) -> None:
        if not self._is_shared:
            self.set(f"{wakeup}/{number}", b".")
            self._client.delete_key(f"{self._prefix}{wakeup}/{number - _WAKEUPS_KEPT}")

    def await_wakeup(self, wakeup: str, number: int, timeout: float) -> None:
        if self._is_shared:
            time.sleep(Store.poll)
        else:
            self._client.wait([f"{self._prefix}{wakeup}/{number}"], timedelta(seconds=timeout))

    def _compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        now = self._client.compare_set(self._prefix + key, expected, _PAD + value)
        return bytes(now).removeprefix(_PAD)


class EtcdStore(Store):
    """The keys are in one directory, which etcd removes two hours after the last write."""

    def __init__(self, client: Any, name: str) -> None:
        import etcd  # type: ignore[import-untyped]

        self._client, self._folder = client, f"/{name.replace('/', '-')}.keys"
        self._missing, self._taken = etcd.EtcdKeyNotFound, (etcd.EtcdAlreadyExist, etcd.EtcdNotFile)
        self._renewal_due = 0.0
        with contextlib.suppress(*self._taken):
            client.write(self._folder, None, dir=True, ttl=_ETCD_TTL, prevExist=False)

    def get(self, key: str) -> bytes:
        # Read from a quorum, as one etcd server may lag behind the leader.
        with contextlib.suppress(self._missing):
            return str(self._client.read(f"{self._folder}/{key}", quorum=True).value).encode()
        return b""

    def set(self, key: str, value: bytes) -> None:
        self._client.write(f"{self._folder}/{key}", value.decode())
        if time.monotonic() >= self._renewal_due:
            self._client.write(self._folder, None, dir=True, ttl=_ETCD_TTL, prevExist=True)
            self._renewal_due = time.monotonic() + _ETCD_TTL / 10

    def claim(self, key: str, value: bytes) -> bytes:
        with contextlib.suppress(*self._taken):
            self._client.write(f"{self._folder}/{key}", value.decode(), prevExist=False)
        return self.get(key)

    def get_slots(self, group: str) -> list[bytes]:
        with contextlib.suppress(self._missing):
            found = self._client.read(f"{self._folder}/{group}", recursive=True, quorum=True)
            return [leaf.value.encode() for leaf in found.leaves if leaf.value]
        return []


class FolderStore(Store):
    """A file for each key, on a file system that the nodes share."""

    def __init__(self, folder: str, nodes: int) -> None:
        self._folder, self.poll = folder, max(Store.poll, nodes / 500)

    def get(self, key: str) -> bytes:
        path = f"{self._folder}/{key}"
        with contextlib.suppress(FileNotFoundError):
            # Opening the folder makes NFS forget that it has found the file missing.
            os.close(os.open(os.path.dirname(path), os.O_RDONLY))
            with open(path, "rb") as file:
                return file.read()
        return b""

    def set(self, key: str, value: bytes) -> None:
        os.replace(self._draft(key, value), f"{self._folder}/{key}")

    def claim(self, key: str, value: bytes) -> bytes:
        draft = self._draft(key, value)
        with contextlib.suppress(FileExistsError):
            os.link(draft, f"{self._folder}/{key}")
        os.unlink(draft)
        return self.get(key)

    def get_slots(self, group: str) -> list[bytes]:
        os.makedirs(f"{self._folder}/{group}", exist_ok=True)
        names = os.listdir(f"{self._folder}/{group}")
        return [self.get(f"{group}/{name}") for name in names if not name.endswith(".draft")]

    def _draft(self, key: str, value: bytes) -> str:
        path = f"{self._folder}/{key}.{os.urandom(6).hex()}.draft"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(value)
        return path
