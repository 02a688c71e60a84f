"""What an agent and its replicator say to each other. A shard is a rank, the agent's descriptor of
its buffer, and its size.
"""

from typing import NamedTuple

from nodelaunch.control.snapshotmessages import Copy

Shards = tuple[tuple[int, int, int], ...]


class Setup(NamedTuple):
    node_rank: int
    nodes: int
    partners: int
    master_addr: str


class Listening(NamedTuple):
    port: int


class Outgoing(NamedTuple):
    port: int  # Of the first node's store.
    copy: Copy
    shards: Shards


class Incoming(NamedTuple):
    """The replicator asks for buffers, and the agent answers with the same, filled in."""

    link: int  # Which of the nodes that send to this one.
    copy: Copy
    shards: Shards


class Arrived(NamedTuple):
    link: int
