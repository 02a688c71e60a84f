"""Waiting for the driver to free what the last attempt's ranks held."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence

from nodelaunch.host.files import list_folder
from nodelaunch.host.queries import NO_ANSWER, ask
from nodelaunch.runtime.runtime import Runtime
from nodelaunch.system.background import in_background


def await_gpu_memory(
    runtime: Runtime,
    pids: Collection[int],
    environ: Mapping[str, str],
    patience: float,
    unless: Callable[[], object],
) -> None:
    """A process can be gone for seconds before its memory is, and new ranks would then run out."""
    answers: list[Sequence[int] | None] = []
    in_background(runtime.tree, lambda: _poll(pids, environ, patience), answers.append)
    runtime.loop.run_until(lambda: answers or unless(), patience + 1)
    if not unless() and answers != [()]:
        why = f"pid {answers[0][0]} still holds some" if answers and answers[0] else "no answer"
        runtime.console.warning(
            f"GPU memory may not be free after {patience:g} s ({why}); going on"
        )


def _poll(pids: Collection[int], environ: Mapping[str, str], patience: float) -> list[int] | None:
    """Those that still hold memory; None if nvidia-smi is stuck, as it is with a wedged driver."""
    deadline = time.monotonic() + patience
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    while True:
        answer = ask(query, environ, timeout=deadline + 0.5 - time.monotonic())
        if answer.problem == NO_ANSWER:
            return None
        listed = {*list_folder("/sys/class/kfd/kfd/proc"), *answer.out.split()}
        holders = [pid for pid in pids if str(pid) in listed]
        if not holders or time.monotonic() >= deadline:
            return holders
        time.sleep(0.1)
