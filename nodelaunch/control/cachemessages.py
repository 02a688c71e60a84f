"""How compile caches reach the job's other nodes. The coordinator only passes offers on."""

from typing import NamedTuple

# Only so many nodes offer their caches, evenly spread, as pipeline stages compile different code.
SLOTS = 8


class CacheOffer(NamedTuple):
    """An agent's report. The archive is at `path`, or else in `pieces` at a store."""

    slot: int
    machine: str  # Equal on nodes that can run each other's compiled code.
    digest: str  # SHA-256 of the archive.
    attempt: int = -1  # The nodes of this attempt have compiled the same for themselves.
    path: str = ""
    address: str = ""
    port: int = 0
    pieces: int = 0


class CacheOffers(NamedTuple):
    """The coordinator's command, with the latest offer of each slot."""

    offers: tuple[CacheOffer, ...]


# Between an agent and its helper


class Share(NamedTuple):
    folders: tuple[tuple[str, str], ...]  # Each a kind of cache, and where it is.
    slot: int
    folder: str  # Where a submitted job keeps its archives; empty for any other.
    master_addr: str


class Fetch(NamedTuple):
    offers: tuple[CacheOffer, ...]
    folder: str = ""  # With no offers, the archive that is left here for `slot` is taken.
    slot: int = 0


class Fetched(NamedTuple):
    files: int = 0  # Those that this node lacked.
    kinds: tuple[str, ...] = ()  # Of code in the archive, as worker/compiling.py names them.
    problem: str = ""
