"""Snapshots for the Trainer of transformers, and its subclasses.

The Trainer's own `_save_checkpoint` writes into a scratch folder, and it resumes from such a
folder. Only the weights and the optimizer go straight to memory, and are restored in place.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from nodelaunch.snapshot.adapters import Module
from nodelaunch.snapshot.auto import folders, peft, ranks, training, zero
from nodelaunch.snapshot.auto.position import Position, is_plain
from nodelaunch.snapshot.auto.replacing import Replacements, wrapped
from nodelaunch.snapshot.auto.training import Parts, Resumable, Trainings, refuse

Method = Callable[..., Any]
# A checkpoint lacks these, and so the first loss that is logged after it would differ.
_COUNTERS = (
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
)


def install(module: Any) -> None:
    def train(
        original: Method,
        trainer: Any,
        resume_from_checkpoint: Any = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        with contextlib.ExitStack() as stack:
            if (trainings := training.trainings()) and not trainings.is_training:
                stack.enter_context(trainings.call())
                call = _Call(module, trainer, trainings, stack.enter_context(Replacements()))
                resume_from_checkpoint = call.prepare(resume_from_checkpoint, trial)
            return original(trainer, resume_from_checkpoint, trial, *args, **kwargs)

    def call_event(original: Method, handler: Any, event: str, *args: Any, **kwargs: Any) -> Any:
        if event == "on_train_begin" and (known := training.trainings()) and not known.is_training:
            refuse("its Trainer has a train() of its own, which does not call that of transformers")
        training.note_progress()
        return original(handler, event, *args, **kwargs)

    module.Trainer.train = wrapped(module.Trainer.train, train)
    module.CallbackHandler.call_event = wrapped(module.CallbackHandler.call_event, call_event)


class _Call:
    """One call of `train`."""

    def __init__(
        self, module: Any, trainer: Any, trainings: Trainings, patches: Replacements
    ) -> None:
        self._module, self._trainer = module, trainer
        self._trainings, self._patches = trainings, patches
        self._resuming = patches.enter_context(Replacements())  # Until the first step.
        self._position: Position | None = None
        self._saved: Parts | None = None
        self._epoch, self._batches, self._is_in_epoch = -1, 0, False
        self._unlogged_loss: torch.Tensor | None = None  # Of the steps before the snapshot.

    def prepare(self, asked: Any, trial: Any) -> Any:
        """Returns the checkpoint that the Trainer is to resume from."""
        trainer, patches = self._trainer, self._patches
        self._check()
        is_plain_torch = not trainer.is_deepspeed_enabled
        found = self._trainings.find(self._settings(trial), is_plain_torch, is_plain_torch)
        handler = trainer.callback_handler
        patches.wrap(handler, "on_train_begin", self._on_train_begin)
        patches.wrap(handler, "on_epoch_begin", self._on_epoch_begin)
        patches.wrap(handler, "on_epoch_end", self._on_epoch_end)
        patches.wrap(trainer, "get_batch_samples", self._get_batch_samples)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._after_step)
        self._save_checkpoint = trainer._save_checkpoint
        patches.wrap(trainer, "_save_checkpoint", self._save_own_checkpoint)
        is_first = trainer.args.process_index == 0
        takes_snapshot, asked = ranks.from_rank_0(
            self._choose(asked, found) if is_first else (False, "")
        )
        return self._unpack() if takes_snapshot else asked

    def _check(self) -> None:
        trainer, module = self._trainer, self._module
        training.check_version("transformers", module.__version__, "4.57", "6")
        training.check_world(trainer.args.world_size)
        fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
        if trainer.is_fsdp_enabled and getattr(fsdp, "fsdp_version", 1) != 2:
            refuse("it uses FSDP1, and needs FSDP2")
        if trainer.args.device.type == "xla" or module.is_sagemaker_mp_enabled():
            refuse("it uses XLA or SageMaker's model parallelism")
        if trainer.args.auto_find_batch_size:
            refuse("auto_find_batch_size begins a training again, with other steps")
        if self._replaces("_inner_training_loop"):
            refuse(f"{type(trainer).__name__} has a training loop of its own")

    def _overrides(self, name: str) -> list[Method]:
        classes = type(self._trainer).__mro__
        subclasses = classes[: classes.index(self._module.Trainer)]
        return [inspect.unwrap(vars(each)[name]) for each in subclasses if name in vars(each)]

    def _replaces(self, name: str) -> bool:
        """Whether a subclass overrides the method, and does not call the one that it inherits."""
        return any(name not in method.__code__.co_names for method in self._overrides(name))

    def _settings(self, trial: Any) -> dict[str, object]:
        if trial is not None:  # The model and the arguments are still those of the last trial.
            return dict(getattr(trial, "params", trial))
        model, args = self._trainer.model, self._trainer.args
        return {
            "learning_rate": args.learning_rate,
            "weight_decay": args.weight_decay,
            "the model": type(model).__name__,
            "the parameter count": sum(parameter.numel() for parameter in model.parameters()),
        } | peft.settings(model, self._trainings.is_first_call)

    # Which checkpoint

    def _choose(self, asked: Any, found: Resumable | None) -> tuple[bool, Any]:
        """Whether to resume from the snapshot, and else from what."""
        if not asked or (found and found.is_chosen):
            return bool(found), asked
        output = Path(self._trainer.args.output_dir)
        own = folders.numbered(output)
        # A script that names one of its own checkpoints has most likely looked for the newest.
        place = (
            0
            if asked is True
            else next((n for n, p in enumerate(own) if p.resolve() == Path(asked).resolve()), None)
        )
        for folder in [Path(asked)] if place is None else own[place:]:
            if (step := folders.step_if_whole(folder)) is None:
                if folder.exists():
                    self._trainings.warn(f"{folder} is only partly written, and is passed over")
            elif not found or self._trainings.prefers(
                str(folder), step, (folder / folders.STATE).stat().st_mtime, found
            ):
                return False, str(folder)
            else:
                break
        return bool(found), asked

    # Resuming

    def _unpack(self) -> str:
        """Returns a folder with the snapshot's files."""
        trainer, resuming = self._trainer, self._resuming
        common, own = self._saved = self._trainings.read()
        folder = self._folder = resuming.enter_context(training.scratch_folder())
        folders.write_files(folder, common.pop("files") | own.pop("files", {}))
        resuming.skip(self._module, "deepspeed_load_checkpoint")
        if not self._needs_model_files():
            resuming.skip(self._module.Trainer, "_load_from_checkpoint")
        resuming.skip(self._module.Trainer, "_load_optimizer_and_scheduler")
        resuming.set(trainer.args, "eval_on_start", False)
        resuming.wrap(trainer, "set_initial_training_values", self._count_epochs)
        if self._module.has_length(trainer.train_dataset):  # Then to skip a batch costs nothing.
            resuming.set(trainer.args, "ignore_data_skip", False)
        return folder

    def _needs_model_files(self) -> bool:
        """Whether a subclass may read back what it, or the Trainer, writes with the weights."""
        reads = any(
            map(self._overrides, ("_load_from_checkpoint", "_load_optimizer_and_scheduler"))
        )
        return reads and any(map(self._overrides, ("_load_from_checkpoint", "save_model", "_save")))

    def _count_epochs(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """A Trainer that resumes at its last step would otherwise train one more."""
        assert self._saved
        epochs, *rest, max_steps = original(*args, **kwargs)
        common = self._saved[0]
        is_over = common["is_stopped"] or common["step"] >= max_steps
        return 0 if is_over else epochs, *rest, max_steps

    def _on_train_begin(self, original: Method, args: Any, state: Any, control: Any) -> Any:
        trainer, trainings = self._trainer, self._trainings
        self._loader = trainer.callback_handler.train_dataloader
        inner = getattr(self._loader, "base_dataloader", self._loader)
        # Rank 0 of a dispatcher loads the batches of all ranks.
        self._is_dispatched = type(self._loader).__name__ == "DataLoaderDispatcher"
        if is_plain(inner):
            self._position = Position(
                inner, self._patches, args.world_size if self._is_dispatched else 1
            )
        if trainer.is_deepspeed_enabled:
            zero.check(trainer.model_wrapped)
        trainings.hold(self._dump, **self._objects())
        if self._saved:
            self._restore_weights(*self._saved)
        trainings.begin(state.global_step, is_resumed=bool(self._saved))
        control = original(args, state, control)
        if self._saved:
            self._restore_progress(*self._saved)
        return control

    def _objects(self) -> dict[str, object]:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            return {"scheduler": trainer.lr_scheduler}
        model = Module("model", trainer.model_wrapped, peft.saved_part(trainer.model))
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        return {"model": model, "optimizer": optimizer, "scheduler": trainer.lr_scheduler}

    def _restore_weights(self, common: dict[str, Any], own: dict[str, Any]) -> None:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            files = common.pop("deepspeed") | own.pop("deepspeed")
            zero.load(trainer.model_wrapped, self._folder, files, not peft.is_peft(trainer.model))
        self._trainings.restore_objects()

    def _restore_progress(self, common: dict[str, Any], own: dict[str, Any]) -> None:
        trainer, resuming = self._trainer, self._resuming
        vars(trainer).update(own.get("counters", {}))
        self._unlogged_loss = own.get("loss")
        # The Trainer's own way would replace the callbacks, which the script may hold on to.
        states = {
            name: s if isinstance(s, list) else [s]
            for name, s in copy.deepcopy(trainer.state.stateful_callbacks).items()
        }
        for callback in trainer.callback_handler.callbacks:
            if saved := states.get(type(callback).__name__):
                vars(callback).update(saved.pop(0).get("attributes", {}))
        for name in own.get("eval_workers", ()):  # Their start draws a seed, and is long past.
            iter(trainer.get_eval_dataloader(None if name == "eval" else name).base_dataloader)
        trainer._load_rng_state(self._folder)
        self._load_generators = trainer._load_rng_state
        resuming.skip(trainer, "_load_rng_state")
        if self._position:
            self._position.resume(own.get("position", {}))
            resuming.set(self._module, "skip_first_batches", self._skip_batches)
        if not self._module.has_length(self._loader):
            self._resume_stream(common["epoch"])

    def _resume_stream(self, epoch: int) -> None:
        """With no length to go by, the Trainer takes all steps so far for part of epoch 0."""
        self._epoch, loader = epoch - 1, self._loader
        if hasattr(loader, "set_epoch"):
            self._patches.wrap(loader, "set_epoch", lambda set_epoch, _: set_epoch(self._epoch))

    def _skip_batches(self, loader: Any, count: int) -> Any:
        assert self._saved and self._position
        self._batches = count if self._module.has_length(loader) else self._saved[0]["batches"]
        if self._is_dispatched:
            self._resuming.set(loader, "skip_batches", self._batches)
        else:
            self._position.skip = self._batches
        return loader

    def _finish_resuming(self) -> None:
        """The first batches have been fetched."""
        assert self._saved
        has_set_generators = self._position and self._position.settle()
        if self._saved[0]["batches"] and not has_set_generators:
            self._load_generators(self._folder)
        self._saved = None
        self._resuming.close()
        # Before transformers 5, this is still to be called, with a folder that has gone.
        self._patches.skip(self._trainer, "_load_rng_state")

    # Training

    def _on_epoch_begin(self, original: Method, *args: Any) -> Any:
        self._epoch, self._batches, self._is_in_epoch = self._epoch + 1, 0, True
        return original(*args)

    def _on_epoch_end(self, original: Method, *args: Any) -> Any:
        self._batches, self._is_in_epoch = 0, False
        return original(*args)

    def _get_batch_samples(self, original: Method, *args: Any) -> Any:
        batches, count = original(*args)
        self._batches += len(batches)
        if self._saved:
            self._finish_resuming()
        return batches, count

    def _after_step(self, original: Method, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        """The Trainer logs, evaluates and saves here, after each step and after each epoch."""
        if self._unlogged_loss is not None:
            loss += self._unlogged_loss.to(loss.device)
        self._unlogged_loss, self._loss = None, loss
        original(loss, *args, **kwargs)
        control, step = self._trainer.control, self._trainer.state.global_step
        if not self._is_in_epoch:
            if control.should_training_stop or self._module.has_length(self._loader):
                self._trainings.after_step(step, is_last=control.should_training_stop)
        # A Trainer that resumed from an epoch's last step would leave out what follows the epoch.
        elif not (
            control.should_training_stop or control.should_epoch_stop or self._is_at_last_batch()
        ):
            self._trainings.after_step(step)

    def _is_at_last_batch(self) -> bool:
        return bool(self._module.has_length(self._loader) and self._batches >= len(self._loader))

    def _save_own_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> None:
        with self._trainings.own_checkpoint():
            original(*args, **kwargs)

    def _dump(self) -> Parts:
        trainer, state = self._trainer, self._trainer.state
        is_stopped = trainer.control.should_training_stop and state.global_step < state.max_steps
        common = {"step": state.global_step, "is_stopped": is_stopped}
        common |= {"epoch": self._epoch, "batches": self._batches}
        own = {
            "counters": {name: vars(trainer)[name] for name in _COUNTERS if name in vars(trainer)},
            "loss": self._loss,
            "position": self._position.state(self._is_in_epoch) if self._position else {},
            "eval_workers": list(vars(trainer).get("_eval_dataloaders", ())),
        }
        with training.scratch_folder() as output:
            files = self._run_save_checkpoint(output)
            if trainer.is_deepspeed_enabled:
                parts = zero.dump(trainer.model_wrapped, output, peft.is_peft(trainer.model))
                common["deepspeed"], own["deepspeed"] = parts
        (common if trainer.args.process_index == 0 else own)["files"] = files
        return common, own

    def _run_save_checkpoint(self, output: str) -> folders.Files:
        trainer, state, base = self._trainer, self._trainer.state, self._module.Trainer
        os.mkdir(folder := f"{output}/checkpoint-{state.global_step}")
        with Replacements() as patches:
            patches.set(trainer, "_get_output_dir", lambda trial: output)
            patches.set(trainer.args, "output_dir", output)
            patches.set(trainer.args, "push_to_hub", False)
            patches.set(trainer.args, "save_only_model", False)
            # Where callbacks share a class, each save appends their states to the earlier ones.
            fresh: Any = {
                name: [] if isinstance(s, list) else s
                for name, s in state.stateful_callbacks.items()
            }
            patches.set(state, "stateful_callbacks", fresh)
            patches.skip(trainer, "create_model_card", "store_flos")
            if not self._replaces("_load_optimizer_and_scheduler"):
                patches.skip(base, "_save_optimizer_and_scheduler")
            if not self._needs_model_files():
                patches.skip(trainer, "save_model")
            self._save_checkpoint(trainer.model_wrapped, None)
        return folders.read_files(folder)
