"""Trains a GPT-2 on random tokens, in plain torch, and saves it in one of several ways."""

from __future__ import annotations

import argparse
import hashlib
import os
import signal
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from group import is_first_attempt, join, say
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

# Layers, width, vocabulary and context.
SIZES = {"tiny": (2, 64, 256, 32), "small": (4, 256, 256, 32), "medium": (24, 1024, 50257, 512)}
Save = Callable[[int], object]


class Gpt(nn.Module):
    def __init__(self, layers: int, width: int, vocabulary: int, context: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.positions = nn.Parameter(torch.zeros(context, width))
        settings: dict[str, Any] = {"activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0, **settings)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.tokens(text[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(len(self.positions), text.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.norm(hidden) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def resume(saving: str, model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[int, Save]:
    """Returns the step that is done, and the way to save another."""
    from nodelaunch import snapshot

    if saving in ("state", "paced"):
        state = snapshot.State(model=model, optimizer=optimizer)
        return state.restore(), lambda step: state.save(step, force=saving == "state")
    copies: dict[int, Tensor] = {}

    def save(step: int) -> None:
        whole = model.state_dict(), optimizer.state_dict()
        if saving == "plain":
            snapshot.save(step, whole, replicated=True)
        elif saving == "file" and dist.get_rank() == 0:
            torch.save((step, whole), "partial.pt")
            os.replace("partial.pt", "checkpoint.pt")
        elif saving == "copy":  # Of this rank's share, as under State.
            moments = [tensor for each in optimizer.state.values() for tensor in each.values()]
            tensors = [*model.state_dict().values(), *moments]
            for place, tensor in enumerate(tensors[dist.get_rank() :: dist.get_world_size()]):
                if place not in copies:
                    copies[place] = torch.empty_like(
                        tensor, device="cpu", pin_memory=tensor.is_cuda
                    )
                copies[place].copy_(tensor, non_blocking=True)

    saved = snapshot.load() if saving == "plain" else None
    if saving == "file" and os.path.exists("checkpoint.pt"):
        saved = torch.load("checkpoint.pt", map_location="cpu")
    if saved:
        model.load_state_dict(saved[1][0])
        optimizer.load_state_dict(saved[1][1])
    return saved[0] if saved else 0, save


def wait_for_gpu() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def train(args: argparse.Namespace, device: torch.device) -> nn.Module:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    with device:
        model: nn.Module = Gpt(*SIZES[args.size])

    def backward(step: int) -> None:
        *_, vocabulary, context = SIZES[args.size]
        generator = torch.Generator().manual_seed(step * world + rank)
        text = torch.randint(vocabulary, (4, context + 1), generator=generator).to(device)
        model.zero_grad()  # After the forward pass, it would miss FSDP's sharded gradients.
        with torch.autocast(device.type, torch.bfloat16, enabled=args.size == "medium"):
            loss = model(text)
        loss.backward()

    if args.parallel == "fsdp":
        fully_shard(model, mesh=init_device_mesh(device.type, (world,)))
    else:
        model = DistributedDataParallel(model)
        if world > 2:  # A new DDP sums in another order in its first step, which would show.
            backward(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    done, save = resume(args.saving, model, optimizer)
    for step in range(done + 1, args.steps + 1):
        is_struck = rank == world - 1 and is_first_attempt()
        if is_struck and step == args.hold_at:
            say("the last rank holds")
            time.sleep(600)
        if is_struck and step == args.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        backward(step)
        optimizer.step()
        wait_for_gpu()
        say(f"rank {rank} step {step} pid {os.getpid()} at {(began := time.time())}")
        if step % args.every == 0:
            save(step)
            wait_for_gpu()
            if rank == 0:
                say(f"the save takes {time.time() - began}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="tiny")
    parser.add_argument("--parallel", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument("--saving", choices=("state", "paced", "plain", "file", "copy"))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--every", type=int, default=1, help="steps between saves")
    parser.add_argument("--hold_at", type=int, help="the last rank waits there, once")
    parser.add_argument("--die_at", type=int, help="the last rank is killed there, once")
    args = parser.parse_args()
    if args.size == "tiny":  # Its weights are compared.
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
    device = join()
    say(f"world of {dist.get_world_size()}, {dist.get_backend()}")
    digest = hashlib.sha256()
    for each in train(args, device).state_dict().values():
        whole = each.full_tensor() if isinstance(each, DTensor) else each
        digest.update(whole.cpu().numpy().tobytes())
    say(f"weights {digest.hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


main()
