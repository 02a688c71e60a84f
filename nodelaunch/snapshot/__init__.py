"""Training state, kept in the launcher's memory so that a restart loses a step and not an hour.

`State`, `save` and `load` are public. Every rank makes the same calls, with the same steps.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from nodelaunch.snapshot.connecting import checked_step, connect

if TYPE_CHECKING:
    from nodelaunch.snapshot.state import State

__all__ = ["State", "load", "save"]


def save(step: int, state: object, *, replicated: bool = False) -> None:
    """Copy `state`, any nesting of tensors and picklable values. It may change once this returns.

    `replicated` says that it is the same on every rank, as under DDP. It is then held once a node,
    and survives the loss of a node and a change of the world's size.
    """
    step = checked_step(step)
    if client := connect():
        client.save_plain(step, state, bool(replicated))


def load(*, weights_only: bool = True) -> tuple[int, Any] | None:
    """The newest step that is complete on every rank, with this rank's state.

    None means that no snapshot was ever kept, or that all are known to be lost. If there are some
    and none can be read, it raises LaunchError.

    What comes from disk is unpickled as by `torch.load`, with this `weights_only`.
    """
    if not (client := connect()):
        return None
    from nodelaunch.snapshot.loading import load_plain

    return load_plain(client, weights_only)


def __getattr__(name: str) -> Any:
    """`State` needs torch, which an agent must not import."""
    if name != "State":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nodelaunch.snapshot.state import State

    return State
