import hashlib
import os
import time

import deepspeed
import torch
import toy

model, (inputs, targets) = toy.model(), toy.dataset().tensors
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4},
    },
)
if os.path.exists("checkpoints/latest"):
    engine.load_checkpoint("checkpoints")
rank = engine.global_rank
for step in range(engine.global_steps, 400):
    print(f"rank {rank} pid {os.getpid()} step {step}", flush=True)
    time.sleep(float(os.environ["STEP_SECONDS"]))
    batch = slice(start := (2 * step + rank) % 8 * 8, start + 8)
    engine.backward(torch.nn.functional.mse_loss(engine(inputs[batch]), targets[batch]))
    engine.step()
    if step % 20 == 19:
        engine.save_checkpoint("checkpoints")
if rank == 0:
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
