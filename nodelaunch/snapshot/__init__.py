"""Training state, kept in the launcher's memory so that a restart loses a step and not an hour.

`save` and `load` are public. Every rank calls them, in the same order and with the same steps.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
from typing import TYPE_CHECKING, Any

from nodelaunch.control.snapshotmessages import SOCKET
from nodelaunch.errors import LAUNCH_FAILED, LaunchError, SnapshotError

if TYPE_CHECKING:
    from nodelaunch.snapshot.client import Client

__all__ = ["load", "save"]


def save(step: int, state: object, *, replicated: bool = False) -> None:
    """Copy `state`, any nesting of tensors and picklable values. It may change once this returns.

    `replicated` says that it is the same on every rank, as under DDP. It is then held once a node,
    and survives the loss of a node and a change of the world's size.
    """
    if (step := operator.index(step)) < 0:
        raise ValueError(f"a snapshot's step must not be negative, and is {step}")
    if client := _connect():
        client.save(step, state, bool(replicated))


def load(*, weights_only: bool = True) -> tuple[int, Any] | None:
    """The newest step that is complete on every rank, with this rank's state.

    None means that no snapshot was ever kept, or that all are known to be lost. If there are some
    and none can be read, it raises LaunchError.

    What comes from disk is unpickled as by `torch.load`, with this `weights_only`.
    """
    client = _connect()
    return client.load(weights_only) if client else None


@functools.cache
def _connect() -> Client | None:
    """None, said once, if the script was not started by nodelaunch."""
    if (state := os.environ.get("NODELAUNCH_RANK_STATE")) is None:
        if os.environ.get("RANK", "0") == "0":
            why = "this script was not started by nodelaunch"
            warning = f"no launcher holds the snapshots, so none is kept: {why}"
            print(f"nodelaunch: warning: {warning}", file=sys.stderr, flush=True)
        return None
    if not state:
        raise SnapshotError(
            "snapshots need the launcher's state folder, and it could not make one; name a folder "
            "that you may write to in NODELAUNCH_STATE_DIR"
        )
    from nodelaunch.snapshot.client import Client  # It imports torch, which an agent must not.

    folder, local_rank = os.path.split(state)
    try:
        return Client(folder, int(local_rank))
    except (OSError, ValueError) as error:
        raise LaunchError(
            f"the launcher that holds the snapshots does not answer at {folder}/{SOCKET} "
            f"({getattr(error, 'strerror', error)}); that folder may have been emptied or be "
            "hidden from this process, or the launcher is of another version",
            LAUNCH_FAILED,
        ) from None
