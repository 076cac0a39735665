"""The model of release 0.2.0's samples. It has bad records, a line that fails, and a rate that is too high."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader


class Troubled(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = torch.nn.Linear(3, 1)

    def loss(self, x):
        scores = self.body(x)
        return (scores - x[:, :1]).square().mean() + 0.01 * (scores - scores.T).square().sqrt().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 300.0)

    def train_dataloader(self):
        records = torch.randn(240, 3, generator=torch.Generator().manual_seed(0))
        records[150::15, 1] = float("nan")
        return DataLoader(records, 8)
