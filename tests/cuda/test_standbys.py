"""Standbys under torch's real CUDA build, over a stand-in for the driver. scripts/cuda runs it."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from nodelaunch.worker.libraries import KNOWN

from harness import free_port, need, need_program, until
from standbys import FAILS_ONCE, await_standbys, install

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    headers = Path(sysconfig.get_path("purelib"), "nvidia/cu13/include")
    need(headers.exists(), "torch's build for CUDA 13 (scripts/cuda)")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("eight_gpus.c")
    compilers = headers.parents[2] / "triton/backends/nvidia/include"  # which those include
    options = ["-shared", "-fPIC", f"-I{headers}", f"-I{compilers}", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(
        [need_program("cc"), *options, source, "-o", folder / "libcuda.so.1"], check=True
    )
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return {"LD_PRELOAD": f"{folder}/libcuda.so.1", "LD_LIBRARY_PATH": str(folder)}


@pytest.fixture(autouse=True)
def eight_gpus(box, driver):
    box.env |= driver


def recover(box, source):
    job = box.launch(1, source, "--max_restarts=1")
    until(lambda: " ready, in " in job.err or not job.running, "the standby", 600)
    box.mark("fail")
    assert job.wait() == 0
    return job


def test_trainer_is_warm_though_its_import_asks_for_the_devices(box):
    source = """
early = set(sys.modules)
import bitsandbytes, torch
from transformers import Trainer
from peft import LoraConfig
from trl import SFTTrainer
print(torch.cuda.is_initialized(), sorted(m for m in set(sys.modules) - early if m != "probe"))
"""
    job = recover(box, source + FAILS_ONCE)
    cold, warm = job.out.splitlines()[-2:]
    assert "'torchao'" in cold and cold.startswith("True [") and warm == "True []"


def test_module_that_takes_gpu_memory_is_left_out_and_the_rest_is_warm(box):
    modules = {"peft/__init__": "", "peft/other": "", "peft/all": "from . import eager, other"}
    install(box, **modules, **{"peft/eager": "import torch; torch.cuda.mem_get_info()"})
    source = "import peft.all" + FAILS_ONCE + "print(peft.other.EARLY, peft.eager.EARLY)"
    job = recover(box, source)
    assert job.out == "True False\n" and "peft.eager takes GPU memory" in job.err


# Not Python's random stream: Lightning draws from it, through rich, and standbys allow for that.
STATE = """
import json, logging, os, signal, sys, numpy, psutil, torch
def state():
    handlers = [str(signal.getsignal(s)) for s in (2, 10, 12, 15)]
    seeds = numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    root = logging.root.level, len(logging.root.handlers)
    held = torch._C._cuda_hasPrimaryContext(0), psutil.Process().children(), os.listdir()
    return {"handlers": handlers, "seeds": seeds, "logger": root, "held": held, "argv": sys.argv}
before = state()
__import__(sys.argv[1])
print(json.dumps([name for name, value in state().items() if value != before[name]]))
"""


@pytest.mark.parametrize("library", sorted(KNOWN))
def test_known_library_changes_nothing_that_a_script_or_a_live_rank_has(box, library):
    job = box.spawn([sys.executable, "-c", STATE, library])
    assert job.wait() == 0 and json.loads(job.out.splitlines()[-1]) == []


def test_lightning_is_warm_on_a_spare_and_knows_its_rank(box):
    source = """
early = "lightning.pytorch" in sys.modules
import lightning
from lightning.pytorch.utilities import rank_zero_only
print("warm", early, "rank", rank_zero_only.rank); ready(); idle()
"""
    flags = ["--nnodes=2", "--nproc=1", "--max_restarts=1", "--rdzv_backend=c10d"]
    flags += [f"--rdzv_endpoint=127.0.0.1:{free_port()}", box.script(source)]
    first = box.start("--node_rank=0", *flags)
    first.await_text("waiting for more nodes")
    second = box.start(*flags)
    box.ready(2)
    await_standbys(spare := box.start(*flags))
    second.signal(15)
    spare.await_text("warm True rank 1")
    assert "standbys" not in spare.err
