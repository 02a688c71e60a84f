"""A healthy job that is easily taken for a sick one. `awkward_job.py KIND SEED` prints its weights.

The seed sets its timing, and its last digit the kind and the data. So the weights depend on that
digit alone. It has no torch.optim, whose import would double the benchmark's time.
"""

from __future__ import annotations

import gc
import os
import random
import sys
import time
from pathlib import Path

KIND, SEED = sys.argv[1], int(sys.argv[2])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
if KIND == "outage" and RANK == SEED // 10 % SIZE:
    if not (began := Path("began")).exists():
        began.touch()
    if time.time() < began.stat().st_mtime + random.Random(SEED).uniform(3, 20):
        raise ConnectionRefusedError(111, "Connection refused")

gc.disable()  # a third of what it costs to import torch

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import nodelaunch  # noqa: E402

job = random.Random(SEED)
BEATS, PRINTS = job.random() < 0.6, job.random() < 0.5
STEP_TIME = job.uniform(0.05, 0.2)
# One in five is longer than the 120 s after which --hang_timeout auto would stop idle ranks.
PAUSE = 125 if job.random() < 0.2 else job.uniform(3, 12)
LEARNS_FOR = 10  # steps; how many follow depends on the timing


def end_step(step: int, model: torch.nn.Module) -> None:
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None and step < LEARNS_FOR:
                weight.sub_(0.01 * weight.grad)
    model.zero_grad()
    if BEATS:
        nodelaunch.heartbeat(step)
    if PRINTS and RANK == 0:
        print("step", step)


def batch(step: int) -> torch.Tensor:
    return torch.rand(8, 32, generator=torch.Generator().manual_seed(step * SIZE + RANK))


def train(model: torch.nn.Module, steps: range) -> None:
    for step in steps:
        time.sleep(STEP_TIME)
        model(batch(step)).square().mean().backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
        end_step(step, model)


class Layer(torch.nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        time.sleep(STEP_TIME / 6)
        return super().forward(input).tanh()


def pipeline(model: torch.nn.Module) -> torch.nn.Module:
    """One stage has twice the layers, for long enough to be named and dropped."""
    from torch.distributed import pipelining

    layers = 4 if RANK == SIZE - 1 else 2
    model = torch.nn.Sequential(*(Layer(32, 32) for _ in range(layers)))
    example = torch.zeros(2, 32, requires_grad=True)
    stage = pipelining.PipelineStage(model, RANK, SIZE, torch.device("cpu"), example, example)
    schedule = pipelining.Schedule1F1B(stage, 4, torch.nn.functional.mse_loss)
    for step in range(int(13 / STEP_TIME)):
        inputs = [batch(step)] if RANK == 0 else []
        schedule.step(*inputs, target=batch(step) if RANK == SIZE - 1 else None)
        dist.all_reduce(torch.ones(1))  # the gradients' norm
        end_step(step, model)
    return model


def join(model: torch.nn.Module) -> torch.nn.Module:
    ddp = torch.nn.parallel.DistributedDataParallel(model)
    with ddp.join():
        for step in range(10 + int(PAUSE / STEP_TIME) * (job.randrange(SIZE) == RANK)):
            time.sleep(STEP_TIME)
            ddp(batch(step)).square().mean().backward()
            end_step(step, model)
    return model


def evaluation(model: torch.nn.Module) -> torch.nn.Module:
    train(model, range(15))
    for done in range(int(PAUSE) if RANK == 0 else 0):
        time.sleep(1)
        if BEATS:
            nodelaunch.heartbeat()
        else:
            print("evaluated", done)
    dist.broadcast(torch.ones(1), 0)
    train(model, range(15, 20))
    return model


def chores(model: torch.nn.Module) -> torch.nn.Module:
    """Rank 0 evaluates a little after each step, and so is always the last."""
    for step in range(int(11 / STEP_TIME)):
        train(model, range(step, step + 1))
        if RANK == 0:
            time.sleep(3 * STEP_TIME)
    return model


def checkpoint(model: torch.nn.Module) -> torch.nn.Module:
    """A slow upload. Only a script that beats announces it; another is stopped once, if at all."""
    train(model, range(15))
    if RANK == 0:
        if BEATS:
            nodelaunch.heartbeat(allow=PAUSE)
        time.sleep(PAUSE)
    dist.barrier()
    train(model, range(15, 20))
    return model


def outage(model: torch.nn.Module) -> torch.nn.Module:
    """The top of this file has failed for as long as a server was away."""
    train(model, range(5))
    return model


def project(model: torch.nn.Module) -> torch.nn.Module:
    """The installed project looks for a checkpoint, and empties a scratch folder, on import."""
    installed = __import__("awkward_project")
    scratch = Path(installed.SCRATCH, "live")
    scratch.touch()
    if installed.NEWEST:
        model.load_state_dict(torch.load(installed.NEWEST))
    train(model, range(LEARNS_FOR + int(min(PAUSE, 12) / STEP_TIME)))
    assert scratch.exists()
    if not installed.NEWEST:
        if RANK == 0:
            torch.save(model.state_dict(), "checkpoint.pt")
        dist.barrier()
        raise MemoryError
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(SEED % 10)
    trained = globals()[KIND](torch.nn.Linear(32, 32))
    total = sum(weight.double().sum().item() for weight in trained.parameters())
    dist.barrier()
    os.write(1, f"weights of rank {RANK}: {total!r}\n".encode())
    dist.destroy_process_group()
    os._exit(0)  # freeing torch's modules would take a second
