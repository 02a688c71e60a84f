"""Finding GPUs, freeing them, and what the real nvidia-smi says."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from checking import DEVICE, GPUS, NOTHING_TO_CHECK, TRAIN, Check, Job, expect, used_mebibytes

from nodelaunch.diagnose.hardware import look_at_node

_BARE = "--format=csv,noheader,nounits"
QUESTIONS = (
    "-L",
    "--query-gpu=pci.bus_id,ecc.errors.uncorrected.volatile.total --format=csv,noheader",
    "--query-compute-apps=pid --format=csv,noheader",
    f"--query-gpu=index,uuid,utilization.gpu,memory.used {_BARE}",
    f"--query-gpu=index,clocks_throttle_reasons.active,clocks.sm,clocks.max.sm {_BARE}",
)


def each_gpu_gets_a_rank(check: Check) -> str:
    job = Job(check, ["-m", "nodelaunch", "--no_defaults", TRAIN], {}).wait()
    return job.find(f"world of {len(GPUS)}, nccl" if GPUS else "world of .*, gloo")


def uuid_names_the_device(check: Check) -> str:
    wanted = GPUS[-1].uuid if GPUS else ""
    uuid = "torch.cuda.get_device_properties(0).uuid" if GPUS else "None"
    Path("script.py").write_text(f"import torch; print(f'on GPU-{{{uuid}}}')")
    job = check.launch("script.py", ranks=1, CUDA_VISIBLE_DEVICES=wanted).wait()
    job.find(f"on {wanted}")
    return "" if GPUS else NOTHING_TO_CHECK


def sigkill_frees_the_memory(check: Check) -> str:
    before = used_mebibytes()
    Path("script.py").write_text(
        f"import os, time, torch\nheld = torch.empty(1 << 29, device={DEVICE!r})\n"
        "os.fork() and print('holds', flush=True)\ntime.sleep(200)"
    )
    job = check.launch("script.py", ranks=1)
    job.await_text("holds")
    expect(used_mebibytes() > before + 2000 or not GPUS, "nvidia-smi to show the rank's memory")
    job.process.kill()
    check.until(lambda: used_mebibytes() < before + 100, "the memory to be freed")
    return "2 GiB" if GPUS else NOTHING_TO_CHECK


def nvidia_smi_is_understood(check: Check) -> str:
    """Each question that nodelaunch asks is captured, with its answer."""
    for words in QUESTIONS if shutil.which("nvidia-smi") else ():
        answer = subprocess.run(["nvidia-smi", *words.split()], capture_output=True, text=True)
        check.captured[words] = [answer.returncode, answer.stdout, answer.stderr]
        expect(not answer.returncode, f"nvidia-smi to know {words}")
    found = look_at_node(os.environ, len(GPUS), [], None, "")
    expect(len(found.gpus) >= len(GPUS), f"{len(GPUS)} GPUs, and not {found.gpus}")
    expect(not found.symptoms, f"a healthy node, and not {found.symptoms}")
    return f"{len(check.captured)} answers are captured" if GPUS else NOTHING_TO_CHECK


CHECKS: dict[str, Callable[[Check], str]] = {
    "nvidia-smi is understood": nvidia_smi_is_understood,
    "each GPU gets a rank": each_gpu_gets_a_rank,
    "a UUID names its device": uuid_names_the_device,
    "SIGKILL to the launcher frees the memory": sigkill_frees_the_memory,
}
