"""Importing this gives Hugging Face's and Lightning's Trainer snapshots, as --auto_snapshot does.

It may come before or after their own imports. Outside nodelaunch they train as they always do.
"""

from types import ModuleType

from nodelaunch.worker.patching import TRAINER_MODULES, when_imported


def _adapt(module: ModuleType) -> None:
    from nodelaunch.snapshot.auto import huggingface, lightning  # These import torch.

    (huggingface if module.__name__.startswith("transformers") else lightning).install(module)


when_imported(dict.fromkeys(TRAINER_MODULES, _adapt))
