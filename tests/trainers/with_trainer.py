"""A script for Hugging Face's Trainer that knows nothing of nodelaunch. Words select a variant."""

import json
import os
from pathlib import Path

import accelerate
import randomdata as data
import torch
import transformers
from randomdata import OPTIONS, SIZE, WORKERS


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = data.network()

    def forward(self, x, labels):
        y = self.network(x.to(self.network[0].weight.dtype)).float()
        return {"loss": (y - labels).square().mean()}


class Steps(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    def __init__(self, first=0):
        self.first, self.seen = first, 0

    def on_step_begin(self, args, state, control, **_):
        self.seen += 1
        data.train_step(self.first + state.global_step + 1)

    def on_prediction_step(self, *_, **__):
        data.dawdle()

    def on_step_end(self, args, state, control, model, **_):
        data.spoil(state.global_step, model)

    def state(self):
        return {"args": {}, "attributes": {"seen": self.seen}}


class WithAverage(transformers.Trainer):
    """Keeps state of its own in a checkpoint's folder."""

    average = 0.0

    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        self.average = self.average / 2 + self.model.network[0].weight.sum().item()
        return loss

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            Path(output_dir, "average").write_text(repr(self.average))

    def _load_from_checkpoint(self, folder, model=None):
        super()._load_from_checkpoint(folder, model)
        self.average = float(Path(folder, "average").read_text())


class SlowToSave(transformers.Trainer):
    def save_model(self, *args, **kwargs):
        data.dawdle(times=2)
        super().save_model(*args, **kwargs)


class OwnLoop(transformers.Trainer):
    def _inner_training_loop(self, **_):
        print("trains in its own way")


class OwnTrain(transformers.Trainer):
    def train(self, **_):
        self.callback_handler.on_train_begin(self.args, self.state, self.control)
        print("trains in its own way")


def train(model, output, first=0):
    accumulation = int(OPTIONS.get("accumulation", 1))
    zero = {
        "zero_optimization": {"stage": int(OPTIONS.get("zero", 0))},
        "zero_allow_untested_optimizer": True,
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    fsdp = {"version": 2, "fsdp_version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    args = transformers.TrainingArguments(
        output,
        use_cpu="zero" not in OPTIONS,
        ddp_backend="gloo" if SIZE > 1 else None,
        ddp_find_unused_parameters=False,
        deepspeed=zero if "zero" in OPTIONS else None,
        max_steps=int(OPTIONS.get("steps", 9)),
        learning_rate=float(OPTIONS.get("rate", 0.05)),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=accumulation,
        dataloader_num_workers=WORKERS,
        dataloader_persistent_workers="persistent" in OPTIONS,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
        label_names=["labels"],
        per_device_eval_batch_size=12 // SIZE,
        logging_steps=3,
        eval_strategy="epoch",
        save_steps=int(OPTIONS.get("save_steps", 3)),
        save_total_limit=2,
        disable_tqdm=True,
        report_to="none",
        **({"fsdp": "full_shard", "fsdp_config": fsdp} if "fsdp" in OPTIONS else {}),
    )
    if "fsdp" in OPTIONS:  # Accelerate uses FSDP only where it finds GPUs.
        args.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
    # Four steps an epoch. With accumulation, the last has fewer batches.
    count = 2 * SIZE * (3 * accumulation + 1)
    samples = (data.Stream if "stream" in OPTIONS else data.Samples)(count)
    kind, steps = globals().get(OPTIONS.get("class"), transformers.Trainer), Steps(first)
    trainer = kind(model, args, None, samples, data.validation_samples(24), callbacks=[steps])
    has_checkpoint = "resume" in OPTIONS and any(Path(output).glob("checkpoint-*"))
    result = trainer.train(resume_from_checkpoint=has_checkpoint)
    trainer.accelerator.wait_for_everyone()
    history = trainer.state.log_history
    losses = [(e["step"], round(e.get("loss", e.get("eval_loss", 0)), 3)) for e in history]
    data.show("losses", json.dumps(losses), round(result.training_loss, 3))
    data.show("callback", steps.seen, getattr(trainer, "average", ""))
    data.show("checkpoints", *sorted(os.listdir(output)))
    data.show_weights(map(data.own_part, model.parameters()))


if "zero" in OPTIONS:  # Accelerate gives DeepSpeed several ranks only where it finds GPUs.
    backend = "gloo", accelerate.DistributedType.MULTI_CPU
    accelerate.PartialState._prepare_backend = lambda *_: backend
data.seed()
model = Model()
if "stages" in OPTIONS:
    train(model, "first")
if "lora" in OPTIONS:
    import peft

    config = peft.LoraConfig(r=2, target_modules=["network.0"], lora_dropout=0.2)
    model = peft.get_peft_model(model, config)
train(model, "output", first=100 if "stages" in OPTIONS else 0)
