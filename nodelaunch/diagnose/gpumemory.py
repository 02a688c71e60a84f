"""The wait for the last attempt's GPU memory. A process can be gone for seconds before its memory
is, and new ranks would then run out.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping, Sequence

from nodelaunch.system.feature import NodeJob
from nodelaunch.system.files import list_folder
from nodelaunch.system.programs import NO_ANSWER, ask
from nodelaunch.system.rank import Outcome
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import in_background


class GpuMemory:
    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self._machine, self._runtime = job.machine, runtime
        self._patience = job.spec.gpu_free_timeout if job.machine.gpus else 0
        self._attempt = -1  # The latest whose ranks have been asked about.
        self._answers: list[Sequence[int] | None] | None = None  # None if nothing is awaited.

    def begin(self, ended: Outcome) -> None:
        """Starts to ask, in the background, unless that has been done for this attempt."""
        if not self._patience or ended.attempt == self._attempt:
            return
        pids, environ = [rank.pid for rank in ended.ranks], self._machine.environ
        self._attempt, self._answers = ended.attempt, []
        self._deadline = time.monotonic() + self._patience + 1
        in_background(
            self._runtime.tree, lambda: _poll(pids, environ, self._patience), self._answers.append
        )

    def await_free(self, unless: Callable[[], object]) -> None:
        answers, self._answers = self._answers, None
        if answers is None:
            return
        self._runtime.loop.run_until(lambda: answers or unless(), self._deadline - time.monotonic())
        if not unless() and answers != [()]:
            why = f"pid {answers[0][0]} still holds some" if answers and answers[0] else "no answer"
            self._runtime.console.warning(
                f"GPU memory may not be free after {self._patience:g} s ({why}); going on"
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
