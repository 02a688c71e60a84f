import deepspeed
import torch
import toy

model = toy.model()
engine, _, loader, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    training_data=toy.dataset(),
    config={
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4},
    },
)
for inputs, targets in loader:
    engine.backward(torch.nn.functional.mse_loss(engine(inputs), targets))
    engine.step()
    toy.maybe_crash()
toy.report(model.parameters())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
