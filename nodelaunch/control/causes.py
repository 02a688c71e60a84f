"""Why an attempt or a job has ended, and the one ordering by which rival causes are compared.

The coordinator uses the ordering for each attempt. Where no coordinator lives to decide, so do an
agent that leaves, the driver, and the readers of result files and run records.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from nodelaunch.wording import clock


class Cause(NamedTuple):
    kind: str  # "rank", "hang", "straggler", "signal", "request", "membership" or "launch"
    status: int  # The exit status that the job gets if it ends for this cause.
    summary: str
    time: float  # Seconds since the epoch, by the clock of whichever host found the cause.
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    error: str = ""  # The end of the rank's output: mostly a traceback.
    secondhand: bool = False  # True if the cause only says that a peer or the coordinator was lost.
    notes: tuple[str, ...] = ()  # Advice for the user: what the error means, and what to do.
    bad_output: bool = False  # True if --fail_on has matched.

    @property
    def is_failure(self) -> bool:
        """Whether the ranks have failed, so that a restart might help."""
        return self.kind in ("rank", "hang", "straggler")


def status_for(cause: Cause | None) -> int:
    """The exit status. Everywhere, a cause of None means success."""
    return cause.status if cause else 0


def describe_cause(cause: Cause) -> str:
    if cause.kind == "rank":
        lines = [f"first failure, at {clock(cause.time)}: {cause.summary}"]
    else:
        lines = [cause.summary]
    lines += [f"    {line}".rstrip() for line in cause.error.splitlines()]
    lines += [f"  > {note}" for note in cause.notes]
    return "\n".join(lines)


class Precedence(IntEnum):
    """How well a claim explains an end, best first. Result files have these numbers in their
    names, so the first two must keep theirs.
    """

    DECIDED_FAILURE = 0  # A coordinator has seen every node, and has chosen this cause.
    DECIDED_SUCCESS = 1
    FIRSTHAND = 2  # The cause arose where it was seen, as a rank's own error does.
    LOST_COORDINATOR = 3
    LOST_PEER = 4  # A rank failed only because another had, as in "connection closed by peer".
    SIGNALLED_EXIT = 5  # srun and the batch script signal all other agents once one has ended.
    SUCCESS = 6  # Of one node, which says nothing about the others.


class Claim(NamedTuple):
    """One party's word on why an attempt or a job has ended."""

    precedence: Precedence
    began: float  # Decides between equals. Claims that are compared must use the same clock.
    cause: Cause | None


def claim_about_attempt(cause: Cause | None, began: float) -> Claim:
    if not cause:
        return Claim(Precedence.SUCCESS, began, cause)
    if not cause.secondhand:
        return Claim(Precedence.FIRSTHAND, began, cause)
    if cause.is_failure:
        return Claim(Precedence.LOST_PEER, began, cause)
    return Claim(Precedence.LOST_COORDINATOR, began, cause)


def claim_about_job(cause: Cause | None, is_decided: bool) -> Claim:
    """What an agent says as it exits. `is_decided` is true if the cause is its coordinator's.

    Without a coordinator there is no common clock, so equals are compared by their hosts' clocks.
    """
    began = cause.time if cause else 0
    if cause and cause.kind == "signal":
        return Claim(Precedence.SIGNALLED_EXIT, began, cause)
    if not is_decided:
        return claim_about_attempt(cause, began)
    return Claim(Precedence.DECIDED_FAILURE if cause else Precedence.DECIDED_SUCCESS, began, cause)


def best_claim(claims: Iterable[Claim]) -> Claim:
    return min(claims, key=lambda claim: (claim.precedence, claim.began))
