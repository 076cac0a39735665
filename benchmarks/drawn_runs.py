"""Whole runs drawn at random: a model, an optimizer, a source of data, and one or two faults that keep coming back.

A run is cured if it finishes within 5 points of held-out accuracy of the same run without its faults. The data is
scikit-learn's digits (UCI; Alpaydin and Kaynak).

python benchmarks/drawn_runs.py [first seed] [end seed]
"""

import collections
import functools
import random
import sys
import tempfile
from typing import NamedTuple

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import workloads
from lightning.pytorch.plugins import MixedPrecision
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_nanwatch import NanWatch

TRAINING, EPOCHS, MARGIN = 1408, 12, 0.05
FAULTS = {
    "missing": "5% of the samples have a missing value",
    "blank": "5% of the images are blank, and become 0/0",
    "sentinel": "0.5% of the samples hold -99999",
    "shard": "40 batches in a row are NaN",
    "root": "A loss term has `sqrt(0)` in every step",
    "overflow": "Activations outgrow float16",
    "lr": "The learning rate is 200 times too high",
}
BODIES = {
    "mlp": lambda: [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()],
    "batch norm": lambda: [nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU()],
    "layer norm": lambda: [nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Dropout(0.1)],
}
OPTIMIZERS = {
    "adam": functools.partial(optim.Adam, lr=5e-3),
    "adamw": functools.partial(optim.AdamW, lr=5e-3, betas=(0.9, 0.95)),
    "sgd": functools.partial(optim.SGD, lr=0.05, momentum=0.9),
}


@functools.cache
def digits():
    found = load_digits()
    order = torch.randperm(len(found.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(found.data).float()[order] / 16, torch.tensor(found.target)[order]


class Draw(NamedTuple):
    seed: int
    body: str
    optimizer: str
    warms_up: bool
    is_stream: bool
    faults: frozenset

    @classmethod
    def of(cls, seed):
        pick = random.Random(seed)
        parts = pick.choice(list(BODIES)), pick.choice(list(OPTIMIZERS)), pick.random() < 0.5, pick.random() < 0.5
        return cls(seed, *parts, frozenset(pick.sample(list(FAULTS), pick.choice([1, 2]))))


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return map(self.dataset.__getitem__, torch.randperm(len(self.dataset)).tolist())


class Classifier(pl.LightningModule):
    def __init__(self, draw):
        super().__init__()
        self.draw, self.body, self.head = draw, nn.Sequential(*BODIES[draw.body]()), nn.Linear(64, 10)

    def forward(self, images):
        features = self.body(images / images.amax(1, keepdim=True))
        gain = 1e6 if "overflow" in self.draw.faults and self.global_step >= 5 else 1.0
        return self.head(features * gain / gain).float()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        delivered = self.current_epoch * (TRAINING // 64) + self.trainer.fit_loop.epoch_loop.batch_idx
        return [batch[0] * torch.nan, batch[1]] if "shard" in self.draw.faults and 72 <= delivered < 112 else batch

    def training_step(self, batch, batch_idx):
        scores, labels = self(batch[0]), batch[1]
        loss = F.cross_entropy(scores, labels)
        if "root" not in self.draw.faults:
            return loss
        distances = (scores[:, None] - scores).square().sum(2).sqrt()
        return loss + 0.01 * (distances * (labels[:, None] == labels)).mean()

    def configure_optimizers(self):
        optimizer = OPTIMIZERS[self.draw.optimizer](self.parameters())
        peak, steps = 200 if "lr" in self.draw.faults else 1, 60 if self.draw.warms_up else 1
        schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda step: peak * min((step + 1) / steps, 1))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train_dataloader(self):
        images, labels = (part[:TRAINING].clone() for part in digits())
        if "missing" in self.draw.faults:
            images[::20, 27] = torch.nan
        if "blank" in self.draw.faults:
            images[7::20] = 0
        if "sentinel" in self.draw.faults:
            images[13::200, 35] = -99999
        dataset = TensorDataset(images, labels)
        return DataLoader(Stream(dataset), 64) if self.draw.is_stream else DataLoader(dataset, 64, shuffle=True)


class SkipAndClip(pl.Callback):
    """The guard that people write by hand."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not nn.utils.clip_grad_norm_(module.parameters(), 1.0).isfinite():
            module.zero_grad()


def accuracy(draw, callback):
    """0 for a run that ends in an error."""
    torch.manual_seed(draw.seed)
    model, options = Classifier(draw), {"accelerator": "cpu", "max_epochs": EPOCHS, "logger": False}
    if "overflow" in draw.faults:
        options["plugins"] = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))]
    with tempfile.TemporaryDirectory() as folder:
        try:
            workloads.trainer([callback], folder, **options).fit(model)
        except (ValueError, RuntimeError, AssertionError):
            return 0.0
    images, labels = (part[TRAINING:] for part in digits())
    with torch.no_grad():
        return (model.eval()(images).argmax(1) == labels).float().mean().item()


def main(first=0, end=60):
    cured, flagged = collections.defaultdict(list), collections.Counter()
    for draw in map(Draw.of, range(first, end)):
        good = accuracy(draw._replace(faults=frozenset()), pl.Callback()) - MARGIN
        watch = NanWatch()
        results = [accuracy(draw, callback) >= good for callback in (pl.Callback(), SkipAndClip(), watch)]
        flagged[results[-1]] += watch.summary.is_flagged
        for row in (*(FAULTS[fault] for fault in draw.faults), *["Two faults at once"] * (len(draw.faults) - 1), "All"):
            cured[row].append(results)
        if not results[-1] or watch.summary.is_flagged:
            print(
                draw, "cured" if results[-1] else "not cured", watch.summary.status, *watch.summary.reasons, flush=True
            )
    print("| Fault | Runs | Cured bare | By skip and clip | By `NanWatch()` |\n|---|---|---|---|---|")
    for row in (*FAULTS.values(), "Two faults at once", "All"):
        counts = " | ".join(str(sum(column)) for column in zip(*cured[row], strict=True))
        print(f"| {row} | {len(cured[row])} | {counts} |")
    missed = sum(not results[-1] for results in cured["All"])
    print(f"Not cured: {missed}, of which {flagged[False]} said so. Cured, but called suspect: {flagged[True]}.")


if __name__ == "__main__":
    workloads.settle()
    main(*map(int, sys.argv[1:]))
