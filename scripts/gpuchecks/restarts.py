"""Restarts on NCCL, and the GPU memory of standbys."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checking import (
    DEVICE,
    GPUS,
    NOTHING_TO_CHECK,
    RANKS,
    TRAIN,
    Check,
    events,
    expect,
    used_mebibytes,
)

_EARLY = "import os, sys, torch\nEARLY = not hasattr(sys, 'script_has_begun')\n"


def restart_after_a_kill(check: Check, flags: list[str]) -> str:
    """The last rank is held before a step, so the others are in a collective when it dies."""
    job = check.launch("--max_restarts=1", "--log_dir=logs", *flags, TRAIN, "--hold_at=10")
    job.await_text("holds")
    if is_warm := "--no_standby" not in flags:
        job.await_text(" ready, in ")
    killed = time.time()
    os.kill(job.steps(RANKS - 1)[-1].pid, signal.SIGKILL)
    job.wait().find(f"first failure.*: rank {RANKS - 1} on")
    warm = events("recovery")[0]["warm_ranks"]
    expect(warm == RANKS * is_warm, f"{RANKS * is_warm} warm ranks, not {warm}")
    first = next(step for step in job.steps() if step.time > killed)
    return f"{RANKS} ranks, {first.time - killed:.2f} s from the kill to a step"


def standby_holds_no_memory(check: Check) -> str:
    """By what its death frees, as nvidia-smi's pids are not ours in a container."""
    job = check.launch("--max_restarts=1", "--log_dir=logs", TRAIN, "--hold_at=3")
    job.await_text("holds")
    job.until(lambda: events("standby"), "standbys")
    before, pids = used_mebibytes(), events("standby")[-1]["pids"]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    check.until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids), "their end")
    freed = before - used_mebibytes()
    expect(freed < 20, f"no memory in the standbys, and not {freed} MiB")
    expect(before > 200 or not GPUS, "nvidia-smi to show the ranks' memory")
    return f"{freed} MiB, of {before} in use" if GPUS else NOTHING_TO_CHECK


def standby_leaves_out_what_takes_memory(check: Check) -> str:
    """Two stand-ins have the names of libraries that standbys import."""
    (site := Path("site-packages").resolve()).mkdir()
    asks = "torch.cuda.get_device_properties(0)" if GPUS else ""
    (site / "trl.py").write_text(_EARLY + asks)
    (site / "peft.py").write_text(_EARLY + f"torch.zeros(1, device={DEVICE!r})")
    Path("script.py").write_text(
        "import os, sys, time\nsys.script_has_begun = True\nimport trl, peft\n"
        "print('early:', trl.EARLY, peft.EARLY, flush=True)\n"
        "while not os.path.exists('fail'): time.sleep(0.1)\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    path = f"{site}:{os.environ['PYTHONPATH']}"
    job = check.launch("--max_restarts=1", "script.py", ranks=1, PYTHONPATH=path)
    job.await_text(" ready, in ")
    Path("fail").touch()
    early = job.wait().find("early: (.*)")
    expect(early == f"True {not GPUS}", f"only what takes no memory to be early, not {early}")
    return "it may ask for a device's properties" if GPUS else NOTHING_TO_CHECK


def restart_into_freed_memory(check: Check) -> str:
    size = "torch.cuda.mem_get_info()[1] * 7 // 10" if GPUS else "1"
    Path("script.py").write_text(
        f"import os, torch\nheld = torch.empty({size}, dtype=torch.uint8, device={DEVICE!r})\n"
        "os._exit(int(os.environ['TORCHELASTIC_RESTART_COUNT']) < 2)"
    )
    job = check.launch("--preload=torch", "--max_restarts=2", "script.py", ranks=1).wait()
    expect("out of memory" not in job.output, "no lack of memory")
    expect("--preload: " not in job.output, "forked ranks")
    return "70% of a GPU, three times" if GPUS else NOTHING_TO_CHECK


def server_with_cuda_is_not_forked(check: Check) -> str:
    Path("eager.py").write_text(f"import torch; torch.zeros(1, device={DEVICE!r})")
    Path("script.py").write_text("import eager")
    job = check.launch("--preload=eager", "script.py", ranks=1).wait()
    return job.find("initialises the GPU runtime") if GPUS else NOTHING_TO_CHECK


CHECKS: dict[str, Callable[[Check], str]] = {
    "a kill, with standbys": partial(restart_after_a_kill, flags=[]),
    "a standby holds no GPU memory": standby_holds_no_memory,
    "a kill, with --no_standby": partial(restart_after_a_kill, flags=["--no_standby"]),
    "a standby leaves out a library that takes memory": standby_leaves_out_what_takes_memory,
    "forked ranks restart into freed memory": restart_into_freed_memory,
    "--preload leaves out a module that starts CUDA": server_with_cuda_is_not_forked,
}
