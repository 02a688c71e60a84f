"""Training state, kept in the launcher's memory so that a restart loses a step and not an hour.

`save` and `load` are public. Every rank calls them, in the same order and with the same steps.
"""

from __future__ import annotations

import operator
from typing import Any

from nodelaunch.snapshot.client import connect

__all__ = ["load", "save"]


def save(step: int, state: object, *, replicated: bool = False) -> None:
    """Copy `state`, any nesting of tensors and picklable values. It may change once this returns.

    `replicated` says that it is the same on every rank, as under DDP. It is then held once a node,
    and survives the loss of a node and a change of the world's size.
    """
    if (step := operator.index(step)) < 0:
        raise ValueError(f"a snapshot's step must not be negative, and is {step}")
    if client := connect():
        client.save(step, state, bool(replicated))


def load(*, weights_only: bool = True) -> tuple[int, Any] | None:
    """The newest step that is complete on every rank, with this rank's state.

    None means that no snapshot was ever kept, or that all are known to be lost. If there are some
    and none can be read, it raises LaunchError.

    What comes from disk is unpickled as by `torch.load`, with this `weights_only`.
    """
    client = connect()
    return client.load(weights_only) if client else None
