"""The libraries that a standby may import, and how installed code is told from the user's."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec

# A standby's import happens early, twice, and beside a live rank. tests/cuda
# checks that each of these is indifferent to that. docs/restarts.md lists them too.
WITH_TORCH = frozenset(
    {
        *("torch", "torchvision", "torchmetrics", "torchao", "bitsandbytes", "deepspeed"),
        *("transformers", "accelerate", "peft", "trl", "lightning", "pytorch_lightning"),
    }
)
KNOWN = WITH_TORCH | {"numpy", "scipy", "pandas", "triton", "datasets", "huggingface_hub"}

_SITES = ("/site-packages/", "/dist-packages/")
_STANDARD = os.path.dirname(os.__file__) + "/"


def is_known(module: object) -> bool:
    return str(module).partition(".")[0] in KNOWN


def is_installed(file: str) -> bool:
    """A link out of site-packages is an editable install. Nix and Spack link to another."""
    if not any(site in file for site in _SITES):
        return file.startswith(_STANDARD) or "/lib-dynload/" in file
    return any(site in os.path.realpath(file) for site in _SITES)


def is_native(spec: ModuleSpec) -> bool:
    """Whether it may read variables where we cannot see it. Python's own extensions read none."""
    return (spec.origin or "").endswith(".so") and "/lib-dynload/" not in (spec.origin or "")
