"""A training loop into which one fault is injected, for tests and the benchmark.

    faults.py KIND RANK STEP LAYOUT

With the layout "several", each step has an all-reduce among pairs of ranks before those of the
whole job. The fault then strikes in the pair.
"""

import ctypes
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist

KIND, CULPRIT, STEP, LAYOUT = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Shards(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if (RANK, index) == (CULPRIT, STEP):
            time.sleep(10**5)  # the stuck read
        return index


def strike():
    if KIND == "crash":
        raise ValueError("the injected crash")
    if KIND == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    if KIND == "gil":
        while True:
            ctypes.PyDLL(None).sleep(10**5)
    while KIND == "chatter":
        print("still here")
        time.sleep(0.1)
    if KIND == "deadlock":
        lock = threading.Lock()
        with lock:
            lock.acquire()


def train():
    if torch.cuda.is_available():
        # As hosts of their own, ranks can share a GPU.
        os.environ.update(NCCL_HOSTID=f"host{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        torch.cuda.set_device(RANK % torch.cuda.device_count())
        torch.set_default_device("cuda")
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    group = None
    if LAYOUT == "several":
        group = [dist.new_group([first, first + 1]) for first in range(0, SIZE, 2)][RANK // 2]
    steps = range(10**6)
    if KIND == "loader":
        steps = torch.utils.data.DataLoader(Shards(), batch_size=None, num_workers=1)
    for step in steps:
        fault = KIND if (RANK, step) == (CULPRIT, STEP) else ""
        is_slow = KIND == "slow" and RANK == CULPRIT and step >= STEP
        if is_slow and step == STEP:
            print("slow from", time.time())
        time.sleep(0.05 * (1 + is_slow))
        if fault:
            strike()
        gradients = torch.ones(1000 + 1000 * (fault == "larger") - 500 * (fault == "smaller"))
        if fault == "order":
            dist.all_gather([torch.ones(1) for _ in range(SIZE)], torch.ones(1))
        if fault == "swap":
            dist.broadcast(gradients, RANK, group=group)
        if fault != "skip":
            dist.all_reduce(gradients, group=group)
        dist.all_gather(losses := [torch.ones(1) for _ in range(SIZE)], torch.ones(1))
        losses[0].item()  # waits for a GPU


if __name__ == "__main__":
    train()
