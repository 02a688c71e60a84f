"""A model with PEFT's adapters, of which a checkpoint leaves out the frozen base."""

from __future__ import annotations

import sys
import zlib
from typing import Any

import torch

from nodelaunch.snapshot.pieces import local_part

_SAMPLE = 64  # Of each frozen tensor's values.


def is_peft(model: Any) -> bool:
    return "peft" in sys.modules and bool(getattr(model, "peft_config", None))


def saved_part(model: Any) -> list[torch.Tensor] | None:
    """The tensors that PEFT saves, and any other that training may change. None stands for all."""
    if not is_peft(model):
        return None
    adapters = tuple(f".{name}." for name in model.peft_config)
    named = model.named_parameters()
    own = [p for key, p in named if p.requires_grad or any(name in f"{key}." for name in adapters)]
    return [*own, *model.buffers()]


def settings(model: Any, is_first_call: bool) -> dict[str, object]:
    """An earlier training of the script may have made the base, and need not do so twice alike."""
    if is_first_call or not (saved := saved_part(model)):
        return {}
    checksum, ids = 0, set(map(id, saved))
    for parameter in model.parameters():
        if id(parameter) not in ids:
            values = local_part(parameter.data).flatten()[:_SAMPLE].contiguous()
            checksum = zlib.crc32(values.view(torch.uint8).cpu().numpy().data, checksum)
    return {"a base model of checksum": f"{checksum:08x}"}
