"""What only real GPUs can show. These skip without one, in CI too."""

import os
import shutil
import signal
import subprocess

import pytest

from harness import FAULTS, ROOT, TRAIN, need, until
from standbys import FAILS_ONCE, await_standbys, events, install, restart, standbys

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


@pytest.mark.parametrize("fault", ["skip", "swap", "larger", "loader", "deadlock", "stop", "gil"])
def test_culprit_of_a_hang_is_named_on_nccl(box, gpus, fault):
    flags = ["--nproc=2", "--hang_timeout=5", "--first_progress_timeout=100", "--grace=1"]
    job = box.run(*flags, FAULTS, fault, 1, 9, "one", env={"CUDA_VISIBLE_DEVICES": None})
    assert job.status == 124 and " s: rank 1 on " in job.err


def test_straggler_is_named_on_nccl(box, gpus):
    words = ["--nproc=2", "--on_straggler=drop", FAULTS, "slow", 1, 9, "one"]
    job = box.run(*words, env={"CUDA_VISIBLE_DEVICES": None})
    assert job.status == 124 and "rank 1 on " in job.err


def test_real_nvidia_smi_is_understood(gpus):
    from nodelaunch.diagnose.hardware import look_at_node

    found = look_at_node(os.environ, len(gpus), [], None, "")
    assert len(found.gpus) == len(gpus) and not found.symptoms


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
    assert "out of memory" not in job.err and "--preload: " not in job.err


def test_server_that_has_initialised_cuda_is_not_forked(box, gpus):
    box.write("eager.py", "import torch; torch.zeros(1, device='cuda')")
    job = box.launch(1, "import eager", "--preload=eager")
    assert job.wait() == 0 and "initialises the GPU runtime" in job.err


def test_standby_holds_no_gpu_memory_and_leaves_out_a_library_that_would(box, gpus):
    install(
        box,
        trl="import torch; torch.cuda.get_device_properties(0)",
        peft="import torch; torch.zeros(1, device='cuda')",
    )
    source = "import trl, peft" + FAILS_ONCE + "print(trl.EARLY, peft.EARLY)"
    job = box.launch(1, source, "--max_restarts=1", "--log_dir=logs")
    await_standbys(job)
    (standby,) = standbys(box)
    holders = box.spawn(["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"])
    assert holders.wait() == 0 and str(standby.pid) not in holders.out.split()
    assert restart(box, job).out == "True False\n"


# NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own.
SHARING_A_GPU = f"""
    os.environ["NCCL_HOSTID"] = f"host{{RANK}}"
    import runpy, torch, torch._dynamo
    os.environ["LOCAL_RANK"] = "0"
    script = runpy.run_path({TRAIN!r})
    batch = script["global_batch"]
    def held_up(text, step):
        if step == 30 and not ATTEMPT and os.environ.get("DISTURBED"):
            ready()
            RANK and idle()
        return batch(text, step)
    script["train"].__globals__["global_batch"] = held_up
    sys.exit(script["main"]())
"""


@pytest.mark.parametrize("flags", [[], ["--no_standby"]], ids=["warm", "cold"])
def test_nccl_ranks_restart_after_a_kill_in_a_collective(box, gpus, flags):
    box.env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "CUDA_VISIBLE_DEVICES": gpus[0]}
    words = [box.script(SHARING_A_GPU), "--steps=40", "--checkpoint=lm.pt"]
    job = box.start(
        "--nproc=2", "--max_restarts=1", "--log_dir=logs", *flags, *words, env={"DISTURBED": "1"}
    )
    ranks = box.ready(2)
    if not flags:
        await_standbys(job)
    os.kill(ranks[1], signal.SIGKILL)
    assert job.wait() == 0 and "world of 2, nccl, from step 20" in job.out
    assert "rank 1 on" in job.report and not box.leftovers()
    assert events(box, "recovery")[0]["warm_ranks"] == (0 if flags else 2)


def test_failed_pinning_does_not_fail_the_next_kernel(box, gpus):
    source = """
        import torch; from nodelaunch.snapshot.gpu import call_runtime
        ones = torch.ones(3, device="cuda:0")
        print(call_runtime("cuda:0", "cudaHostRegister", 1, 1 << 20, 0), ones.sum().item())
    """
    job = box.launch(1, source)
    assert job.wait() == 0 and job.out == "False 3.0\n"


def test_state_under_fsdp_resumes_to_the_same_weights(box, gpus):
    words = ["--max_restarts=1", ROOT / "scripts/examples/train_fsdp.py", "--steps=40"]
    calm, killed = box.run(*words), box.run(*words, "--crash_at=20")
    assert calm.status == killed.status == 0 and "from memory" in killed.err
    assert calm.out.splitlines()[-1] == killed.out.splitlines()[-1]


def test_snapshots_of_gpu_tensors_resume_to_the_same_weights(box, gpus):
    box.env["CUDA_VISIBLE_DEVICES"] = gpus[0]
    words = ["--max_restarts=1", TRAIN, "--snapshots", "--steps=40"]
    calm, killed = box.run(*words), box.run(*words, "--crash_at=30")
    assert "nccl, from step 29" in killed.out
    assert calm.out.splitlines()[-1] == killed.out.splitlines()[-1]
