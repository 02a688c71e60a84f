"""What one node's supervisor needs to know of the board."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from nodelaunch.report.outcome import Cause


class Seat(NamedTuple):
    """A node's place in a round."""

    node_rank: int
    nodes: int
    first_rank: int
    size: int
    master_addr: str
    master_port: int


class View(NamedTuple):
    round: int = -1  # until the board has been read
    running: bool = False  # or the round is still forming
    seat: Seat | None = None
    ending: Cause | None = None
    patient: bool = False
    restarts: int = 0
    pause: float = 0.0
    closed: bool = False
    verdict: str = ""
    hosts: Sequence[str] = ()  # those that are fit to run
    is_awaited: bool = False  # the others have yet to hear of our leaving, or still use our store
    warning: str | None = None

    @property
    def is_known(self) -> bool:
        return self.round >= 0

    @staticmethod
    def from_json(fields: Sequence[Any]) -> View:
        view = View(*fields)
        seat = Seat(*view.seat) if view.seat else None
        return view._replace(seat=seat, ending=Cause.from_json(view.ending))
