"""Trains a GPT-2 with Hugging Face's Trainer and `datasets`, on Python's own reference manual.

It downloads nothing, knows nothing of nodelaunch, and resumes from its own checkpoints. Each rank
prints its pid with each step.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import shutil
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

CONTEXT = 64
SIZES = {
    "small": {"n_layer": 4, "n_embd": 128, "n_head": 4, "vocab_size": 256},
    "medium": {"n_layer": 24, "n_embd": 1024, "n_head": 16},
}


class Progress(TrainerCallback):  # type: ignore[misc]
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        print(f"rank {args.process_index} pid {os.getpid()} step {state.global_step}", flush=True)


class Whole(TrainerCallback):  # type: ignore[misc]
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A kill can cut a checkpoint short, so only one that every rank has finished counts.
        torch.distributed.barrier()
        if args.process_index == 0:
            Path(args.output_dir, f"checkpoint-{state.global_step}", "whole").touch()
            for old in checkpoints(Path(args.output_dir))[:-2]:
                shutil.rmtree(old)


def checkpoints(folder: Path) -> list[Path]:
    whole = (mark.parent for mark in folder.glob("checkpoint-*/whole"))
    return sorted(whole, key=lambda path: int(path.name.partition("-")[2]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--output", type=Path, default=Path("checkpoints"))
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    args = parser.parse_args()

    text = list(" ".join(topics[name] for name in sorted(topics)).encode())
    rows = [text[start : start + CONTEXT] for start in range(0, 1024 * CONTEXT, CONTEXT)]
    data = Dataset.from_dict({"input_ids": rows, "labels": rows})
    set_seed(0)
    config = GPT2Config(**SIZES[args.size], bos_token_id=0, eos_token_id=0)
    model = AutoModelForCausalLM.from_config(config)
    has_gpu = torch.cuda.is_available()
    settings = TrainingArguments(
        str(args.output),
        use_cpu=not has_gpu,
        ddp_backend="nccl" if has_gpu else "gloo",
        ddp_find_unused_parameters=False,
        max_steps=args.steps,
        save_steps=args.every,
        per_device_train_batch_size=4,
        torch_compile=args.compile,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(model, settings, train_dataset=data, callbacks=[Progress(), Whole()])
    saved = checkpoints(args.output)
    trainer.train(resume_from_checkpoint=str(saved[-1]) if saved else None)
    if settings.process_index == 0:
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
        print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
