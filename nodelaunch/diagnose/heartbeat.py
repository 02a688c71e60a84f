"""heartbeat(), apart from the rest of the API so that calling it imports nothing more."""

from __future__ import annotations

import os
import time

_LONGEST_ALLOWANCE = 1e9  # seconds; more would not fit the file
_has_beaten = _has_stepped = _has_allowance = False


def heartbeat(step: int | None = None, allow: float = 0) -> None:
    """Tell the launcher that this rank is making progress. From the first call on,
    --hang_timeout judges the rank by these calls alone, and no longer by its output.
    `step` is the one that has just finished, for `status` and `report`.
    `allow` announces a pause: for so many seconds, or until the next call, no hang is counted.

    It takes a few microseconds, never raises, and does nothing outside the launcher.
    """
    global _has_beaten, _has_stepped, _has_allowance
    if state := os.environ.get("NODELAUNCH_RANK_STATE"):
        try:
            number = int(-1 if step is None else step).to_bytes(8, "little", signed=True)
        except Exception:
            number = b"\xff" * 8
        try:
            allowance = int(min(max(float(allow), 0), _LONGEST_ALLOWANCE) * 1e9)
        except Exception:
            allowance = 0
        # The file holds the last beat's time and step, then the first's, then the end of the last
        # allowance. The first beat with a step replaces one without. -1 is no step.
        now = time.monotonic_ns()
        beat = now.to_bytes(8, "little") + number
        try:
            # Opened each time: no descriptor is left for a fork or a closerange() to trip over.
            fd = os.open(f"{state}.beat", os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                is_first = not (_has_beaten if step is None else _has_stepped)
                os.write(fd, beat * 2 if is_first else beat[: 8 if step is None else 16])
                _has_stepped |= step is not None
                if allowance or _has_allowance:
                    os.pwrite(fd, (now + allowance).to_bytes(8, "little"), 32)
                _has_beaten, _has_allowance = True, bool(allowance)
            finally:
                os.close(fd)
        except OSError:
            pass
