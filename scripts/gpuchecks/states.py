"""Snapshots of state that is on GPUs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

from checking import DEVICE, GPUS, NOTHING_TO_CHECK, PROGRAMS, TRAIN, Check, expect


def resumes_exactly(check: Check, parallel: str, saving: str) -> str:
    """One job is killed at step 10, and ends at 20. Another goes on from its folder."""
    train = [TRAIN, f"--parallel={parallel}", f"--saving={saving}"]
    calm = check.launch(*train, "--steps=30").wait()
    flags = ["--max_restarts=1", "--no_standby", "--snapshot_dir=snapshots"]
    killed = check.launch(*flags, *train, "--steps=20", "--die_at=10").wait()
    killed.find("snapshot of step [89], from memory")
    continued = check.launch(*flags, *train, "--steps=30").wait()
    continued.find("snapshot of step 20, from disk")
    expect(continued.find("weights .*") == calm.find("weights .*"), "the same weights")
    return "bit for bit, from memory and then from disk"


def aborted_step_is_not_kept(check: Check) -> str:
    job = check.launch("--max_restarts=1", "--no_standby", PROGRAMS / "aborted.py", ranks=2).wait()
    expect(job.output.count("resumes from step 4 with 2.0") == 2, "the step before the abort")
    is_refused = "a collective was aborted" in job.output
    return "its save was refused" if is_refused else "the rank ended before it could save"


def failed_pinning_does_no_harm(check: Check) -> str:
    pinning = "call_runtime('cuda:0', 'cudaHostRegister', 1, 1 << 20, 0)" if GPUS else "False"
    Path("script.py").write_text(
        "import torch\nfrom nodelaunch.snapshot.gpu import call_runtime\n"
        f"ones = torch.ones(3, device={DEVICE!r})\nprint({pinning}, ones.sum().item())"
    )
    check.launch("script.py", ranks=1).wait().find("False 3.0")
    return "the next kernel runs" if GPUS else NOTHING_TO_CHECK


CHECKS: dict[str, Callable[[Check], str]] = {
    "State under DDP": partial(resumes_exactly, parallel="ddp", saving="state"),
    "State under FSDP": partial(resumes_exactly, parallel="fsdp", saving="state"),
    "a step after an aborted collective": aborted_step_is_not_kept,
    "save and load under DDP": partial(resumes_exactly, parallel="ddp", saving="plain"),
    "memory that cannot be pinned": failed_pinning_does_no_harm,
}
