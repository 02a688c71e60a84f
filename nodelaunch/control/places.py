"""Where a stack is, in a few words."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from nodelaunch.control.evidence import Frame, Stack

_WAITING_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py")


def collective_of(stack: Stack) -> str | None:
    if stack.frames and stack.frames[0].file.endswith("/torch/distributed/distributed_c10d.py"):
        return stack.frames[0].function
    return None


def waits_for_peers(stack: Stack) -> bool:
    return any(frame.file.endswith(_WAITING_FILES) for frame in stack.frames[:1])


def own_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost that is not a library's."""
    return next((f for f in frames if "/lib/python" not in f.file and f.file[:1] != "<"), None)


def line_of(frame: Frame) -> str:
    return f"{frame.file.rpartition('/')[2]}:{frame.line}"


def place_of(stacks: Collection[Stack]) -> str:
    """The lines of the ranks that wait in no collective, or else those of all."""
    outside = [stack for stack in stacks if not collective_of(stack)] or stacks
    frames = (own_frame(stack.frames) or stack.frames[0] for stack in outside if stack.frames)
    return " ".join(sorted(set(map(line_of, frames)))[:8])


def without_frames(stack: Stack, is_one: bool = True) -> str:
    """Empty if it has frames that say more than its state."""
    be, have = ("is", "has") if is_one else ("are", "have")
    if stack.state in "Tt":
        return f"{be} stopped by a signal or a tracer"
    if stack.frames:
        return ""
    known = {"D": f"{be} in uninterruptible I/O", "X": f"{have} exited", "?": "gave no answer"}
    return known.get(stack.state, "gave no Python stack")


def whereabouts(stack: Stack) -> str:
    """Of one rank, with the DataLoader worker that it waits for."""
    if state := without_frames(stack):
        return state
    if collective := collective_of(stack):
        return f"waits in {collective}"
    place = f"is at {line_of(own_frame(stack.frames) or stack.frames[0])}"
    if any("/utils/data/dataloader.py" in frame.file for frame in stack.frames):
        for child in stack.children:
            if child.state in "Tt":
                return f"{place}, while its DataLoader worker (pid {child.pid}) is stopped"
            if child.is_loader_worker and (frame := own_frame(child.frames)):
                return f"{place}, while its DataLoader worker is at {line_of(frame)}"
    return place
