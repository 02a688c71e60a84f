"""Whether a node is fit for the next attempt: checkups of its hardware in the background, the
user's --health_check, and the wait for the driver to free the last attempt's GPU memory.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from nodelaunch.control.evidence import Checkup, Symptom
from nodelaunch.control.lastwords import last_words
from nodelaunch.diagnose.hardware import look_at_node
from nodelaunch.spec.flags import Spec
from nodelaunch.spec.machine import Machine, find_gpu
from nodelaunch.system.feature import NodeJob
from nodelaunch.system.files import list_folder
from nodelaunch.system.programs import NO_ANSWER, ask
from nodelaunch.system.runtime import Runtime
from nodelaunch.system.spawn import in_background, spawn
from nodelaunch.system.tree import nameless_file
from nodelaunch.wording import describe_exit

_LONGEST = 30.0  # without persistence mode, nvidia-smi takes seconds for each GPU


class Checkups:
    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._timeout = min(job.spec.health_check_timeout, _LONGEST)
        self._last: Checkup | None = None
        self._lasting: dict[str, Symptom] = {}  # Faults that stay until mended, by their text.
        self._deadline = 0.0  # When the running checkup is given up.
        root = job.machine.environ.get("NODELAUNCH_SYSROOT", "")
        has_hardware = job.machine.gpus or os.path.isdir(f"{root}/sys/class/infiniband")
        self._is_of_use = bool(has_hardware or job.rendezvous.assigns_ranks)

    @property
    def is_stuck(self) -> bool:
        return 0 < self._deadline <= time.monotonic()

    def begin(self, error: str = "") -> None:
        """`error` is that of a rank that has failed here."""
        if self._deadline or not (self._is_of_use or "No space left" in error):
            return
        machine, spec, before = self._job.machine, self._job.spec, self._last
        ranks = self._job.provisional_plan.ranks

        def look() -> Checkup:
            folders = [os.getcwd(), *filter(None, (spec.log_dir, spec.snapshot_dir))]
            gpus = [gpu for gpu in machine.gpus if not gpu.amd]
            own = [find_gpu(id, machine) for rank in ranks for id in rank.devices]
            others = {n: g.address for n, g in enumerate(gpus) if not any(g is o for o in own)}
            return look_at_node(machine.environ, len(gpus), folders, before, error, others)

        self._deadline = time.monotonic() + self._timeout
        in_background(self._runtime.tree, look, self._on_look)

    def symptoms(self, unless: Callable[[], object], patience: float = _LONGEST) -> list[Symptom]:
        """Waits for the look that is under way, if any."""
        patience = min(patience, self._deadline - time.monotonic())
        self._runtime.loop.run_until(lambda: not self._deadline or unless(), patience)
        found = list(self._lasting.values())
        if self.is_stuck:
            stuck = f"a look at its GPUs and disks has not ended in {self._timeout:g} s"
            found.append(Symptom("fault", stuck))
        elif self._last and not self._deadline:
            found += [s for s in self._last.symptoms if s.level in ("note", "fault")]
        return found

    def _on_look(self, checkup: Checkup | None) -> None:
        for level, text in checkup.symptoms if checkup else ():
            # What the job began with has not stopped it, and may be a quirk, as of a container.
            if level in ("damage", "fatal"):
                self._lasting.setdefault(text, Symptom(level if self._last else "damage", text))
        self._last, self._deadline = checkup or self._last, 0.0


def check_health(
    spec: Spec, machine: Machine, runtime: Runtime, unless: Callable[[], object]
) -> str | None:
    """What is wrong with this node, if anything."""
    command, timeout = spec.health_check, spec.health_check_timeout
    if not command:
        return None
    codes: list[int] = []
    with open(nameless_file(), "rb") as output, open(os.devnull) as nothing:
        stdio = (nothing.fileno(), output.fileno(), output.fileno())
        pid = spawn(["/bin/sh", "-c", command], machine.environ, stdio)
        runtime.tree.adopt(pid, lambda code, _: codes.append(code))
        ended = runtime.loop.run_until(lambda: codes or unless(), timeout)
        runtime.tree.kill()
        if codes == [0] or unless():
            return None
        output.seek(max(output.seek(0, os.SEEK_END) - 1000, 0))
        said = last_words(output.read()).last_line
    how = describe_exit(codes[0]) if ended else f"did not end within {timeout:g} s"
    return f"the health check on {machine.host} {how}" + (f": {said}" if said else "")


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
