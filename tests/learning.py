"""Whole runs on scikit-learn's digits (UCI; Alpaydin and Kaynak), judged by their held-out accuracy."""

import functools

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from kit import seed, trainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

HELD_OUT = 1280


@functools.cache
def digits():
    found = load_digits()
    order = torch.randperm(len(found.target), generator=torch.Generator().manual_seed(5))
    return torch.tensor(found.data).float()[order] / 16, torch.tensor(found.target)[order]


def squared(model, x, y):
    return F.mse_loss(model(x), F.one_hot(y, 10).float()) * 10


def entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def gaussian(model, x, y):
    """With a learnt variance, so that it crosses zero."""
    mean, log_variance = model(x), model.spread(x)
    return ((mean - F.one_hot(y, 10)).square() * (-log_variance).exp() + log_variance.exp().log()).mean()


def stepwise(optimizer, scheduler):
    return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Learner(pl.LightningModule):
    def __init__(self, optimizer, objective=squared):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 10))
        self.spread = nn.Linear(64, 1) if objective is gaussian else None
        self.make_optimizer, self.objective = optimizer, objective

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        return self.objective(self, *batch)

    def configure_optimizers(self):
        return self.make_optimizer(self)

    @torch.no_grad()
    def accuracy(self):
        x, y = digits()
        return (self(x[HELD_OUT:]).argmax(1) == y[HELD_OUT:]).float().mean().item()


def training_data(sentinels=(), **options):
    x, y = (each[:HELD_OUT].clone() for each in digits())
    x[list(sentinels), 11] = -99999.0
    return DataLoader(TensorDataset(x, y), **{"batch_size": 64, "shuffle": True} | options)


def learn(make, *callbacks, sentinels=(), number=0, ckpt_path=None, data=None, **options):
    seed(number)
    made = trainer(*callbacks, **{"max_epochs": 12} | options)
    made.fit(make(), data or training_data(sentinels), ckpt_path=ckpt_path)
    return made
