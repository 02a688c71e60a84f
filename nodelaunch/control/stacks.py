"""The report on a job's ranks: who holds up the rest, and their stacks with like ones grouped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nodelaunch.control.causes import Cause
from nodelaunch.control.collectives import Finding, find_culprit, find_wrong_size
from nodelaunch.control.evidence import (
    Child,
    Frame,
    Stack,
    collective_of,
    line_of,
    own_frame,
    without_frames,
)
from nodelaunch.control.lastwords import tells_of_timeout, tells_of_wrong_size
from nodelaunch.wording import counted, name_ranks

_MOST_FRAMES = 12
_MOST_GROUPS = 6
_NO_RECORDER = (
    "no rank has records of its collectives (they need a process group, and a torch with the "
    "Flight Recorder), so this goes by stacks alone"
)


def describe_ranks(stacks: Sequence[Stack]) -> str:
    """For `nodelaunch stacks`, and for a warning."""
    finding = find_culprit(stacks)
    text = describe_stacks(stacks, finding.rank if finding else None)
    return f"{text}\n{finding.text}" if finding else text


def with_culprit(hang: Cause, stacks: Sequence[Stack]) -> Cause:
    if not (finding := find_culprit(stacks)):
        return hang._replace(error=describe_stacks(stacks))
    error = describe_stacks(stacks, finding.rank)
    return hang._replace(
        summary=f"{hang.summary}: {finding.text}",
        error=error,
        rank=finding.rank,
        host=_host_of(finding.rank, stacks),
        notes=_repeated_if_far_up(finding, error),
    )


def needs_records(cause: Cause) -> bool:
    """Whether the rank that has failed may be the victim of another's collective."""
    is_late = cause.secondhand and tells_of_timeout(cause.error)
    return cause.kind == "rank" and (is_late or tells_of_wrong_size(cause.error))


def in_light_of_records(failure: Cause, stacks: Sequence[Stack]) -> Cause:
    if not (stacks and needs_records(failure)) or failure.rank is None:
        return failure
    is_late = failure.secondhand
    finding = find_culprit(stacks) if is_late else find_wrong_size(stacks, failure.rank)
    if not finding:
        return failure
    if finding.rank is None:
        return failure._replace(notes=(*failure.notes[:-1], finding.text))
    error = f"so {failure.summary}:\n{failure.error}"
    if is_late:
        error += "\n" + describe_stacks([s for s in stacks if s.rank == finding.rank])
    return failure._replace(
        summary=finding.text,
        rank=finding.rank,
        host=_host_of(finding.rank, stacks),
        pid=None,
        error=error,
        secondhand=False,
        notes=_repeated_if_far_up(finding, error),
    )


def _repeated_if_far_up(finding: Finding, error: str) -> tuple[str, ...]:
    """The finding is in a cause's first line. Below long stacks it is said again, as a note."""
    return (finding.text,) if error.count("\n") > 15 else ()


def _host_of(rank: int | None, stacks: Sequence[Stack]) -> str | None:
    return next((stack.host for stack in stacks if stack.rank == rank), None)


def describe_stacks(stacks: Sequence[Stack], culprit: int | None = None) -> str:
    """One line that sums them up, and then each distinct stack."""
    if not stacks:
        return "no rank's stack could be taken"
    alike: dict[object, list[Stack]] = {}
    for stack in sorted(stacks, key=lambda stack: stack.rank):
        key = without_frames(stack) or stack.frames
        alike.setdefault((key, stack.rank == culprit), []).append(stack)
    # The crowd first. The odd ones come last, where the eye lands.
    groups = sorted(
        alike.values(), key=lambda g: (g[0].rank == culprit, not collective_of(g[0]), -len(g))
    )
    hidden = groups[1 : 1 - _MOST_GROUPS]
    groups = [group for group in groups if not any(group is other for other in hidden)]
    places = [f"{_name(group)} {_place(group)}" for group in groups]
    if hidden:
        places.append(f"{sum(map(len, hidden))} more are in {len(hidden)} other places")
    lines = ["; ".join(places)]
    if all(stack.groups is None for stack in stacks):
        lines.append(_NO_RECORDER)
    for group in groups:
        if group[0].frames or group[0].native:
            odd = group is groups[-1] and (group[0].rank == culprit or _stands_out(groups))
            title = f"{_name(group)}{', the odd one out' if odd else ''}:"
            lines += [title, *_listing(group[0].frames)]
            lines += [f"  native: {name[:160]}" for name in reversed(group[0].native[:6])]
        if not collective_of(group[0]) and culprit in (None, group[0].rank):
            lines += _describe_children(group)
    return "\n".join(lines)


def _describe_children(parents: Sequence[Stack]) -> Iterator[str]:
    alike: dict[object, list[tuple[int, Child]]] = {}
    for stack in parents:
        for child in stack.children:
            alike.setdefault(child.frames, []).append((stack.rank, child))
    # Idle workers are in torch's code alone, and come first.
    groups = sorted(alike.values(), key=lambda g: (bool(own_frame(g[0][1].frames)), -len(g)))
    for group in groups[-_MOST_GROUPS:]:
        child = group[0][1]
        kind = "DataLoader worker" if child.is_loader_worker else "child process"
        pid = "" if group[1:] else f" (pid {child.pid})"
        title = f"{counted(len(group), kind)} of {name_ranks(rank for rank, _ in group)}{pid}"
        if state := without_frames(Stack(0, child.state, child.frames), not group[1:]):
            yield f"{title} {state}"
        else:
            yield from [f"{title}:", *_listing(child.frames)]


def _name(group: list[Stack]) -> str:
    return name_ranks(stack.rank for stack in group)


def _stands_out(groups: list[list[Stack]]) -> bool:
    if len(groups) < 2:
        return False
    last, before = groups[-1], groups[-2]
    return len(last) < len(before) or bool(collective_of(before[0]) and not collective_of(last[0]))


def _place(group: list[Stack]) -> str:
    stack, one = group[0], len(group) == 1
    if state := without_frames(stack, one):
        return state
    if collective := collective_of(stack):
        return f"{'waits' if one else 'wait'} in {collective}"
    frame = own_frame(stack.frames) or stack.frames[0]
    return f"{'is' if one else 'are'} in {frame.function}, {line_of(frame)}"


def _listing(frames: Sequence[Frame]) -> list[str]:
    shown = reversed(frames[:_MOST_FRAMES])
    lines = [f'  File "{f.file}", line {f.line}, in {f.function}' for f in shown]
    if len(frames) > _MOST_FRAMES:
        lines.insert(0, f"  ... {len(frames) - _MOST_FRAMES} outer frames left out ...")
    return lines
