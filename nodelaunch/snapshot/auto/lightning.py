"""Snapshots for Lightning's Trainer.

A snapshot holds the checkpoint that Lightning would write, and what that leaves out. It is taken
just before a batch is fetched, when all that follows from the batch before has been done.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from nodelaunch.snapshot.adapters import global_generators
from nodelaunch.snapshot.auto import ranks, training, zero
from nodelaunch.snapshot.auto.position import Position, is_plain
from nodelaunch.snapshot.auto.replacing import Replacements, wrapped
from nodelaunch.snapshot.auto.training import Parts, Resumable, Trainings, refuse

Method = Callable[..., Any]
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}


def install(module: Any) -> None:
    def fit(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # A Tuner calls fit() only to try some steps.
            is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
            if not is_tuning and (trainings := training.trainings()) and not trainings.is_training:
                stack.enter_context(trainings.call())
                _Call(module.pl, trainer, trainings, stack.enter_context(Replacements()))
            return original(trainer, *args, **kwargs)

    def call_hooks(original: Method, *args: Any, **kwargs: Any) -> Any:
        training.note_progress()
        return original(*args, **kwargs)

    module.Trainer.fit = wrapped(module.Trainer.fit, fit)
    module.call._call_callback_hooks = wrapped(module.call._call_callback_hooks, call_hooks)


def _kinds(value: object) -> set[str]:
    return {each.__name__ for each in type(value).__mro__}


class _Call:
    """One call of `fit`."""

    def __init__(self, pl: Any, trainer: Any, trainings: Trainings, patches: Replacements) -> None:
        self._pl, self._trainer, self._trainings, self._patches = pl, trainer, trainings, patches
        self._loop, strategy = trainer.fit_loop, _kinds(trainer.strategy)
        self._is_zero = "DeepSpeedStrategy" in strategy
        self._is_sharded = "ModelParallelStrategy" in strategy
        self._check(strategy)
        self._positions: dict[int, Position] = {}  # By the loader's place.
        self._tracking = patches.enter_context(Replacements())
        self._own: dict[str, Any] | None = None  # Of the snapshot, until the first batch.
        self._is_over = False
        patches.wrap(trainer._checkpoint_connector, "resume_start", self._resume_start)
        patches.wrap(self._loop, "_load_combined_loader_states", self._track_loaders)
        patches.wrap(self._loop, "run", self._run)
        patches.wrap(self._loop.epoch_loop, "advance", self._advance)
        patches.wrap(trainer, "save_checkpoint", self._save_own_checkpoint)
        patches.wrap(trainer._signal_connector, "_sigterm_notifier_fn", self._on_sigterm)

    def _check(self, strategy: set[str]) -> None:
        trainer = self._trainer
        training.check_version("Lightning", self._pl.__version__, "2.6", "3")
        is_known = self._is_sharded or strategy & {"DDPStrategy", "SingleDeviceStrategy"}
        if not is_known or trainer.strategy.root_device.type == "xla":
            known = "one device, DDP, DeepSpeed, or FSDP2 through ModelParallelStrategy"
            refuse(f"it uses {type(trainer.strategy).__name__}, and needs {known}")
        if "_MultiProcessingLauncher" in _kinds(trainer.strategy.launcher):
            refuse("its strategy starts processes of its own, as ddp_spawn does")
        if tuners := [name for each in trainer.callbacks for name in _kinds(each) & _TUNERS]:
            refuse(f"its {tuners[0]} would tune the resumed model again")

    def _settings(self) -> dict[str, object]:
        model = self._trainer.lightning_module
        rates = {name: vars(model).get(name) for name in ("lr", "learning_rate")}
        numbers = {k: v for k, v in {**rates, **model.hparams}.items() if isinstance(v, float)}
        count = sum(p.numel() for p in model.parameters() if not torch.nn.parameter.is_lazy(p))
        return {**numbers, "the model": type(model).__name__, "the parameter count": count}

    # Resuming

    def _resume_start(self, original: Method, path: Any = None, weights_only: Any = None) -> None:
        trainer, trainings = self._trainer, self._trainings
        if self._is_zero:
            zero.check(trainer.strategy.model)
        training.check_world(trainer.world_size)
        is_restricted = weights_only is not False and not self._is_zero
        found = trainings.find(self._settings(), not self._is_zero, is_restricted)
        objects = {"model": trainer.model, "optimizers": trainer.optimizers}
        trainings.hold(self._dump, **(objects if self._is_sharded else {}))
        if not found:
            original(path, weights_only)
        elif not (path and self._takes_own(found, path, lambda: original(path, weights_only))):
            original(None)
            self._unpack(*trainings.read())

    def _takes_own(self, found: Resumable, path: Any, load: Callable[[], object]) -> bool:
        """Only loading the script's checkpoint tells its step, so its age is looked at first."""
        written_at = os.path.getmtime(path) if os.path.exists(path) else float("inf")
        written_at = ranks.from_rank_0(written_at)
        if found.is_chosen or written_at <= found.saved_at:
            return False
        try:
            load()
            step = self._trainer._checkpoint_connector._loaded_checkpoint["global_step"]
        except Exception as error:  # Each strategy and each kind of damage has its own.
            self._trainings.warn(f"{path} cannot be loaded, and is passed over: {error!r:.200}")
            step = -1
        return self._trainings.prefers(path, min(ranks.gather(step)), written_at, found)

    def _unpack(self, common: dict[str, Any], own: dict[str, Any]) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        if self._is_zero:
            files = common.pop("deepspeed") | own.pop("deepspeed")
            with training.scratch_folder() as folder:
                zero.load(strategy.model, folder, files, not strategy.exclude_frozen_parameters)
            self._patches.skip(strategy, "load_model_state_dict")
        elif self._is_sharded:
            self._trainings.restore_objects()
        checkpoint = common["lightning"]
        checkpoint["loops"] = own.get("loops", checkpoint["loops"])  # with a loader's own state
        trainer._checkpoint_connector._loaded_checkpoint = checkpoint
        trainer.should_stop, self._is_over = common["should_stop"], common["is_over"]
        self._own = own
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before")

    def _track_loaders(self, original: Method) -> None:
        """Lightning calls this when it has new loaders, just before it iterates over them."""
        original()
        self._tracking.close()
        self._positions = {}
        for place, loader in enumerate(self._loop._combined_loader.flattened):
            if is_plain(loader):
                self._positions[place] = Position(loader, self._tracking)
            elif not hasattr(loader, "load_state_dict"):
                kind = type(loader).__name__
                refuse(f"its {kind} is no DataLoader, and has no state_dict() for its position")
            if self._own is not None and not self._is_over:
                self._resume_loader(place, loader, self._own)

    def _resume_loader(self, place: int, loader: Any, own: dict[str, Any]) -> None:
        # Lightning would set the epoch only after the workers have begun to load.
        fit_loop = importlib.import_module(f"{self._pl.__name__}.loops.fit_loop")
        fit_loop._set_sampler_epoch(loader, self._loop.epoch_progress.current.processed)
        if position := self._positions.get(place):
            position.skip = self._loop.epoch_loop.batch_progress.current.completed
            if saved := own.get("positions", {}).get(place):
                position.resume(saved)
                position.skip = max(saved["fetched"] - own["prefetched"], 0)

    def _finish_resuming(self, own: dict[str, Any]) -> None:
        trainer, loop = self._trainer, self._loop
        if not self._is_over:
            # Lightning's own guesses at what the last batch has left undone would all be wrong.
            for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
                each.on_iteration_done()
        for position in self._positions.values():
            position.settle()
        if not own:  # The snapshot is of another world.
            return
        # A script often sets these as an epoch starts, and that hook is not called again.
        trainer.accumulate_grad_batches = own["accumulate_grad_batches"]
        for name, parameter in trainer.lightning_module.named_parameters():
            parameter.requires_grad = name in own["trained"]
        for name, module in trainer.lightning_module.named_modules():
            module.training = name not in own["evaluating"]
        trainer._logger_connector._callback_metrics.update(own["callback_metrics"])
        for callback, step in zip(trainer.checkpoint_callbacks, own["checkpointed"], strict=False):
            callback._last_global_step_saved = step
        for loader, has_workers in zip(
            self._validation_loaders(), own["has_workers"], strict=False
        ):
            if has_workers:  # Their start draws a seed, and is long past.
                iter(loader)
        for generator in global_generators():
            if (state := own["generators"][generator.name]) is not None:
                generator.put(state)

    def _validation_loaders(self) -> list[Any]:
        combined = self._loop.epoch_loop.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _epoch_sums(self) -> dict[str, Any]:
        """Of self.log(..., on_epoch=True). A scheduler or a callback may go by them."""
        results = self._loop.epoch_loop._results.items()
        sums = {k: r for k, r in results if r.is_tensor and r.meta.on_epoch}
        return {
            k: r for k, r in sums.items() if r.meta.is_mean_reduction or r.meta.is_sum_reduction
        }

    # Training

    def _run(self, original: Method) -> None:
        trainer, trainings = self._trainer, self._trainings
        trainings.begin(trainer.global_step, is_resumed=self._own is not None)
        original()
        if self._own is not None:  # There was nothing left to train.
            self._finish_resuming(self._own)
            return
        self._is_over = True
        trainings.after_step(trainer.global_step, is_last=True)

    def _advance(self, original: Method, fetcher: Any) -> None:
        epoch_loop, own = self._loop.epoch_loop, self._own
        if own is not None:
            self._finish_resuming(own)
            self._own, self._is_over = None, False
        elif epoch_loop._accumulated_batches_reached() and not epoch_loop.restarting:
            self._trainings.after_step(self._trainer.global_step)
        original(fetcher)
        if own:  # Lightning makes each sum when it is first logged.
            for name, result in self._epoch_sums().items():
                for part, value in own["epoch_sums"].get(name, {}).items():
                    setattr(result, part, getattr(result, part) + value.to(result.device))

    def _save_own_checkpoint(self, original: Method, *args: Any, **kwargs: Any) -> None:
        with self._trainings.own_checkpoint():
            original(*args, **kwargs)

    def _on_sigterm(self, original: Method, *args: Any) -> None:
        if not self._trainings.should_defer_sigterm():
            original(*args)

    def _dump(self) -> Parts:
        trainer, strategy, model = (
            self._trainer,
            self._trainer.strategy,
            self._trainer.lightning_module,
        )
        with Replacements() as patches:
            if self._is_zero or self._is_sharded:  # Their own checkpoints keep these apart too.
                patches.set(strategy, "lightning_module_state_dict", dict)
                patches.set(strategy, "optimizer_state", lambda _: {})
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
        for owner in filter(None, (model, trainer.datamodule)):  # The script has made its own.
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_KEY, None)
            checkpoint.pop(owner.CHECKPOINT_HYPER_PARAMS_TYPE, None)
        common = {
            "lightning": checkpoint,
            "should_stop": trainer.should_stop,
            "is_over": self._is_over,
        }
        own = {
            "loops": checkpoint["loops"],
            "generators": {each.name: each.get() for each in global_generators()},
            "positions": {n: p.state(is_in_pass=True) for n, p in self._positions.items()},
            "prefetched": len(getattr(self._loop._data_fetcher, "batches", ())),
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "trained": {name for name, each in model.named_parameters() if each.requires_grad},
            "evaluating": {name for name, each in model.named_modules() if not each.training},
            "callback_metrics": dict(trainer._logger_connector._callback_metrics),
            "epoch_sums": {name: each.metric_state for name, each in self._epoch_sums().items()},
            "checkpointed": [
                getattr(c, "_last_global_step_saved", 0) for c in trainer.checkpoint_callbacks
            ],
            "has_workers": [
                bool(getattr(each, "_iterator", None)) for each in self._validation_loaders()
            ],
        }
        if self._is_zero:
            with training.scratch_folder() as folder:
                parts = zero.dump(strategy.model, folder, strategy.exclude_frozen_parameters)
                common["deepspeed"], own["deepspeed"] = parts
        return common, own
