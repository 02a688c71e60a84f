"""What the transports say for their own sake, beside the events and commands that they carry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nodelaunch.control.restarts import Requeues
from nodelaunch.spec.envfile import Setting
from nodelaunch.spec.rendezvous import Rendezvous, StoreSpec

# From the driver to an agent, in this order, and the answers


class Setup(NamedTuple):
    protocol: int  # codec.VERSION
    version: str
    argv: Sequence[str]
    env: Sequence[Setting]
    workdir: str
    lost_timeout: float
    terminal: Sequence[int] | None  # the size of the driver's stderr
    window: int  # how many bytes of each stream may be under way


class Problem(NamedTuple):
    text: str
    status: int


class Hello(NamedTuple):
    versions: str
    hostname: str
    gpus: Sequence[str]


class MasterAsked(NamedTuple):
    name: str
    port: int | None


class Master(NamedTuple):
    port: int
    addresses: Sequence[str]


class ReachAsked(NamedTuple):
    master: Master
    hostname: str
    first_will_do: bool


class Reached(NamedTuple):
    addresses: Sequence[str]


class PlanAsked(NamedTuple):
    id: str
    argv: Sequence[str]
    tokens: Sequence[str]
    coordinates: bool
    owns_allocation: bool  # True if the driver's srun made the allocation, and so must release it.
    task: str = ""  # of the Slurm array that the driver runs in


class Planned(NamedTuple):
    size: int
    rows: Sequence[Any] = ()  # This field and the next are filled only in a dry run.
    ranks: Sequence[Any] = ()
    log_folder: str | None = None


class Go(NamedTuple):
    pass


# Between them at any time


class To(NamedTuple):
    """For one of the agents that share a pipe."""

    token: str
    message: object


class Ping(NamedTuple):
    pass


class Credit(NamedTuple):
    fd: int
    size: int


class Closed(NamedTuple):
    """From the shell around an agent that shares its pipe."""

    code: int


# Between a supervisor and its store client


class ClientSetup(NamedTuple):
    agent: str
    run_id: str
    argv: Sequence[str]
    rendezvous: Rendezvous
    store: StoreSpec
    requeues: Requeues


class Trouble(NamedTuple):
    text: str


class Released(NamedTuple):
    """Nobody needs this node any more."""


# On the store


class Term(NamedTuple):
    number: int
    agent: str = ""  # The agent on whose node the coordinator runs.
    host: str = ""  # If that node serves a store for this term, its address.
    port: int = 0


class Bulletin(NamedTuple):
    """The coordinator's orders for all."""

    version: int = 0
    serial: int = 0  # of the latest order
    personal: int = 0  # The serial of the latest order that was for a single agent.
    orders: Sequence[Any] = ()
    end: str = ""  # "over" or "resigned" once this term will send no more.
