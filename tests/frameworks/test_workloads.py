"""Scripts written the usual way give the result that they give under their own launchers.

An optional suite: scripts/frameworks runs it, in an environment of its own.
"""

import re
import shutil
import sys
from pathlib import Path

import pytest

from harness import LAUNCHER, free_port, world_info

TORCHRUN = ["-m", "torch.distributed.run", "--nproc_per_node=2"]
OWN_LAUNCHER = {
    "trainer": TORCHRUN,
    # Without --multi_gpu it would start one process; the script itself asks for CPUs.
    "accelerate": ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"],
    "lightning": [],  # it starts its other ranks itself
    "fsdp": TORCHRUN,
    "deepspeed": ["-m", "deepspeed.launcher.launch", f"--world_info={world_info({'a': [0, 1]})}"],
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", OWN_LAUNCHER)
def test_same_result_as_under_its_own_launcher(box, cluster, name):
    shutil.copytree(Path(__file__).with_name("workloads"), box.path, dirs_exist_ok=True)
    script, shared = f"with_{name}.py", {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    box.env |= {**shared, "PATH": f"{Path(sys.executable).parent}:{box.env['PATH']}"}

    def result(command, **env):
        job = box.spawn(command, env=env)
        assert job.process.wait(400) == 0
        assert ("restart 1 of 1" in job.err) == ("CRASH_ONCE" in env)
        assert "--preload: " not in job.err
        return re.search("result: world of 2, .*", job.out)[0]

    port_flag = {"deepspeed": "--master_port", "accelerate": "--main_process_port"}.get(name)
    port = [f"{port_flag}={free_port()}"] if port_flag else []
    expected = result([sys.executable, *OWN_LAUNCHER[name], *port, script])
    assert result([*LAUNCHER, "--nproc=2", script]) == expected
    restarting = ["--nproc=2", "--preload=torch,torch._dynamo", "--max_restarts=1"]
    assert result([*LAUNCHER, *restarting, script], CRASH_ONCE="1") == expected

    # The hosts have no route out, so the model comes from the cache that the runs above filled.
    shared |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": box.env.get("HF_HOME", Path.home() / ".cache/huggingface"),
    }
    shared["TORCH_EXTENSIONS_DIR"] = box.env["TORCH_EXTENSIONS_DIR"]
    flags = ["--host=node1,node2", "--nproc=1", *(f"--env={k}={v}" for k, v in shared.items())]
    nodes = ["--nodes=2"] if name == "lightning" else []
    assert result([*cluster.on("login"), *LAUNCHER, "run", *flags, script, *nodes]) == expected
