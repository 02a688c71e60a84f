"""A running job's status, in words and as a table of its ranks."""

from __future__ import annotations

from statistics import median

from nodelaunch.control.news import RankState, Setback, Status
from nodelaunch.record.formats import Fields
from nodelaunch.wording import amount, duration, table

COLUMNS = ("attempt", "restarts left", "spares", "progress")


def cells(status: Status) -> tuple[object, ...]:
    progress = "none yet" if status.quiet_for is None else f"{duration(status.quiet_for)} ago"
    if status.phase != "running":
        progress = status.phase
    elif status.step is not None:
        progress = f"step {status.step}, {progress}"
    return status.attempt, status.restarts_left, _spares(status), progress


def describe_setback(setback: Setback) -> str:
    return f"{setback.event} from step {setback.from_step} to {setback.to_step}"


def status_fields(status: Status) -> Fields:
    names = ("phase", "attempt", "restarts", "restarts_left", "step")
    return {name: getattr(status, name) for name in names} | {
        "last_cause": status.last_cause or None,
        "seconds_since_progress": status.quiet_for,
        "spares": _spares(status),
        "setback": status.setback and status.setback._asdict(),
        "nodes": [
            {**node._asdict(), "ranks": [rank._asdict() for rank in node.ranks]}
            for node in status.nodes
        ],
    }


def rank_table(status: Status, most_rows: int | None = None) -> str:
    """The odd ones first, then the rest of the ranks, then the nodes that wait."""
    ranks = [(node.host, rank) for node in status.nodes for rank in node.ranks]
    usual = _usual([rank for _, rank in ranks])
    rows: list[tuple[int, tuple[object, ...]]] = []
    for host, rank in sorted(ranks, key=lambda pair: pair[1].rank):
        odd = _oddities(rank, usual)
        quiet = "" if rank.quiet_for is None else duration(rank.quiet_for)
        shares = ("" if share is None else f"{share:.0%}" for share in (rank.cpu, rank.gpu))
        sizes = ("" if size is None else amount(size) for size in (rank.memory, rank.gpu_memory))
        cpu, gpu, memory, gpu_memory = *shares, *sizes
        step = "" if rank.step is None else rank.step
        row = (host, rank.rank, rank.state, step, quiet, cpu, memory, gpu, gpu_memory)
        rows.append((-len(odd), (*row, ", ".join(odd))))
    for node in status.nodes:
        if not node.ranks:
            is_silent = node.state == "member" and status.phase == "running"
            order = 1 if node.state in ("member", "spare") and not is_silent else -9
            rows.append(
                (order, (node.host, "", "no answer" if is_silent else node.state, *[""] * 7))
            )
    rows.sort(key=lambda row: row[0])
    heading = (
        "node",
        "rank",
        "state",
        "step",
        "quiet",
        "CPU",
        "memory",
        "GPU",
        "GPU memory",
        "odd",
    )
    shown = [row for _, row in rows[:most_rows]]
    text, hidden = table([heading, *shown]), len(rows) - len(shown)
    return f"{text}\nand {hidden:,} more" if hidden else text


def _spares(status: Status) -> int:
    return sum(node.state == "spare" for node in status.nodes)


def _usual(ranks: list[RankState]) -> RankState:
    states = [rank.state for rank in ranks]
    usual = RankState(-1, max(sorted(set(states)), key=states.count, default=""))
    for name in ("step", "cpu", "memory", "gpu"):
        if known := [getattr(rank, name) for rank in ranks if getattr(rank, name) is not None]:
            usual = usual._replace(**{name: median(known)})
    return usual


def _oddities(rank: RankState, usual: RankState) -> list[str]:
    def differs(own: float | None, others: float | None, floor: float) -> bool:
        if own is None or others is None:
            return False
        return abs(own - others) > max(floor, min(own, others))

    found = {
        "state": rank.state != usual.state or rank.state == "stopped",
        "behind": rank.step is not None and rank.step < (usual.step or 0) - 1,
        "CPU": differs(rank.cpu, usual.cpu, 0.3),
        "memory": differs(rank.memory, usual.memory, 1 << 28),
        "GPU": differs(rank.gpu, usual.gpu, 0.3),
    }
    return [name for name, is_odd in found.items() if is_odd]
