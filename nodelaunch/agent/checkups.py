"""Has the node looked at, in the background, and remembers what is wrong with it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from nodelaunch.agent.job import NodeJob
from nodelaunch.plan.devices import find_gpu
from nodelaunch.protocol.evidence import Checkup, Symptom
from nodelaunch.runtime.runtime import Runtime

_LONGEST = 30.0  # without persistence mode, nvidia-smi takes seconds for each GPU


class Checkups:
    def __init__(self, job: NodeJob, runtime: Runtime) -> None:
        self._job, self._runtime = job, runtime
        self._timeout = min(job.spec.health_check_timeout, _LONGEST)
        self._last: Checkup | None = None
        self._lasting: dict[str, Symptom] = {}  # by their text
        self._deadline = 0.0  # of the look that is under way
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
        from nodelaunch.system.background import in_background

        machine, spec, before = self._job.machine, self._job.spec, self._last
        ranks = self._job.provisional_plan.ranks

        def look() -> Checkup:
            from nodelaunch.monitors.hardware import look_at_node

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
