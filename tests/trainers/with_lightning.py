"""A script for Lightning that knows nothing of nodelaunch. Words select a variant."""

import importlib
import logging
import os
import warnings

import randomdata as data
import torch
from randomdata import OPTIONS, SIZE, WORKERS

pl = importlib.import_module(OPTIONS.get("package", "lightning.pytorch"))
logging.getLogger(pl.__name__).setLevel(logging.WARNING)
warnings.filterwarnings("ignore", ".*(workers|sync_dist|exists and is not empty)")


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.first, self.history = data.network(), 0, []
        self.lr = float(OPTIONS.get("rate", 0.05))

    def configure_model(self):
        if "fsdp" in OPTIONS and not hasattr(self.network, "reshard"):
            torch.distributed.fsdp.fully_shard(self.network, mesh=self.device_mesh["data_parallel"])

    def loss(self, batch):
        return (self.network(batch["x"]) - batch["labels"]).square().mean()

    def training_step(self, batch):
        if self.trainer.fit_loop.epoch_loop._accumulated_batches_reached():
            data.train_step(self.first + self.global_step + 1)
        self.log("loss", loss := self.loss(batch), on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        data.dawdle()
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_batch_end(self, *_):
        data.spoil(self.global_step, self)

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.history.append([metrics[name].item() for name in ("loss_epoch", "val_loss")])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = checkpoint["history"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.lr)
        # It halves the rate after each epoch, so one step too many or too few would show.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


def loader(samples, **options):
    kind = torch.utils.data.DataLoader
    if "stateful" in OPTIONS:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    if "generator" in OPTIONS and options:
        options["generator"] = torch.Generator().manual_seed(1)
    persistent = "persistent" in OPTIONS
    return kind(samples, 2, num_workers=WORKERS, persistent_workers=persistent, **options)


class ZeroOnCpus(pl.strategies.DeepSpeedStrategy):
    """Leaves out the two checks by which DeepSpeedStrategy insists on GPUs."""

    root_device = torch.device("cpu", 0)  # DeepSpeed is given its index.

    def setup_environment(self):
        pl.strategies.DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def strategy():
    if "zero" in OPTIONS:
        return ZeroOnCpus(stage=int(OPTIONS["zero"]), process_group_backend="gloo")
    if "fsdp" in OPTIONS:
        return pl.strategies.ModelParallelStrategy(SIZE, 1, process_group_backend="gloo")
    return OPTIONS.get("strategy", "ddp" if SIZE > 1 else "auto")


def train(model, output):
    accumulation = int(OPTIONS.get("accumulation", 1))
    saving = pl.callbacks.ModelCheckpoint(output, every_n_train_steps=3, save_last=True)
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy=strategy(),
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        max_steps=int(OPTIONS.get("steps", 9)),
        accumulate_grad_batches=accumulation,
        val_check_interval=2 * accumulation,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[saving],
    )
    count = 2 * 4 * accumulation  # Four steps an epoch.
    if "stream" in OPTIONS:
        samples = loader(data.Stream(count))
    else:
        samples = loader(data.Samples(count * SIZE), shuffle=True)
    last = f"{output}/last.ckpt"
    path = last if "resume" in OPTIONS and os.path.exists(last) else None
    trainer.fit(model, samples, loader(data.validation_samples(4)), ckpt_path=path)
    data.show("losses", model.history, trainer.optimizers[0].param_groups[0]["lr"])
    data.show("checkpoints", *sorted(os.listdir(output)))
    data.show_weights(map(data.own_part, model.parameters()))


data.seed()
model = Model()
if "stages" in OPTIONS:
    train(model, "first")
    model.first = 100
train(model, "output")
