"""One model with one trouble of each family, and three ways to train it."""

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from kit import NAN, fp16, seed, trainer
from learning import HELD_OUT, digits, stepwise
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import LoopWatch, NanWatch

BAD = list(range(7, 640, 40))


class Net(nn.Module):
    """Its forward pass gives the loss, so that every way of training runs all of it under autocast."""

    def __init__(self, trouble):
        super().__init__()
        seed()
        self.trouble = trouble
        self.layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
        self.register_buffer("steps", torch.zeros((), dtype=torch.long))

    def forward(self, x, y):
        self.steps += 1
        if self.trouble == "blank records":
            x = x / x.amax(1, keepdim=True)
        if self.trouble == "overflow" and self.steps > 5:
            x = self.layers[0](x.to(torch.get_autocast_dtype("cpu")) * 6e4).mean() * 0 + x
        scores = self.layers(x)
        if self.trouble == "raising":
            return -torch.distributions.Categorical(logits=scores).log_prob(y).mean()
        loss = F.mse_loss(scores.float(), F.one_hot(y, 10).float()) * 10
        if self.trouble == "formula" and self.steps > 5:
            return loss + 0.01 * (scores[:, None] - scores).square().sum(2).sqrt().mean()
        return loss


def records_for(trouble):
    x, y = (each[: HELD_OUT // 2].clone() for each in digits())
    if trouble in ("missing values", "raising"):
        x[BAD, 3] = NAN
    if trouble == "blank records":
        x[BAD] = 0
    if trouble == "outlier":
        x[300, 3] = -99999
    if trouble == "overflow":
        x *= 4
    return TensorDataset(x, y)


def optimizer_for(trouble, model):
    optimizer = torch.optim.SGD(model.parameters(), 6.0 if trouble == "divergence" else 0.02, momentum=0.9)
    return optimizer, torch.optim.lr_scheduler.LinearLR(optimizer, 0.5, total_iters=30)


def loader_for(trouble):
    return DataLoader(records_for(trouble), 32, generator=torch.Generator())  # a Trainer draws from it once more


def with_a_trainer(trouble, epochs=2):
    class Wrapped(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(trouble)

        def training_step(self, batch, batch_idx):
            return self.net(*batch)

        def configure_optimizers(self):
            return stepwise(*optimizer_for(trouble, self))

    options = fp16() if trouble == "overflow" else {}
    trainer(watch := NanWatch(), max_epochs=epochs, **options).fit(model := Wrapped(), loader_for(trouble))
    return model.net, watch.incidents


def by_hand(trouble, epochs=2, **options):
    optimizer, scheduler = optimizer_for(trouble, model := Net(trouble))
    if trouble == "overflow":
        options |= {"autocast": torch.float16, "scaler": torch.amp.GradScaler("cpu", init_scale=128.0)}
    loader = loader_for(trouble)
    with LoopWatch(model, optimizer, scheduler=scheduler, dataloader=loader, **options) as watch:
        for _ in range(epochs):
            for x, y in loader:
                watch.step(lambda batch: model(*batch), (x.clone(), y))
    return model, watch.incidents


def half():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=128.0))


def with_fabric(trouble, epochs=2, plugins=(), **options):
    fabric = Fabric(accelerator="cpu", plugins=[*plugins, *([half()] if trouble == "overflow" else [])], **options)
    fabric.launch()
    optimizer, scheduler = optimizer_for(trouble, bare := Net(trouble))
    model, optimizer = fabric.setup(bare, optimizer)
    loader = fabric.setup_dataloaders(loader_for(trouble))
    with LoopWatch(model, optimizer, fabric=fabric, scheduler=scheduler, dataloader=loader) as watch:
        for _ in range(epochs):
            for batch in loader:
                watch.step(lambda batch: model(*batch), batch)
    return bare, watch.incidents
