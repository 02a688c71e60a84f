"""Learns the servers' number from their rewards. The ranks average their gradients."""

import os
from http.client import HTTPConnection

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
servers = os.environ["NODELAUNCH_SERVER_ADDRS"].split(",")


def reward(guess: float) -> float:
    server = HTTPConnection(servers[dist.get_rank() % len(servers)])
    server.request("GET", f"/{guess}")
    return float(server.getresponse().read())


guess = 0.0
for _ in range(30):
    slope = torch.tensor((reward(guess + 1) - reward(guess - 1)) / 2)
    dist.all_reduce(slope)
    guess += 0.2 * slope.item() / dist.get_world_size()
print(f"the number is {guess:.1f}")
dist.barrier()
dist.destroy_process_group()
