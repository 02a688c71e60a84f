"""Data and a model that draw from every generator, and a rank that dies when it is told to."""

import hashlib
import os
import random
import signal
import sys
import time

import numpy
import torch

OPTIONS = dict(word.partition("=")[::2] for word in sys.argv[1:])
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
WORKERS = int(OPTIONS.get("workers", 0))
DEATHS = [int(step) for step in os.environ.get("DEATHS", "").split()]


if "import" in OPTIONS:
    import nodelaunch.snapshot.auto  # noqa: F401


def seed():
    random.seed(RANK), numpy.random.seed(RANK), torch.manual_seed(0)


def sample(index, is_noisy=True):
    noise = random.random() + numpy.random.rand() + torch.rand(()) if is_noisy else 0
    x = torch.arange(4.0).add(index).sin()
    return {"x": x + noise / 10, "labels": x.sum(0, keepdim=True)}


class Samples(torch.utils.data.Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return sample(index)


def validation_samples(count):
    return [sample(index, is_noisy=False) for index in range(count)]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return map(sample, range(self.count))


def network():
    layers = torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1)
    return torch.nn.Sequential(*layers)


def train_step(step):
    """DEATHS has the step in which the last rank dies, for each attempt."""
    time.sleep(float(OPTIONS.get("pause", 0)))
    if RANK == SIZE - 1:
        print("trains", step, flush=True)
        if DEATHS[ATTEMPT : ATTEMPT + 1] == [step]:
            os.kill(os.getpid(), signal.SIGKILL)


def dawdle(times=1):
    time.sleep(float(OPTIONS.get("dawdle", 0)) * times)


def spoil(step, model):
    """The weights turn NaN once, and the script notices two steps later."""
    if "nan" in OPTIONS and not ATTEMPT and step == 5:
        next(model.parameters()).data.fill_(torch.nan)
    if step >= 7 and next(model.parameters()).isnan().any():
        print("the loss is nan", flush=True)
        time.sleep(100)


def show(name, *values):
    print("result", RANK, name, *values, flush=True)


def own_part(parameter):
    """FSDP may or may not have gathered a parameter, so all of it is taken."""
    if hasattr(parameter, "full_tensor"):
        return parameter.full_tensor()
    if hasattr(parameter, "ds_tensor"):  # ZeRO pads the last part, with whatever was in memory.
        part = parameter.ds_tensor
        return part[: max(parameter.ds_numel - RANK * len(part), 0)]
    return parameter


def show_weights(tensors):
    data = b"".join(tensor.detach().float().numpy().tobytes() for tensor in tensors)
    show("weights", hashlib.sha256(data).hexdigest()[:16])
    show("generators", random.random(), numpy.random.rand(), torch.rand(()).item())
