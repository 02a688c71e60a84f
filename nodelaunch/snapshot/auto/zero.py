"""A DeepSpeed engine's checkpoint, saved and loaded by the engine, but with no bytes in files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from nodelaunch.snapshot.auto import ranks
from nodelaunch.snapshot.auto.replacing import Replacements
from nodelaunch.snapshot.auto.training import Parts, refuse

_TAG = "snapshot"
_OF_ONE_RANK = "zero_pp_rank_"  # In the name of a file that no other rank reads.


def check(engine: Any) -> None:
    """These keep state in further files, or in files that only some ranks share."""
    if engine.has_moe_layers or engine.mp_world_size > 1 or engine.pipeline_parallelism:
        refuse("it uses DeepSpeed's expert, tensor or pipeline parallelism")
    offloads = (engine.zero_offload_optimizer(), engine.zero_offload_param())
    if any(offload and offload.device == "nvme" for offload in offloads):
        refuse("DeepSpeed offloads its state to NVMe")


def dump(engine: Any, folder: str, exclude_frozen: bool) -> Parts:
    files: dict[str, Any] = {}
    with _keeping_in(files, engine):
        engine.save_checkpoint(
            folder, _TAG, save_latest=False, exclude_frozen_parameters=exclude_frozen
        )
    own = {name: state for name, state in files.items() if _OF_ONE_RANK in name}
    return {name: state for name, state in files.items() if name not in own}, own


def load(engine: Any, folder: str, files: dict[str, Any], is_strict: bool) -> None:
    """`files` has the common part and the rank's own."""
    os.makedirs(f"{folder}/{_TAG}", exist_ok=True)
    for name in {name for names in ranks.gather(list(files)) for name in names}:
        Path(folder, _TAG, name).touch()  # The engine looks for all ranks' files.
    with _keeping_in(files, engine):
        engine.load_checkpoint(folder, _TAG, load_module_strict=is_strict)


def _keeping_in(files: dict[str, Any], engine: Any) -> Replacements:
    from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

    class InMemory(TorchCheckpointEngine):  # type: ignore[misc]
        def save(self, state_dict: Any, path: str) -> None:
            files[os.path.basename(path)] = state_dict

        def load(self, path: str, map_location: object = None) -> Any:
            return files[os.path.basename(path)]

    patches = Replacements()
    patches.set(engine, "checkpoint_engine", InMemory())
    return patches
