"""What snapshots do on GPUs, as far as stand-ins for CUDA and NCCL can show it."""

import pytest


@pytest.mark.parametrize(
    ("saved", "present", "given", "wanted"),
    [
        ([0], 5, [5], [5]),  # replicated state, saved by local rank 0
        ([7], 1, [1], [1]),
        ([0, 1], 2, [2, 3], [2, 3]),
        ([1], 2, [2, 3], [3]),
        ([0, 1, 2, 3], 0, [0], [0, 1, 2, 3]),  # one process that uses them all
        ([4, 5], 0, [0], [0, 1]),
    ],
)
def test_state_goes_to_the_ranks_present_gpus(saved, present, given, wanted):
    from nodelaunch.snapshot.gpu import move_gpus

    assert move_gpus(saved, present, given, 8) == wanted


def test_step_after_an_aborted_collective_is_never_complete(box):
    source = """
        import torch, torch.distributed as dist; from nodelaunch import snapshot
        from torch._C._distributed_c10d import ErrorType
        if saved := snapshot.load(): print("from", saved[0]); sys.exit()
        class Nccl:
            error = ErrorType.SUCCESS
            def _get_backend(self, device): return self
            def get_error(self): return self.error
        dist.init_process_group("gloo")
        torch.cuda.is_initialized = lambda: True
        dist.distributed_c10d._world.pg_map[nccl := Nccl()] = None
        snapshot.save(1, "good", replicated=True)
        nccl.error = ErrorType.TIMEOUT if RANK else nccl.error
        snapshot.save(2, "unreduced", replicated=True)
        dist.barrier(); os._exit(1)
    """
    job = box.launch(2, source, "--max_restarts=1")
    assert job.wait() == 0 and job.out == "from 1\n" * 2
    assert "a collective was aborted on rank 1" in job.err


def test_bare_group_and_no_set_device_still_find_the_gpu_and_a_failed_pin_stays_apart(box):
    source = """
        import threading, types, torch, torch.distributed as dist
        from nodelaunch.snapshot import gpu
        dist.init_process_group()
        print(dist.get_backend(), gpu.transfer_device())
        cuda, os.environ["NODELAUNCH_DEVICES"] = torch.cuda, "3"
        cuda.is_available, cuda.device_count, cuda.current_device = lambda: 1, lambda: 8, lambda: 0
        cuda.memory_allocated, dist.get_backend_config = lambda _: 0, lambda: "cuda:nccl"
        print(gpu.transfer_device(), gpu.devices_for(["cuda:0", "cpu"]))

        pending = threading.local()  # as the runtime keeps its last error
        def register(*_): pending.error = 2; return 2
        cuda.set_device = lambda _: None
        cuda.cudart = lambda: types.SimpleNamespace(cudaHostRegister=register)
        print(gpu.call_runtime("cuda:3", "cudaHostRegister", 0, 1, 1), vars(pending))
        dist.destroy_process_group()
    """
    job = box.launch(1, source)
    assert job.wait() == 0 and job.out.splitlines() == [
        "undefined cpu",
        "cuda:3 {'cuda:0': 'cuda:3', 'cpu': 'cpu'}",
        "False {}",
    ]
