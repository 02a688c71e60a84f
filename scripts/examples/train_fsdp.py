"""train_lm.py's model under FSDP, kept alive by the three lines of snapshot.State."""

from __future__ import annotations

import argparse
import hashlib
import os
import signal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from train_lm import LanguageModel, global_batch, is_first_attempt, load_text, say

from nodelaunch import snapshot


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--crash_at", type=int, help="kill the last rank at this step, once")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    mesh = init_device_mesh(device, (world,))
    torch.manual_seed(0)
    text, model = load_text(), LanguageModel()
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    state = snapshot.State(model=model, optimizer=optimizer)
    done = state.restore()
    say(f"world of {world}, from step {done}")

    for step in range(done + 1, args.steps + 1):
        if step == args.crash_at and rank == world - 1 and is_first_attempt():
            os.kill(os.getpid(), signal.SIGKILL)
        batch = global_batch(text, step)[rank::world].to(device)
        logits = model(batch[:, :-1]).flatten(0, 1)
        optimizer.zero_grad()
        torch.autograd.backward(torch.nn.functional.cross_entropy(logits, batch[:, 1:].flatten()))
        optimizer.step()
        state.save(step, force=step == args.steps)

    whole = (shards.full_tensor().cpu() for shards in model.state_dict().values())
    say(f"weights {hashlib.sha256(b''.join(t.numpy().tobytes() for t in whole)).hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
