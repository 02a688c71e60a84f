"""Hugging Face's Trainer with snapshots in place of checkpoints, for DDP. Copy it into a project.

It saves whenever the Trainer would, so set save_steps=1. The methods that it overrides are the
Trainer's private ones, as of transformers 5.
"""

from __future__ import annotations

import dataclasses
import tempfile
from typing import Any

import torch
from transformers import Trainer, TrainerState

from nodelaunch import snapshot


class SnapshotTrainer(Trainer):  # type: ignore[misc]
    def train(self, **options: Any) -> Any:
        if not (saved := snapshot.load()):
            return super().train(**options)
        _, self._saved = saved
        with tempfile.TemporaryDirectory() as folder:  # the Trainer reads this part by itself
            TrainerState(**self._saved.pop("trainer")).save_to_json(f"{folder}/trainer_state.json")
            return super().train(resume_from_checkpoint=folder, **options)

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        scaler = self.accelerator.scaler
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.lr_scheduler.state_dict(),
            "scaler": scaler and scaler.state_dict(),
            "trainer": {
                f.name: getattr(self.state, f.name) for f in dataclasses.fields(self.state)
            },
            # The Trainer gives every rank one seed. With a seed for each, drop replicated=True.
            "random": torch.get_rng_state(),
            "gpu_random": torch.cuda.get_rng_state() if self.args.device.type == "cuda" else None,
        }
        snapshot.save(self.state.global_step, state, replicated=True)

    def _load_from_checkpoint(self, *_: Any) -> None:
        self.model.load_state_dict(self._saved.pop("model"))

    def _load_optimizer_and_scheduler(self, folder: str | None) -> None:
        if folder:
            self.optimizer.load_state_dict(self._saved.pop("optimizer"))
            self.lr_scheduler.load_state_dict(self._saved["scheduler"])

    def _load_scaler(self, folder: str | None) -> None:
        if folder and self._saved["scaler"]:
            self.accelerator.scaler.load_state_dict(self._saved["scaler"])

    def _load_rng_state(self, _: str | None) -> None:
        torch.set_rng_state(self._saved["random"])
        if self._saved["gpu_random"] is not None:
            torch.cuda.set_rng_state(self._saved["gpu_random"])
