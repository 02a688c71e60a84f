"""What only real GPUs can show. These skip without one, in CI too."""

import shutil
import signal
import subprocess

import pytest

from harness import TRAIN, need, until

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]


def query(what):
    command = ["nvidia-smi", what, "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True).stdout.split()


@pytest.fixture
def gpus():
    uuids = query("--query-gpu=uuid") if shutil.which("nvidia-smi") else []
    uuids = [uuid for uuid in uuids if uuid.startswith("GPU-")]
    need(uuids, "an NVIDIA GPU")
    return uuids


def test_training_runs_on_nccl_with_a_rank_for_each_gpu(box, gpus):
    job = box.run(TRAIN, "--steps=20", env={"CUDA_VISIBLE_DEVICES": None})
    assert job.status == 0
    assert f"world of {len(gpus)}, nccl" in job.out


def test_rank_gets_the_device_that_a_uuid_names(box, gpus):
    script = box.script("import torch; print(torch.cuda.get_device_properties(0).uuid)")
    job = box.run(script, env={"CUDA_VISIBLE_DEVICES": gpus[-1]})
    assert f"GPU-{job.out.strip()}" == gpus[-1]


def test_memory_is_freed_after_sigkill_to_the_launcher(box, gpus):
    def used():
        return sum(map(int, query("--query-gpu=memory.used")))

    before = used()
    source = "import torch; x = torch.ones(1 << 29, device='cuda'); daemon('d'); ready(); idle()"
    job = box.launch(1, source)
    box.ready(1)
    assert used() > before + 2000
    job.signal(signal.SIGKILL)
    until(lambda: used() < before + 100, "the memory to be freed")


def test_forked_ranks_use_cuda_and_restart_into_freed_memory(box, gpus):
    source = """
        import torch
        size = int(torch.cuda.get_device_properties(0).total_memory * 0.7)
        held = torch.empty(size, dtype=torch.uint8, device="cuda")
        os._exit(ATTEMPT < 2)
    """
    job = box.launch(1, source, "--preload=torch", "--max_restarts=2")
    assert job.wait() == 0
    assert "out of memory" not in job.err and "ordinary way" not in job.err


def test_server_that_has_initialised_cuda_is_not_forked(box, gpus):
    box.write("eager.py", "import torch; torch.zeros(1, device='cuda')")
    job = box.launch(1, "import eager", "--preload=eager")
    assert job.wait() == 0 and "initialised the GPU runtime" in job.err
