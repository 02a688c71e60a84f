import torch
import toy
from accelerate import Accelerator

accelerator, model = Accelerator(cpu=True), toy.model()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(toy.dataset(), 8)
)
for inputs, targets in loader:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
    optimizer.step()
    toy.maybe_crash()
toy.report(model.parameters())
accelerator.wait_for_everyone()
model, optimizer = accelerator.free_memory(model, optimizer)  # or gloo's threads can abort the exit
accelerator.end_training()
