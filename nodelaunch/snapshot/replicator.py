"""The helper process that sends a node's shards to its partners, and receives those of others.

Each link between two nodes is a gloo group with a thread at either end, so a node connects to its
partners only, however large the job. Any error ends the process, and the agent reports it.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import mmap
import os
import queue
import threading
from collections.abc import Callable
from typing import NoReturn

import torch

from nodelaunch.control.codec import Decoder, encode
from nodelaunch.snapshot import peers, replicamessages
from nodelaunch.snapshot.replicamessages import Arrived, Incoming, Listening, Outgoing, Setup
from nodelaunch.system.channel import Inbox


def distances(nodes: int, count: int) -> list[int]:
    """From a node to each of its partners. Neighbours often share a rack, so they are far apart."""
    return [nodes * number // (count + 1) for number in range(1, count + 1)]


@functools.cache
def _mapped(fd: int, inode: int, size: int) -> torch.Tensor:
    with open(f"/proc/{os.getppid()}/fd/{fd}", "r+b") as file:
        memory = mmap.mmap(file.fileno(), size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def _buffer(fd: int, size: int) -> torch.Tensor:
    """The start of one of the agent's memory files."""
    stat = os.stat(f"/proc/{os.getppid()}/fd/{fd}")
    return _mapped(fd, stat.st_ino, stat.st_size)[:size]


class Replicator:
    def __init__(self, setup: Setup, line: int) -> None:
        self._setup, self._line, self._decoder = setup, line, Decoder(replicamessages)
        self._outgoing = [queue.SimpleQueue[Outgoing]() for _ in range(setup.partners)]
        self._incoming = [queue.SimpleQueue[Incoming]() for _ in range(setup.partners)]
        self._has_links, self._telling = False, threading.Lock()
        self._store = None if setup.node_rank else peers.serve_store(setup.master_addr)
        self._tell(Listening(self._store.port if self._store else 0))

    def take(self, message: Outgoing | Incoming) -> None:
        if isinstance(message, Incoming):
            self._incoming[message.link].put(message)
            return
        for link, waiting in enumerate(self._outgoing):
            waiting.put(message)
            if not self._has_links:
                _start(functools.partial(self._send, link, message.port))
                _start(functools.partial(self._receive, link, message.port))
        self._has_links = True

    def _connect(self, sender: int, link: int, port: int) -> peers.Peers:
        """The sender has rank 0 in the group."""
        master, rank = self._setup.master_addr, int(sender != self._setup.node_rank)
        return peers.Peers(peers.join_store(master, port), f"{sender}-{link}", rank, 2, master)

    def _send(self, link: int, port: int) -> None:
        partner = self._connect(self._setup.node_rank, link, port)
        while True:
            _, copy, shards = self._outgoing[link].get()
            peers.wait(partner.send_bytes(1, encode(Incoming(link, copy, shards))))
            for _, fd, size in shards:
                peers.wait(partner.send(1, _buffer(fd, size)))

    def _receive(self, link: int, port: int) -> None:
        node_rank, nodes, count, _ = self._setup
        sender = self._connect((node_rank - distances(nodes, count)[link]) % nodes, link, port)
        while True:
            self._tell(self._decoder.decode(sender.receive_bytes(0, peers.FOREVER)))
            for _, fd, size in self._incoming[link].get().shards:
                sender.receive(0, _buffer(fd, size))
            self._tell(Arrived(link))

    def _tell(self, message: object) -> None:
        with self._telling, open(self._line, "wb", closefd=False) as out:
            out.write(encode(message) + b"\n")


def _start(work: Callable[[], object]) -> None:
    threading.Thread(target=_run, args=(work,), daemon=True).start()


def _run(work: Callable[[], object]) -> NoReturn:
    try:
        work()
    except Exception as error:  # Gloo and the store raise errors of several kinds.
        os.write(2, f"\n{peers.describe_error(error)}\n".encode())
    os._exit(1)


def main() -> None:
    gc.freeze()
    line = os.dup(1)
    os.dup2(2, 1)  # What gloo prints is not a message.
    inbox = Inbox(0, Decoder(replicamessages))

    def serve() -> None:
        replicator = Replicator(inbox.receive(), line)
        with contextlib.suppress(EOFError):
            while True:
                replicator.take(inbox.receive())

    _run(serve)
