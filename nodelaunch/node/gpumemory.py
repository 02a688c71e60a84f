"""Waiting for the driver to free what the last attempt's ranks held."""

from __future__ import annotations

import time
from collections.abc import Collection, Mapping

from nodelaunch.host.asking import ask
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


def _poll(pids: Collection[int], environ: Mapping[str, str], patience: float) -> list[int]:
    deadline = time.monotonic() + patience
    while (holders := sorted(_holders(environ).intersection(pids))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return holders


def _holders(environ: Mapping[str, str]) -> set[int]:
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    names = [*list_folder("/sys/class/kfd/kfd/proc"), *ask(query, environ, None).out.split()]
    return {int(name) for name in names if name.isdigit()}
