"""A small training job under each kind of parallelism, which resumes with `snapshot.State`.

    parallel.py LAYOUT STEPS [--pause SECONDS] [--dropout P] [--ballast MIB] [--until FILE]

Every rank reads the same batches and takes its own rows, so any world computes the same losses.
"""

import argparse
import hashlib
import os
import random
import time
from collections import OrderedDict

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

from nodelaunch import snapshot

WIDTH, BATCH = 10, 24
# The sizes of the mesh's two dimensions, of which -1 takes the rest of the world.
MESHES = {"hsdp": (2, -1), "tp": (1, -1), "fsdp_tp": (-1, 2), "pp": (2, -1), "pp_fsdp": (2, -1)}


def make_layers(dropout):
    def block():
        parts = [nn.Linear(WIDTH, 16), nn.Tanh(), nn.Dropout(dropout), nn.Linear(16, WIDTH)]
        return nn.Sequential(*parts)

    return OrderedDict((f"block{number}", block()) for number in range(2))


class Training:
    def __init__(self, layout, seed=0, dropout=0.0, ballast=0):
        torch.manual_seed(seed)
        self.layers, self.schedule = make_layers(dropout), None
        self.model = nn.Sequential(self.layers)
        self.part, self.parts = dist.get_rank(), dist.get_world_size()  # Of each batch.
        self.spread(layout)
        if layout == "zero":
            self.optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.Adam)
        else:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, foreach=False)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5, 40], 0.7)
        data = torch.rand(7 * BATCH, WIDTH, generator=torch.Generator().manual_seed(1))
        torch.manual_seed(seed)
        self.loader = StatefulDataLoader(data, BATCH, shuffle=True)
        self.batches, self.is_noisy = self.epochs(), dropout > 0
        torch.manual_seed(seed + 100 * dist.get_rank())
        # Ranks that share a part of the batch must add the same noise to it.
        random.seed(seed + self.part), numpy.random.seed(seed + self.part)
        names = ("model", "optimizer", "scheduler", "loader")
        more = {"ballast": torch.zeros(ballast << 18)} if ballast else {}
        self.state = snapshot.State(**{name: getattr(self, name) for name in names}, **more)

    def spread(self, layout):
        world = dist.get_world_size()
        if layout in MESHES:
            shape = [world // max(MESHES[layout]) if n < 0 else n for n in MESHES[layout]]
            mesh = init_device_mesh("cpu", tuple(shape), mesh_dim_names=("outer", "inner"))
        if layout in ("tp", "fsdp_tp"):
            plan = {"0": ColwiseParallel(), "3": RowwiseParallel()}
            for block in self.layers.values():
                parallelize_module(block, mesh["inner"], plan)
            self.part, self.parts = mesh["outer"].get_local_rank(), mesh["outer"].size()
        if layout.startswith("pp"):
            stage, name = (number := mesh["outer"].get_local_rank()), f"block{number}"
            self.model = nn.Sequential(OrderedDict({name: self.layers[name]}))
            self.part, self.parts = mesh["inner"].get_local_rank(), mesh["inner"].size()

        if layout in ("ddp", "zero", "pp"):
            group = mesh["inner"].get_group() if layout == "pp" else None
            self.model = DistributedDataParallel(self.model, process_group=group)
        elif layout == "fsdp":
            fully_shard(self.model, mesh=init_device_mesh("cpu", (world,)))
        elif layout != "tp":
            part = {"fsdp_tp": "outer", "pp_fsdp": "inner"}.get(layout)
            fully_shard(self.model, mesh=mesh[part] if part else mesh)

        if layout.startswith("pp"):
            # Given the shapes, the stage needs no trial run, which would draw random numbers.
            example = torch.zeros(BATCH // self.parts // 2, WIDTH)
            shapes = example.clone().requires_grad_(stage > 0), example.clone().requires_grad_()
            group = mesh["outer"].get_group()
            self.stage = PipelineStage(
                self.model, stage, 2, torch.device("cpu"), *shapes, group=group
            )
            self.schedule = ScheduleGPipe(self.stage, 2, nn.functional.mse_loss)

    def epochs(self):
        while True:
            yield from self.loader

    def step(self):
        """Returns the loss of the whole batch."""
        inputs = next(self.batches)[self.part :: self.parts]
        targets = inputs.flip(1)
        if self.is_noisy:
            targets = targets + 0.01 * (random.random() + numpy.random.rand())
        self.optimizer.zero_grad()
        if not self.schedule:
            (loss := nn.functional.mse_loss(self.model(inputs), targets)).backward()
        elif self.stage.is_first:
            self.schedule.step(inputs.contiguous())
            loss = torch.zeros(())
        else:
            self.schedule.step(target=targets, losses=(losses := []))
            loss = sum(losses)  # Two micro-batches, for two stages.
        self.optimizer.step()
        self.scheduler.step()
        dist.all_reduce(loss := loss.detach().clone())
        return loss.item() / dist.get_world_size()

    def everything(self):
        """This rank's weights and their optimizer state, whole, by name."""
        optimizer, found = getattr(self.optimizer, "optim", self.optimizer), {}
        for name, parameter in getattr(self.model, "module", self.model).named_parameters():
            found[name] = parameter
            found |= {f"{name}.{k}": v for k, v in optimizer.state.get(parameter, {}).items()}
        whole = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in found.items()}
        return {name: tensor.detach().clone() for name, tensor in whole.items()}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("layout")
    parser.add_argument("steps", type=int)
    parser.add_argument("--pause", type=float, default=0, help="seconds in each step")
    parser.add_argument("--dropout", type=float, default=0)
    parser.add_argument("--ballast", type=int, default=0, help="MiB of state that does nothing")
    parser.add_argument("--until", help="a file whose number, once it exists, replaces STEPS")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    training, rank = (
        Training(args.layout, dropout=args.dropout, ballast=args.ballast),
        dist.get_rank(),
    )
    step = training.state.restore()
    print(f"rank {rank} of {dist.get_world_size()} on {os.uname().nodename} from step {step}")
    while step < last_step(args):
        loss, step = training.step(), step + 1
        if rank == 0:
            print(f"step {step} loss {loss!r}")
        time.sleep(args.pause)
        training.state.save(step, force=step == args.steps)
    data = b"".join(tensor.numpy().tobytes() for tensor in training.everything().values())
    print(f"rank {rank} ends at step {step} with {hashlib.sha256(data).hexdigest()[:16]}")
    dist.barrier()
    dist.destroy_process_group()


def last_step(args):
    if args.until and os.path.exists(args.until):
        with open(args.until) as file:
            return int(file.read())
    return args.steps


if __name__ == "__main__":
    main()
