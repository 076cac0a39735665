"""Train a small network on scikit-learn's digits twice: bare, where it dies, and with NanWatch(), where it does not.

The fault is a common one. Each image is standardised by its own spread, and 2% of the training scans are blank.
"""

import logging
import sys
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy

from lightning_nanwatch import NanWatch

BLANK = list(range(17, 1440, 50))


class Standardize(nn.Module):
    def forward(self, images):
        centred = images - images.mean(1, keepdim=True)
        return centred / centred.std(1, keepdim=True)


class Digits(pl.LightningModule):
    def __init__(self, width: int = 128, lr: float = 2e-3):
        super().__init__()
        self.lr = lr
        self.standardize = Standardize()
        self.hidden = nn.Sequential(
            nn.Linear(64, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.head = nn.Linear(width, 10)
        self.accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images):
        return self.head(self.hidden(self.standardize(images)))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.accuracy.update(self(images).argmax(1), labels)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


class DigitsData(pl.LightningDataModule):
    """1,440 scans to train on and 357 held out. ``blank`` wipes one in fifty of the former."""

    def __init__(self, blank: bool = True):
        super().__init__()
        digits = load_digits()
        order = torch.randperm(len(digits.data), generator=torch.Generator().manual_seed(0))
        self.images, self.labels = torch.tensor(digits.data).float()[order], torch.tensor(digits.target)[order]
        if blank:
            self.images[BLANK] = 0

    def train_dataloader(self):
        return DataLoader(TensorDataset(self.images[:1440], self.labels[:1440]), batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(self.images[1440:], self.labels[1440:]), batch_size=128)


def train(name, callbacks, *, blank=True, folder="runs", **options):
    """Returns the last epoch's training loss and the held-out accuracy."""
    torch.manual_seed(0)
    trainer = pl.Trainer(
        callbacks=callbacks,
        accelerator="cpu",
        max_epochs=12,
        log_every_n_steps=10,
        logger=TensorBoardLogger(folder, name, default_hp_metric=False),
        enable_checkpointing=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(Digits(), datamodule=DigitsData(blank))
    return trainer.callback_metrics["train_loss_epoch"].item(), trainer.callback_metrics["val_accuracy"].item()


def main():
    warnings.filterwarnings("ignore", ".*(does not have many workers|LeafSpec).*")
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    results = {}
    for name, callbacks in {"bare": [], "nanwatch": [NanWatch()]}.items():
        print(f"\n=== Trainer(callbacks=[{'NanWatch()' * len(callbacks)}]) ===", flush=True)
        results[name] = train(name, callbacks, enable_progress_bar=sys.stdout.isatty())
    print()
    for name, (loss, accuracy) in results.items():
        print(f"{name:>8}: training loss {loss:.4f}, held-out accuracy {accuracy:.1%}")
    print(f"\nSee both runs with:\n  {Path(sys.executable).with_name('tensorboard')} --logdir {Path('runs').resolve()}")


if __name__ == "__main__":
    main()
