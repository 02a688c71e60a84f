"""heartbeat(), apart from the rest of the API so that calling it imports nothing more."""

from __future__ import annotations

import os
import time


def heartbeat() -> None:
    """Tell the launcher that this rank is making progress. From the first call on,
    --hang_timeout judges the rank by these calls alone, and no longer by its output.

    It takes a few microseconds, never raises, and does nothing outside the launcher.
    """
    if state := os.environ.get("NODELAUNCH_RANK_STATE"):
        try:
            # Opened each time: no descriptor is left for a fork or a closerange() to trip over.
            fd = os.open(f"{state}.beat", os.O_WRONLY)
            try:
                os.write(fd, time.monotonic_ns().to_bytes(8, "little"))
            finally:
                os.close(fd)
        except OSError:
            pass
