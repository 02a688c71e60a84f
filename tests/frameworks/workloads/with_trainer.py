import torch
import toy
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class Crash(TrainerCallback):
    def on_step_end(self, *args, **kwargs):
        toy.maybe_crash()


name = "distilbert/distilgpt2"
tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
texts = [tokenizer(f"The number after {n} is {n + 1}.")["input_ids"] for n in range(8)]
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=2,
    per_device_train_batch_size=2,
    save_strategy="no",
    report_to="none",
)
data = [{"input_ids": ids, "labels": ids} for ids in texts]
Trainer(model, arguments, train_dataset=data, callbacks=[Crash()]).train()
toy.report(model.transformer.h[-1].parameters())
torch.distributed.destroy_process_group()
