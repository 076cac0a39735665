"""A model, its data and a callback that have the traits of a ``Draw``."""

import collections
import copy
import io
import random

import lightning.pytorch as pl
import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from healthy_optimizers import MAKERS
from kit import INF, batches, seed
from torch import nn
from torch.ao.quantization import MinMaxObserver


class FrozenConfig(collections.OrderedDict):
    """As every diffusers model has."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.frozen = True

    def __reduce__(self):
        return FrozenConfig, (dict(self),)

    def __setitem__(self, key, value):
        if hasattr(self, "frozen"):
            self.update()
        super().__setitem__(key, value)

    def update(self, *args, **kwargs):
        raise TypeError("this config is frozen")

    clear = pop = setdefault = __delitem__ = update


class Corpus:
    """Something large that every batch refers to."""

    def __init__(self):
        self.samples = np.ones(2**21, "f4")


def data(draw, rank, count):
    made = [{"x": x + 0.1 * rank, "y": y} for x, y in batches(count=count)]
    extras = {}
    if "expanded batch" in draw.traits:
        extras["mask"] = torch.ones(1, 1).expand(6, 50_000)
    if "shared object" in draw.traits:
        extras["corpus"] = Corpus()
    return [batch | extras for batch in made]


class Drawn(pl.LightningModule):
    def __init__(self, draw):
        super().__init__()
        seed(draw.seed)
        self.draw, self.automatic_optimization = draw, not draw.manual
        width = 20_000 if self.has("many weights") else 8
        layers = [nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 8)]
        if self.has("batch norm"):
            layers.append(nn.BatchNorm1d(8))
        if self.has("dropout"):
            layers.append(nn.Dropout(0.2))
        self.body = nn.Sequential(*layers)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(17 if self.has("many tensors") else 1))
        self.head = nn.Sequential(nn.Linear(8, 3), nn.Softsign())
        if self.has("frozen config"):
            self.body.config = FrozenConfig(width=width)
        if self.has("average in the module"):
            self.average = torch.zeros(3)
        if self.has("writes a parameter"):
            self.centre = nn.Parameter(torch.zeros(3), requires_grad=False)
        if self.has("writes through data"):
            self.code = nn.Parameter(torch.zeros(3), requires_grad=False)
        if self.has("running minimum"):
            self.register_buffer("lowest", torch.tensor(100.0))  # its first infinity comes in mid-run
        if self.has("observer"):
            self.observer, self.idle_observer = MinMaxObserver(), MinMaxObserver()
        if self.has("torchmetrics"):
            self.error, self.best = torchmetrics.MeanAbsoluteError(), torchmetrics.MinMetric()

    def has(self, trait):
        return trait in self.draw.traits

    def configure_model(self):
        if self.draw.strategy == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            # The head stays whole, since a sharded module can be neither copied nor mapped.
            for part in (self.body[2], self.body, *self.blocks):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        trainable = [each for each in self.parameters() if each.requires_grad]
        if self.draw.strategy == "fsdp2":  # one kernel cannot take both sharded and whole tensors
            self.head.requires_grad_(False)
            trainable = [each for each in trainable if each.requires_grad]
        return MAKERS[self.draw.optimizer](trainable)

    def forward(self, batch):
        x = batch["x"]
        if self.has("expanded batch"):
            x = x * batch["mask"][:, :3]
        if self.has("writes a parameter"):
            x = x - self.centre
        if self.has("writes through data"):
            x = x - self.code
        hidden = self.body(x).tanh()
        for block in self.blocks:
            hidden = hidden + 0.1 * block(hidden)
        if self.has("observer"):
            self.observer(hidden)
        return torch.func.vmap(self.head)(hidden) if self.has("vmap") else self.head(hidden)

    def loss(self, batch):
        return F.mse_loss(self(batch).to(batch["y"].dtype), batch["y"])

    def training_step(self, batch, batch_idx):
        self.use_the_head()
        self.write_state(batch["x"])
        loss = self.loss(batch) * (1 + 0.01 * random.random() + 0.01 * np.random.rand())
        self.keep_score(loss.detach(), batch)
        if self.draw.manual:
            self.optimise(loss, batch, batch_idx)
        return loss

    def validation_step(self, batch, batch_idx):
        self.use_the_head()
        self.log("val_loss", self.loss(batch), batch_size=6, sync_dist=True)

    def use_the_head(self):
        if self.has("copies a submodule"):
            self.target = [copy.deepcopy(self.head)]
        if self.has("saves a submodule"):
            torch.save(self.head, io.BytesIO())
        if self.has("scripts a submodule"):
            torch.jit.script(self.head)

    @torch.no_grad()
    def write_state(self, x):
        if self.has("average in the module"):
            self.average = 0.9 * self.average + 0.1 * x.mean(0)
        if self.has("writes a parameter"):
            self.centre.lerp_(x.mean(0), 0.1)
        if self.has("writes through data"):
            self.code.data.mul_(0.9).add_(x.mean(0), alpha=0.1)

    def keep_score(self, loss, batch):
        self.log("loss", loss, on_epoch=True, batch_size=6, sync_dist=True)
        if self.has("running minimum"):
            self.lowest.clamp_(max=loss.item())
        if self.has("torchmetrics"):
            self.error(batch["x"], batch["y"])
            self.best(loss)
            self.log_dict({"error": self.error, "best": self.best}, on_epoch=True, batch_size=6)

    def optimise(self, loss, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(loss)
        if (batch_idx + 1) % self.draw.accumulation:
            return
        if self.draw.optimizer == "sam":
            optimizer.step(lambda: self.manual_backward(self.loss(batch)))
        else:
            optimizer.step()
        optimizer.zero_grad()

    def on_train_epoch_end(self):
        if self.has("running minimum"):
            self.lowest.fill_(INF)

    def on_save_checkpoint(self, checkpoint):
        if self.has("average in the module"):
            checkpoint["average"] = self.average


class Averaging(pl.Callback):
    """An average of a weight, as a plain tensor."""

    def __init__(self):
        self.averages = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        weight = module.blocks[0].weight.detach()
        self.averages.setdefault("weight", weight.clone()).lerp_(weight, 0.1)

    def state_dict(self):
        return dict(self.averages)
