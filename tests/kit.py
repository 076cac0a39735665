"""A small model, its data and a quiet Trainer, shared by all tests."""

import inspect
import os
import random

import hardware
import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_nanwatch import NanDetector

NAN, INF = float("nan"), float("inf")
BAD = 4
"""The batch that is spoiled, unless a test says otherwise."""
IS_THOROUGH = "NANWATCH_DRAWS" in os.environ
"""Under ``make test-draws``, where sweeps have their full width."""


class Toy(pl.LightningModule):
    """Regression on 6 x 3 batches. ``objective(model, x, y)`` replaces the loss, and keywords become attributes."""

    def __init__(self, objective=None, optimizer=None, **attributes):
        super().__init__()
        seed()
        self.body = nn.Sequential(nn.Linear(3, 10), nn.Tanh(), nn.Linear(10, 3))
        self.objective, self.make_optimizer = objective, optimizer
        for name, make in attributes.items():
            setattr(self, name, make())

    def loss(self, x, y):
        return self.objective(self, x, y) if self.objective else F.mse_loss(self.body(x), y)

    def training_step(self, batch, batch_idx):
        return self.loss(*batch)

    def configure_optimizers(self):
        return (self.make_optimizer or (lambda parameters: torch.optim.Adam(parameters, 1e-2)))(self.parameters())


class LossInForward(pl.LightningModule):
    """``forward(batch)`` gives the loss, under automatic or manual optimization."""

    def training_step(self, batch, batch_idx):
        if self.automatic_optimization:
            return self(batch)
        self.optimizers().zero_grad()
        self.manual_backward(self(batch))
        self.optimizers().step()


def seed(value=0):
    torch.manual_seed(value)
    np.random.seed(value)
    random.seed(value)


def batches(spoil=None, *, bad=(BAD,), count=8, without_bad=False):
    """``spoil(x, y)`` changes the bad batches in place."""
    generator = torch.Generator().manual_seed(1)
    made = [(torch.randn(6, 3, generator=generator), torch.rand(6, 3, generator=generator) + 0.5) for _ in range(count)]
    for index in bad if spoil else ():
        spoil(*made[index])
    return [batch for index, batch in enumerate(made) if not (without_bad and index in bad)]


def put(value, *, into="x", at=(2, 1)):
    """A ``spoil`` that writes one value."""

    def spoil(x, y):
        (x if into == "x" else y)[at] = value

    return spoil


def _as_is(batch):
    return batch


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None, collate_fn=_as_is)


def fp16(scale=128.0, **scaler):
    """Trainer options for real float16 autocast. On a CPU, precision="16-mixed" would mean bfloat16."""
    if hardware.IS_SIMULATED and hardware.simulator.card.behaves_as == "mps":
        pytest.skip("torch's scaler uses float64 on any device that is not named mps")
    made = torch.amp.GradScaler(hardware.TYPE, init_scale=scale, **scaler)
    return {"plugins": [MixedPrecision("16-mixed", hardware.TYPE, made)]}


def trainer(*callbacks, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    defaults = {"max_epochs": 1, "logger": False, "num_sanity_val_steps": 0} | quiet
    defaults |= {"accelerator": "cpu"} if {"accelerator", "strategy"} & options.keys() else hardware.trainer_options()
    if hardware.IS_SIMULATED and options.get("precision") == "bf16-mixed":  # Lightning would autocast on the CPU
        options["plugins"] = [MixedPrecision(options.pop("precision"), hardware.TYPE)]
    return pl.Trainer(callbacks=list(callbacks), **defaults | options)


def fit(model, data, *callbacks, validation=None, ckpt_path=None, **options):
    made = trainer(*callbacks, **options)
    seed()
    made.fit(model, loader(data), validation and loader(validation), ckpt_path=ckpt_path)
    return made


def diagnose(model, data, **options):
    """The one incident of a run that stops at its first."""
    fit(model, data, detector := NanDetector(on_incident="stop"), **options)
    (incident,) = detector.incidents
    return incident


def marked_line(code):
    """The line of ``code`` that ends in ``# here``."""
    lines, first = inspect.getsourcelines(code)
    (line,) = [first + offset for offset, text in enumerate(lines) if text.rstrip().endswith("# here")]
    return line


def state_of(finished):
    """Everything that a finished Trainer would carry on with."""
    return {
        "model": finished.lightning_module.state_dict(),
        "optimizers": [optimizer.state_dict()["state"] for optimizer in finished.optimizers],
        "logged": dict(finished.callback_metrics),
    }


def assert_same(one, other):
    torch.testing.assert_close(state_of(one), state_of(other), rtol=0, atol=0)


def is_finite(module):
    return all(tensor.isfinite().all() for tensor in module.state_dict().values())


def events(folder):
    return EventAccumulator(
        str(folder), size_guidance={"scalars": 0, "tensors": 0, "images": 0, "histograms": 0}
    ).Reload()


def scalars(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(tag)}


def texts(folder, tag):
    return [event.tensor_proto.string_val[0].decode() for event in events(folder).Tensors(f"{tag}/text_summary")]
