"""Modules as people write them for Lightning, and Lightning's own Trainer as the oracle."""

import copy
import logging
import os
import signal
import warnings
from pathlib import Path

import lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset


def points(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))


def network():
    """The same weights whoever has seeded."""
    with torch.random.fork_rng([]):
        torch.manual_seed(5)
        return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


class Points(lightning.LightningDataModule):
    def __init__(self, size: int = 28):
        super().__init__()
        self.size = size

    def setup(self, stage):
        if stage == "fit":
            self.train_set, self.val_set = points(self.size, 0), points(13, 1)
        if stage == "test":
            self.test_set = points(7, 2)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=8)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=6)

    def test_dataloader(self):
        return DataLoader(self.test_set, batch_size=6)


class Plain(lightning.LightningModule):
    def __init__(self, lr: float = 0.3):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(points(28, 0), batch_size=8)

    def val_dataloader(self):
        return DataLoader(points(13, 1), batch_size=6)


class Annealer:
    def __init__(self):
        self.factor = 1.0


class Busy(lightning.LightningModule):
    """Each hook leaves its mark on the weights."""

    def __init__(self, lr: float = 0.3, kills_at: int | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.scale = nn.Parameter(torch.ones(3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.annealer, self.smoothing, self.best = Annealer(), 0.0, 9.0

    def setup(self, stage):
        self.net = network()
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def on_fit_start(self):
        with torch.no_grad():
            self.scale.mul_(1.5)

    def on_train_start(self):
        self.shift = torch.full([3], 0.01 * self.trainer.num_training_batches, device=self.device)

    def on_train_epoch_start(self):
        self.smoothing += 0.05
        self.net[0].requires_grad_(self.current_epoch != 1)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0], "y": batch[1]}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        batch["x"] *= 1.25
        return batch

    def on_train_batch_start(self, batch, batch_idx):
        self.emphasis = 1 + 0.1 * batch_idx

    def forward(self, x):
        return self.net(x) * self.scale + self.shift.cumsum(0)

    def training_step(self, batch, batch_idx):
        if self.global_step == self.hparams.kills_at and self.global_rank == 1 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        logits = self(batch["x"])
        loss = F.cross_entropy(logits, batch["y"], label_smoothing=self.smoothing)
        loss = loss + 0.1 * min(self.best, 1) * F.mse_loss(logits, self.average(batch["x"]))
        self.log_dict({"train_loss": loss, "place": float(batch_idx)}, on_step=False, on_epoch=True)
        return {"loss": loss * self.emphasis * self.annealer.factor * (1 + 0.01 * self.global_step), "extra": 1}

    def on_before_optimizer_step(self, optimizer):
        self.scale.grad.mul_(3)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        with torch.no_grad():
            for average, weight in zip(self.average.parameters(), self.net.parameters(), strict=True):
                average.lerp_(weight, 0.1 * outputs["extra"] + 0.01 * self.global_step)

    def validation_step(self, batch, batch_idx):
        logits = self(batch["x"])
        self.accuracy(logits, batch["y"])
        self.f1.update(logits, batch["y"])
        self.log("val_loss", F.cross_entropy(logits, batch["y"]))
        self.log("val_acc", self.accuracy)
        self.log("count", float(len(logits)), reduce_fx="sum")
        self.log("largest", logits.max(), reduce_fx="max")

    def on_validation_epoch_end(self):
        self.best = min(self.best, self.trainer.callback_metrics["val_loss"].item())
        self.log("val_f1", self.f1.compute())
        self.f1.reset()

    def on_train_epoch_end(self):
        self.annealer.factor *= 0.9 - 0.01 * self.current_epoch

    def on_train_end(self):
        with torch.no_grad():
            self.scale.add_(0.1 * self.current_epoch)

    def test_step(self, batch, batch_idx):
        self.log("test_loss", F.cross_entropy(self(batch["x"]), batch["y"]))

    def configure_optimizers(self):
        trained = [self.scale, *self.net.parameters()]
        optimizer = torch.optim.SGD(trained, self.hparams.lr, momentum=0.9, weight_decay=0.01)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.3)
        return [optimizer], [
            lr_scheduler.StepLR(optimizer, 1, 0.8),
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step", "frequency": 3},
            {"scheduler": plateau, "monitor": "train_loss"},
        ]


def variant(base=Plain, **members):
    return type(base.__name__, (base,), members)


def by_lightning(module, datamodule=None, *, package=lightning, **settings):
    """The trained module's weights, the last of each logged value, and the Trainer."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = package.Trainer(
            accelerator="cpu", enable_model_summary=False, num_sanity_val_steps=0, **quiet, **settings
        )
        trainer.fit(module, datamodule=datamodule)
    return module.state_dict(), {name: each.item() for name, each in trainer.callback_metrics.items()}, trainer


class KilledInValidation(Busy):
    """With no hook before its passes, so that a survivor can hand on any iteration."""

    on_train_batch_start = lightning.LightningModule.on_train_batch_start
    emphasis = 1.0

    def validation_step(self, batch, batch_idx):
        if self.current_epoch == 1 and self.global_rank == 1 and not Path("killed").exists():
            Path("killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        super().validation_step(batch, batch_idx)
