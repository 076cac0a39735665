"""Held-out accuracy at the end of runs whose fault keeps coming back, on scikit-learn's digits (UCI; Alpaydin, Kaynak).

python benchmarks/outcomes.py [seeds]
"""

import contextlib
import functools
import statistics
import sys
import tempfile

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import workloads
from lightning.pytorch.plugins import MixedPrecision
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanWatch

TRAINING = 1408


@functools.cache
def digits():
    found = load_digits()
    order = torch.randperm(len(found.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(found.data).float()[order] / 16, torch.tensor(found.target)[order]


class Healthy(pl.LightningModule):
    """Nothing is wrong"""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.head = nn.Linear(64, 10)

    def spoil(self, images):
        pass

    def options(self):
        return {}

    def forward(self, images):
        return self.head(self.body(images))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 5e-3)


class Missing(Healthy):
    """5% of the records have a missing value"""

    def spoil(self, images):
        images[::20, 27] = float("nan")


class Raising(Missing):
    """The same, into `torch.distributions`"""

    def training_step(self, batch, batch_idx):
        return -torch.distributions.Categorical(logits=self(batch[0])).log_prob(batch[1]).mean()


class Blank(Healthy):
    """5% of the images are blank, and become 0/0"""

    def spoil(self, images):
        images[::20] = 0

    def forward(self, images):
        return super().forward(images / images.amax(1, keepdim=True))


class Root(Healthy):
    """A loss term has `sqrt(0)` in every step"""

    def training_step(self, batch, batch_idx):
        scores, labels = self(batch[0]), batch[1]
        spread = (scores[:, None] - scores).square().sum(2).sqrt() * (labels[:, None] == labels)
        return F.cross_entropy(scores, labels) + 0.1 * spread.mean()


class Overflow(Healthy):
    """Activations outgrow float16"""

    def options(self):
        return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256.0))]}

    def forward(self, images):
        gain = 1.0 if self.global_step < 5 else 1e6
        return self.head(self.body(images) * gain / gain)


class Steep(Healthy):
    """A warm-up passes the stable rate"""

    def training_step(self, batch, batch_idx):
        return (self(batch[0]) - F.one_hot(batch[1], 10)).square().sum(1).mean()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 4.0, momentum=0.9)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.005, total_iters=150)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Sentinel(Steep):
    """One record holds -99999"""

    def spoil(self, images):
        images[500, 27] = -99999

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


class SkipAndClip(pl.Callback):
    """The guard that people write by hand."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if not nn.utils.clip_grad_norm_(module.parameters(), 1.0).isfinite():
            module.zero_grad()


def accuracy(trouble, callback, seed):
    """That of the weights as they were left, also if the run ended in an error."""
    torch.manual_seed(seed)
    model, (images, labels) = trouble(), digits()
    model.spoil(training := images[:TRAINING].clone())
    data = DataLoader(TensorDataset(training, labels[:TRAINING]), 64, shuffle=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(ValueError, RuntimeError, AssertionError):
        options = {"accelerator": "cpu", "max_epochs": 12, "logger": False} | model.options()
        workloads.trainer([callback()], folder, **options).fit(model, data)
    with torch.no_grad():
        return (model(images[TRAINING:]).argmax(1) == labels[TRAINING:]).float().mean().item()


def main(seeds=3):
    print("| Trouble | Bare | Skip and clip, by hand | `NanWatch()` |\n|---|---|---|---|")
    for trouble in (Missing, Raising, Blank, Root, Overflow, Steep, Sentinel, Healthy):
        runs = (
            [accuracy(trouble, each, seed) for seed in range(seeds)] for each in (pl.Callback, SkipAndClip, NanWatch)
        )
        print(
            f"| {trouble.__doc__} | " + " | ".join(f"{statistics.mean(each):.0%}" for each in runs) + " |", flush=True
        )


if __name__ == "__main__":
    workloads.settle()
    main(*map(int, sys.argv[1:]))
