"""Waiting for the driver to free what the last attempt's ranks held."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping

from nodelaunch.host.asking import NO_ANSWER, ask
from nodelaunch.host.sysfs import list_folder
from nodelaunch.node.node import Node


def await_gpu_memory(node: Node, pids: Collection[int]) -> None:
    """A process can be gone for seconds before its memory is, and new ranks would then run out."""
    patience = node.spec.gpu_free_timeout
    if not (node.machine.gpus and patience):
        return
    answers: list[list[int] | None] = []
    node.in_background(lambda: _poll(pids, node.machine.environ, patience), answers.append)
    node.loop.run_until(lambda: answers or node.orders.stop, patience + 1)
    if not node.orders.stop and answers != [[]]:
        why = f"pid {answers[0][0]} still holds some" if answers and answers[0] else "no answer"
        node.console.warning(f"GPU memory may not be free after {patience:g} s ({why}); going on")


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
