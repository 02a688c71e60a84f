import hashlib
import os
import time

import lightning
import torch
import toy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toy.model()

    def training_step(self, batch):
        print(f"rank {self.global_rank} pid {os.getpid()} step {self.global_step}", flush=True)
        time.sleep(float(os.environ["STEP_SECONDS"]))
        return torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


module, last = Regression(), "checkpoints/last.ckpt"
saving = lightning.pytorch.callbacks.ModelCheckpoint(
    "checkpoints", "last", enable_version_counter=False
)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=2,
    max_epochs=100,
    logger=False,
    enable_progress_bar=False,
    callbacks=[saving],
)
loader = torch.utils.data.DataLoader(toy.dataset(), 8)
trainer.fit(module, loader, ckpt_path=last if os.path.exists(last) else None)
weights = b"".join(p.detach().numpy().tobytes() for p in module.parameters())
trainer.print(f"weights {hashlib.sha256(weights).hexdigest()[:16]}")
torch.distributed.destroy_process_group()
