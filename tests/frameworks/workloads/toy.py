"""The model, data and closing line that the workloads share."""

import os

import torch
from torch.utils.data import TensorDataset


def model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))


def dataset():
    inputs = torch.randn(64, 8, generator=torch.Generator().manual_seed(1))
    return TensorDataset(inputs, inputs.sum(1, keepdim=True).sin())


def maybe_crash():
    """Called in the midst of training."""
    first = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
    if os.environ.get("CRASH_ONCE") and first and os.environ["RANK"] == "1":
        raise RuntimeError("crashing once, as asked")


def report(parameters):
    total = sum(parameter.detach().double().abs().sum().item() for parameter in parameters)
    if torch.distributed.get_rank() == 0:
        print(f"\nresult: world of {torch.distributed.get_world_size()}, weights {total:.5f}")
