"""Groups the ranks whose stacks are alike, and points at the odd one out."""

from __future__ import annotations

from collections.abc import Sequence

from nodelaunch.config.ranges import name_ranks
from nodelaunch.protocol.evidence import Stack

_MOST_FRAMES = 12
_MOST_GROUPS = 6


def describe_stacks(stacks: Sequence[Stack]) -> str:
    """One line that sums them up, and then each distinct stack."""
    if not stacks:
        return "no rank's stack could be taken"
    alike: dict[object, list[Stack]] = {}
    for stack in sorted(stacks):
        alike.setdefault(stack.frames or stack.state, []).append(stack)
    # The crowd first. The odd ones come last, where the eye lands.
    groups = sorted(alike.values(), key=lambda group: (not _collective(group[0]), -len(group)))
    hidden = groups[1 : 1 - _MOST_GROUPS]
    groups = [group for group in groups if not any(group is other for other in hidden)]
    places = [f"{_name(group)} {_place(group)}" for group in groups]
    if hidden:
        places.append(f"{sum(map(len, hidden))} more are in {len(hidden)} other places")
    lines = ["; ".join(places)]
    for group in groups:
        if group[0].frames or group[0].native:
            odd = group is groups[-1] and _stands_out(groups)
            lines += [f"{_name(group)}{', the odd one out' if odd else ''}:", *_listing(group[0])]
    return "\n".join(lines)


def _name(group: list[Stack]) -> str:
    return name_ranks(stack.rank for stack in group)


def _stands_out(groups: list[list[Stack]]) -> bool:
    if len(groups) < 2:
        return False
    last, before = groups[-1], groups[-2]
    return len(last) < len(before) or bool(_collective(before[0]) and not _collective(last[0]))


def _collective(stack: Stack) -> str | None:
    if stack.frames and "/torch/distributed/" in stack.frames[0].file:
        return stack.frames[0].function
    return None


def _place(group: list[Stack]) -> str:
    stack, one = group[0], len(group) == 1
    be = "is" if one else "are"
    if collective := _collective(stack):
        return f"{'waits' if one else 'wait'} in {collective}"
    if stack.state in "Tt":
        return f"{be} stopped by a signal or a tracer"
    if not stack.frames:
        return f"{be} in uninterruptible I/O" if stack.state == "D" else "gave no Python stack"
    own = (f for f in stack.frames if "/lib/python" not in f.file and f.file[:1] != "<")
    frame = next(own, stack.frames[0])
    return f"{be} in {frame.function}, {frame.file.rpartition('/')[2]}:{frame.line}"


def _listing(stack: Stack) -> list[str]:
    frames = reversed(stack.frames[:_MOST_FRAMES])
    lines = [f'  File "{f.file}", line {f.line}, in {f.function}' for f in frames]
    if len(stack.frames) > _MOST_FRAMES:
        lines.insert(0, f"  ... {len(stack.frames) - _MOST_FRAMES} outer frames left out ...")
    return lines + [f"  native: {name[:160]}" for name in reversed(stack.native[:6])]
