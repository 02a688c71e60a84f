"""Fine-tunes SmolLM2-135M with TRL and LoRA. It knows nothing of nodelaunch."""

import sys
from pathlib import Path

import transformers
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

transformers.set_seed(0)
lines = Path(sys.argv[1]).read_text().splitlines()[:50]
config = SFTConfig(
    "output",
    use_cpu=True,
    bf16=False,
    ddp_backend="gloo",
    ddp_find_unused_parameters=False,
    gradient_checkpointing=False,
    max_length=8,
    max_steps=60,
    per_device_train_batch_size=1,
    learning_rate=1e-3,
    logging_steps=1,
    save_steps=20,
    disable_tqdm=True,
    report_to="none",
)
trainer = SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M",
    config,
    train_dataset=Dataset.from_dict({"text": lines}),
    peft_config=LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
