"""Datasets with bad records, and the runs that never held them."""

import torch
import torch.nn.functional as F
from kit import NAN, Toy, seed, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError


def missing(x, y):
    x[1] = NAN


def blank(x, y):
    x.zero_()


def table(bad=(), spoil=missing, count=96):
    generator = torch.Generator().manual_seed(3)
    x, y = torch.randn(count, 3, generator=generator), torch.rand(count, 3, generator=generator)
    for index in bad:
        spoil(x[index], y[index])
    return TensorDataset(x, y)


class Scaled(Toy):
    """A blank record is 0/0 in it. It has a batch norm, dropout, a metric and a logged value."""

    def __init__(self):
        super().__init__(norm=lambda: nn.BatchNorm1d(3), error=lambda: MeanSquaredError(sync_on_compute=False))

    def predict(self, x):
        unit = x / x.norm(dim=1, keepdim=True)  # here
        return self.body(self.norm(unit))

    def loss(self, x, y):
        scores = F.dropout(self.predict(x), 0.1, self.training)
        self.error.update(scores.detach(), y)
        self.log("train_loss", loss := F.mse_loss(scores, y), on_epoch=True, on_step=False)
        return loss

    def on_train_end(self):
        self.seen = self.error.total.item(), self.error.sum_squared_error.item()


def index_batches(count, size, bad=(), lost=(), start=0, step=1):
    """Those of a loader that does not shuffle, without the ``bad`` records and the ``lost`` steps."""
    indices = list(range(start, count, step))
    made = [indices[at : at + size] for at in range(0, len(indices), size)]
    return [[each for each in batch if each not in bad] for at, batch in enumerate(made) if at not in lost]


def run(model, data, *callbacks, validation=None, ckpt_path=None, **options):
    made = trainer(*callbacks, **options)
    seed()
    made.fit(model, data, validation, ckpt_path=ckpt_path)
    return made


def in_batches(dataset, batches, **options):
    return DataLoader(dataset, batch_sampler=batches, **options)
