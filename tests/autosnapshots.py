"""What the tests of --auto_snapshot share: a script's results with deaths, and without."""

import re
import sys
from importlib.util import find_spec
from pathlib import Path

from harness import ROOT

TRAINER = ROOT / "tests/trainers/with_trainer.py"
LIGHTNING = ROOT / "tests/trainers/with_lightning.py"
# Each step is saved, and each attempt is forked from one import.
FLAGS = ["--auto_snapshot", "--snapshot_overhead=100", "--restart_backoff=0"]
PRELOAD = {
    TRAINER: "torch._dynamo,accelerate,transformers.modeling_utils,transformers.training_args",
    LIGHTNING: "torch._dynamo,torch.distributed.fsdp,torch.distributed.checkpoint",
}
if find_spec("scipy"):  # Lightning then imports it, which takes a second.
    PRELOAD[LIGHTNING] += ",scipy.signal"


def environment(box, deaths=()):
    env = {"DEATHS": " ".join(map(str, deaths)), "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    return env | {"PATH": f"{Path(sys.executable).parent}:{box.env['PATH']}"}  # DeepSpeed's ninja


def start(box, script, ranks, words, *flags, deaths=(), folder="."):
    (box.path / folder).mkdir(exist_ok=True)
    env = environment(box, deaths)
    restarts = [f"--max_restarts={len(deaths)}", "--no_standby"] if deaths else []
    flags = [f"--nproc={ranks}", f"--preload={PRELOAD[script]}", *restarts, *flags]
    return box.start(*flags, script, *words.split(), env=env, cwd=box.path / folder)


def results(job):
    """The last of each kind from each rank."""
    assert job.wait() == 0
    found = {(r, name): rest for r, name, rest in re.findall(r"result (\d+) (\w+) (.*)", job.out)}
    assert ("0", "weights") in found
    return found


def trained(job):
    return [int(step) for step in re.findall(r"trains (\d+)", job.out)]


def assert_resumes_exactly(box, script, ranks, words, deaths):
    """Beside a run without the flag. Only the step in which a rank dies is done twice."""
    calm = start(box, script, ranks, words, folder="calm")
    job = start(box, script, ranks, words, *FLAGS, deaths=deaths)
    assert results(job) == results(calm)
    assert trained(job) == sorted([*trained(calm), *deaths])
    assert not re.findall(r"nodelaunch: warning: (?!restart|--preload).*", job.err)
    return job
