"""A Hugging Face checkpoint as a folder: its files, and whether they are all there."""

from __future__ import annotations

import json
import zipfile
from pathlib import Path

import torch

STATE = "trainer_state.json"
_LARGE = 1 << 20
Files = dict[str, bytes | torch.Tensor]


def read_files(folder: str) -> Files:
    """A large one becomes a tensor, which a snapshot copies once and does not pickle."""
    files: Files = {}
    for path in sorted(filter(Path.is_file, Path(folder).rglob("*"))):
        name, size = str(path.relative_to(folder)), path.stat().st_size
        is_large = size > _LARGE
        files[name] = (
            torch.from_file(str(path), size=size, dtype=torch.uint8)
            if is_large
            else path.read_bytes()
        )
    return files


def write_files(folder: str, files: Files) -> None:
    for name, data in files.items():
        if not (path := Path(folder, name).resolve()).is_relative_to(Path(folder).resolve()):
            raise ValueError(f"the snapshot has a file outside its checkpoint: {name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.numpy().data)


def numbered(output: Path) -> list[Path]:
    """The Trainer's checkpoints in that folder, newest first."""
    found = [path for path in output.glob("checkpoint-*") if path.name[11:].isdecimal()]
    return sorted(found, key=lambda path: -int(path.name[11:]))


def step_if_whole(folder: Path) -> int | None:
    """Rank 0 writes the Trainer's state last. But the other ranks may be behind it, and a step that
    is done again is written over the files that it had.
    """
    try:
        step = int(json.loads((folder / STATE).read_bytes())["global_step"])
        for path in folder.rglob("*"):
            _check_file(path)
    except Exception:  # safetensors has an error of its own.
        return None
    generators = [path.stem.rpartition("_")[2] for path in folder.glob("rng_state_*.pth")]
    lacks_a_rank = len(generators) == 1 or {*generators} != {*map(str, range(len(generators)))}
    return None if lacks_a_rank else step


def _check_file(path: Path) -> None:
    if path.suffix == ".safetensors":
        from safetensors import safe_open

        safe_open(path, "pt")
    elif path.suffix in (".pt", ".pth", ".bin"):
        with path.open("rb") as file:
            if b"PK".startswith(file.read(2)):  # torch.save's older format is no zip file.
                zipfile.ZipFile(file).close()
