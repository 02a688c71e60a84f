"""Trains a small character-level transformer with DDP on Python's own reference manual.

It runs under torchrun too, and knows nothing of nodelaunch unless it is given --snapshots. Each
step's global batch depends on the step alone, so the result is the same for any number of ranks
and across restarts.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import signal
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

CONTEXT, WIDTH, VOCABULARY, GLOBAL_BATCH = 32, 64, 128, 24


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, text: Tensor) -> Tensor:
        length = text.shape[1]
        mask = torch.full((length, length), float("-inf"), device=text.device).triu(1)
        logits: Tensor = self.head(self.block(self.tokens(text) + self.positions[:length], mask))
        return logits


def load_text() -> Tensor:
    words = " ".join(topics[name] for name in sorted(topics)).split()
    return torch.tensor(list(" ".join(words).encode("ascii", errors="ignore")))


def global_batch(text: Tensor, step: int) -> Tensor:
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(text) - CONTEXT - 1, (GLOBAL_BATCH, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)]


def save(path: Path, step: int, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    partial = path.with_name(f"{path.name}.{os.getpid()}")
    state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, partial)
    partial.replace(path)  # a kill at any moment leaves a whole checkpoint


def resume(path: Path | None, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    # Only rank 0 looks, so that all ranks agree even if the file changes meanwhile.
    found = [None]
    if dist.get_rank() == 0 and path and path.exists():
        found = [torch.load(path, map_location="cpu")]
    dist.broadcast_object_list(found)
    if found[0] is None:
        return 0
    model.load_state_dict(found[0]["model"])
    optimizer.load_state_dict(found[0]["optimizer"])
    return int(found[0]["step"])


def fingerprint(model: nn.Module) -> str:
    weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
    return hashlib.sha256(weights).hexdigest()[:16]


def is_first_attempt() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def train(args: argparse.Namespace, device: torch.device, signals: list[int]) -> int:
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    text, model = load_text(), LanguageModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    done = resume(args.checkpoint, model, optimizer)
    if args.snapshots:
        from nodelaunch import snapshot

        if saved := snapshot.load():
            done, state = saved
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            del saved, state  # or a second copy of the weights stays on the GPU
    parallel = DistributedDataParallel(model)
    # DDP lays out its buckets anew after one step, which changes the order of its sums. A step
    # that is thrown away keeps the weights bit for bit the same after a resume.
    parallel(text[None, :CONTEXT].to(device)).sum().backward()
    say(f"world of {world}, {dist.get_backend()}, from step {done}")

    for step in range(done + 1, args.steps + 1):
        if step == args.crash_at and rank == world - 1 and is_first_attempt():
            os.kill(os.getpid(), signal.SIGKILL)
        batch = global_batch(text, step)[rank::world].to(device)
        logits = parallel(batch[:, :-1]).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, batch[:, 1:].flatten(), reduction="sum")
        loss = loss / (GLOBAL_BATCH * CONTEXT)
        optimizer.zero_grad()
        torch.autograd.backward(loss * world)  # DDP averages, and the shares may be uneven
        optimizer.step()
        if args.snapshots:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            snapshot.save(step, state, replicated=True)

        shared = torch.tensor([loss.item(), len(signals)], device=device)
        dist.all_reduce(shared)
        stopping = bool(shared[1])
        if step % args.every == 0 or step == args.steps or stopping:
            if args.checkpoint and rank == 0:
                save(args.checkpoint, step, model, optimizer)
            say(f"step {step} loss {shared[0]:.6f}")
        if stopping:
            dist.barrier()  # no rank leaves before the checkpoint is whole
            say(f"stopping at step {step}, as asked")
            return 128 + signal.SIGTERM
    say(f"weights {fingerprint(model)}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint", type=Path, help="the file to save to and resume from")
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--snapshots", action="store_true", help="save one at each step")
    parser.add_argument("--crash_at", type=int, help="kill the last rank at this step, once")
    parser.add_argument("--local_rank", type=int, help="passed by DeepSpeed's launcher")
    args = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    signals: list[int] = []
    for signum in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(signum, lambda signum, _: signals.append(signum))
    status = train(args, device, signals)
    dist.barrier()
    dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
