"""Which rank failed first, and which ones only followed."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from nodelaunch.control.causes import Cause
from nodelaunch.control.lastwords import LastWords, last_words, tells_of_timeout
from nodelaunch.system.rank import RankEnd
from nodelaunch.wording import describe_exit, status_of

SLOW_SHUTDOWN = 5.0  # how long a culprit may take to exit after its victims
SIGNAL_SPREAD = 0.25  # how long a signal to every process of a step may take to reach us
_RECENT = 3 * SLOW_SHUTDOWN
_USUAL_TIMEOUT = 1200.0  # NCCL's 600 s, and the minutes that torch then takes to abort
_LONGEST_TIMEOUT = 7500.0  # gloo's is 1,800 s, and many set 7,200
_CHATTER = 0.25  # output this close to an error may belong to it
_STOP_STATUSES = {128 + s for s in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)}
_CRASHES = (-signal.SIGKILL, -signal.SIGSEGV, -signal.SIGBUS)


def failed_by_itself(rank: RankEnd) -> bool:
    if not rank.code:
        return False
    return not rank.sent or (rank.code in _CRASHES and -rank.code not in rank.sent)


def lost_peer(rank: RankEnd) -> bool:
    return rank.code != -signal.SIGKILL and _words(rank).lost_peer


def time_to_await_cause(ranks: Sequence[RankEnd], has_peers: bool) -> float:
    """How many seconds from the first failure it is worth waiting for a better explanation."""
    first = _first_failure(ranks)
    assert first.code
    running = [rank for rank in ranks if rank.code is None]
    if (running or has_peers) and lost_peer(first):
        return SLOW_SHUTDOWN
    if any(0 < _began(first) - rank.stderr_time < SLOW_SHUTDOWN for rank in _dying(running)):
        return SLOW_SHUTDOWN
    return SIGNAL_SPREAD if status_of(first.code) in _STOP_STATUSES else 0


def blame(ranks: Sequence[RankEnd]) -> Cause:
    """The first cause, given that some rank failed by itself."""
    first = _first_failure(ranks)
    assert first.code
    cause = _cause(first, status_of(first.code), describe_exit(first.code), _began(first))
    return blame_stuck(ranks, cause) if cause.secondhand else cause


def blame_stuck(ranks: Sequence[RankEnd], victim: Cause) -> Cause:
    """A rank that raised an error and never exited, as when destroy_process_group() waits for
    the others; failing that, the victim. The others time out only much later.
    """
    within = _LONGEST_TIMEOUT if tells_of_timeout(victim.error) else _USUAL_TIMEOUT
    if not (stuck := [rank for rank in _dying(ranks, within) if rank.code is None]):
        return victim
    first = min(stuck, key=lambda rank: rank.stderr_time)
    if (silence := first.time - first.stderr_time) < _RECENT:
        return _cause(first, 1, "raised an error and was slow to shut down", first.stderr_time)
    # It may also have handled that error, and trained on in silence. So both are shown.
    cause = _cause(
        first, 1, f"raised an error, and was silent for {silence:.0f} s", first.stderr_time
    )
    said = victim.error.rpartition("\n")[2][:300]
    return cause._replace(
        notes=(f"If it had got over that error, look at rank {victim.rank}: {said}",)
    )


def _cause(first: RankEnd, status: int, how: str, when: float) -> Cause:
    return Cause(
        kind="rank",
        status=status,
        summary=f"rank {first.rank} on {first.host} (pid {first.pid}) {how}",
        time=when,
        rank=first.rank,
        host=first.host,
        pid=first.pid,
        error=_error_text(first),
        secondhand=lost_peer(first),
    )


def _words(rank: RankEnd) -> LastWords:
    return last_words(rank.stderr)


def _first_failure(ranks: Sequence[RankEnd]) -> RankEnd:
    return min(filter(failed_by_itself, ranks), key=lambda rank: (lost_peer(rank), _began(rank)))


def _error_text(rank: RankEnd) -> str:
    words = _words(rank)
    # Python exits with 1 after a traceback. With any other code, it had handled that error.
    if words.is_traceback and (rank.code or 1) <= 1:
        return words.text
    said = words.text
    # A killed rank gives no reason, and an old warning would be taken for one.
    if said and rank.code == -signal.SIGKILL and rank.time - rank.stderr_time > SLOW_SHUTDOWN:
        said = f"earlier, on stderr:\n{said}"
    if said and rank.stdout_time < rank.stderr_time - _CHATTER:
        return said
    printed = last_words(rank.stdout).text
    if not printed:
        return said
    return f"{said}\nand on stdout:\n{printed}" if said else f"on stdout:\n{printed}"


def _is_last_act(rank: RankEnd, within: float = _RECENT) -> bool:
    """Whether its traceback is its end, and not an error that it logged and then got over."""
    recent = rank.time - rank.stderr_time < within
    return _words(rank).is_final and recent and rank.stdout_time < rank.stderr_time + _CHATTER


def _dying(ranks: Sequence[RankEnd], within: float = _RECENT) -> list[RankEnd]:
    """The ranks whose last words are an error of their own."""
    return [rank for rank in ranks if _is_last_act(rank, within) and not _words(rank).lost_peer]


def _began(rank: RankEnd) -> float:
    """When its failure began: a traceback can come long before the exit."""
    return rank.stderr_time if _is_last_act(rank) else rank.time


def fates(ranks: Sequence[RankEnd], cause: Cause | None) -> tuple[tuple[str, tuple[int, ...]], ...]:
    found: dict[str, list[int]] = {}
    for rank in ranks:
        found.setdefault(_fate(rank, cause), []).append(rank.rank)
    return tuple((fate, tuple(numbers)) for fate, numbers in found.items())


def _fate(rank: RankEnd, cause: Cause | None) -> str:
    if rank.code is None:
        return "did not end"
    if signal.SIGKILL in rank.sent:
        return "did not stop in time and got SIGKILL from nodelaunch"
    if rank.code and lost_peer(rank):
        return "followed with errors about a lost peer"
    if cause and cause.kind == "signal" and status_of(rank.code) == cause.status:
        return "stopped when told to"  # Slurm, and not this agent, may have sent the signal.
    if failed_by_itself(rank):
        said = last_words(rank.stderr).last_line[:200]
        return f"also failed ({said or describe_exit(rank.code)})"
    if rank.sent and rank.code > 0 and rank.code - 128 not in rank.sent:
        words = last_words(rank.stderr)  # Its error may matter, as when a checkpoint was not saved.
        said = f" ({words.last_line[:200]})" if words.is_final else ""
        return f"{describe_exit(rank.code)} when told to stop{said}"
    return "stopped when told to" if rank.sent else "had finished"
