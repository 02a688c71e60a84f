"""Kubernetes' termination log, which `kubectl describe` shows as the reason for a pod's end."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping

from nodelaunch.plan.task import is_inside_rank
from nodelaunch.report.secrets import redact

_OF_THE_KUBELET = "/dev/termination-log"
_MOST_BYTES = 4096  # the kubelet keeps no more
_GAP = b"\n    ...\n"


def find_termination_log(named: str | None, environ: Mapping[str, str]) -> str:
    """Empty if there is none. A launch inside a rank is not the reason for the pod's end."""
    if named:
        return named
    return (
        _OF_THE_KUBELET if os.path.isfile(_OF_THE_KUBELET) and not is_inside_rank(environ) else ""
    )


def write_termination_log(path: str, text: str, environ: Mapping[str, str]) -> None:
    message = f"{redact(text, environ)}\n".encode(errors="replace")
    if len(message) > _MOST_BYTES:  # the summary comes first, and the error itself last
        head = message.partition(b"\n")[0][: _MOST_BYTES // 4]
        tail = message[len(head) + len(_GAP) - _MOST_BYTES :]
        message = (head + _GAP + tail).decode(errors="ignore").encode()
    with contextlib.suppress(OSError), open(path, "wb") as file:  # in place, as it is a mount
        file.write(message)
