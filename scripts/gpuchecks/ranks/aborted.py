"""Rank 1 skips an all-reduce, and saves. Rank 0's times out, and must not complete that step."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist
from group import is_first_attempt, join, say

from nodelaunch import snapshot

device = join(timeout=20)
if saved := snapshot.load():
    say(f"resumes from step {saved[0]} with {saved[1].item()}")
for step in range(1, 6) if is_first_attempt() else ():
    total, is_left_out = torch.ones(1, device=device), (dist.get_rank(), step) == (1, 5)
    if not is_left_out:
        dist.all_reduce(total)
    total.item()  # Under NCCL, this is the wait that the watchdog ends.
    snapshot.save(step, total)
if is_first_attempt():
    time.sleep(200)
dist.destroy_process_group()
