"""Each rank sends to the next in batches, silently, for 15 s. With "stuck", rank 1 soon stops."""

from __future__ import annotations

import sys
import time

import torch
import torch.distributed as dist
from group import join

device = join()
rank, world = dist.get_rank(), dist.get_world_size()
sent, received = torch.ones(1000, device=device), torch.zeros(1000, device=device)
dist.all_reduce(sent)
for step in range(150):
    time.sleep(200 if sys.argv[1:] == ["stuck"] and (rank, step) == (1, 10) else 0.1)
    sending = dist.P2POp(dist.isend, sent, (rank + 1) % world)
    receiving = dist.P2POp(dist.irecv, received, (rank - 1) % world)
    for work in dist.batch_isend_irecv([sending, receiving]):
        work.wait()
    received.sum().item()  # Waits for the GPU.
    if device.type == "cpu":  # Gloo records no transfers, so they would be no progress.
        dist.barrier()
dist.destroy_process_group()
