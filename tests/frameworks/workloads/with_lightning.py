import argparse

import lightning
import torch
import toy


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toy.model()

    def training_step(self, batch):
        toy.maybe_crash()
        return torch.nn.functional.mse_loss(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


parser = argparse.ArgumentParser()
parser.add_argument("--nodes", type=int, default=1)
nodes, module = parser.parse_args().nodes, Regression()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", devices=2 // nodes, num_nodes=nodes, max_epochs=1, **quiet
)
trainer.fit(module, torch.utils.data.DataLoader(toy.dataset(), 8))
toy.report(module.parameters())
torch.distributed.destroy_process_group()
