"""How a script's calls find its launcher. This imports torch only once they have."""

from __future__ import annotations

import functools
import operator
import os
import sys
from typing import TYPE_CHECKING

from nodelaunch.control.snapshotmessages import SOCKET
from nodelaunch.errors import LAUNCH_FAILED, LaunchError, SnapshotError

if TYPE_CHECKING:
    from nodelaunch.snapshot.client import Client


def warn(text: str) -> None:
    print(f"nodelaunch: warning: {text}", file=sys.stderr, flush=True)


def checked_step(step: int) -> int:
    if (step := operator.index(step)) < 0:
        raise ValueError(f"a snapshot's step must not be negative, and is {step}")
    return step


@functools.cache
def connect() -> Client | None:
    """None, said once, if the script was not started by nodelaunch."""
    if (state := os.environ.get("NODELAUNCH_RANK_STATE")) is None:
        if os.environ.get("RANK", "0") == "0":
            why = "this script was not started by nodelaunch"
            warn(f"no launcher holds the snapshots, so none is kept: {why}")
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
