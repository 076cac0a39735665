"""Beside Lightning's own callbacks and plugins, one fault costs the model nothing, and what is reported is true.

``NANWATCH_DRAWS=300`` runs that many draws. ``-k "seed-17-"`` picks one of them.
"""

import math
import os
import random
from dataclasses import dataclass

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from kit import NAN, fp16, seed, trainer
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanWatch

EPOCHS, BATCHES = 8, 8
OPTIMIZERS = {
    "sgd": lambda weights: optim.SGD(weights, 0.1, momentum=0.9),
    "fused sgd": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, fused=True),
    "adam": lambda weights: optim.Adam(weights, 0.03),
    "fused adamw": lambda weights: optim.AdamW(weights, 0.03, fused=True),
    "rmsprop": lambda weights: optim.RMSprop(weights, 0.01, centered=True),
    "nadam": lambda weights: optim.NAdam(weights, 0.03),
    "adagrad": lambda weights: optim.Adagrad(weights, 0.2),
    "lbfgs": lambda weights: optim.LBFGS(weights, 0.1, max_iter=2, history_size=1, line_search_fn="strong_wolfe"),
}
SCHEDULERS = {
    "none": None,
    "by epoch": lambda made: {"scheduler": lr_scheduler.StepLR(made, 3, 0.5)},
    "cosine": lambda made: {"scheduler": lr_scheduler.CosineAnnealingLR(made, 100), "interval": "step"},
    "sequence": lambda made: {
        "scheduler": lr_scheduler.SequentialLR(
            made, [lr_scheduler.LinearLR(made, 0.3), lr_scheduler.ExponentialLR(made, 0.99)], [5]
        ),
        "interval": "step",
    },
    "plateau": lambda made: {"scheduler": lr_scheduler.ReduceLROnPlateau(made, patience=2), "monitor": "val_loss"},
}


class Unfreezes(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


CALLBACKS = {
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=5, annealing_epochs=1),
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.02, parameter_names=["weight"]),
    "finetuning": Unfreezes,
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({0: 1, 3: 2}),
    "early stopping": lambda: callbacks.EarlyStopping("val_loss", patience=EPOCHS),
    "checkpoints": lambda: callbacks.ModelCheckpoint(monitor="val_loss", save_last=True),
    "timer": callbacks.Timer,
}
if hasattr(callbacks, "WeightAveraging"):
    CALLBACKS["ema"] = lambda: callbacks.WeightAveraging(avg_fn=optim.swa_utils.get_ema_avg_fn(0.8))


@dataclass(frozen=True)
class Draw:
    seed: int
    optimizer: str
    scheduler: str
    callbacks: tuple[str, ...]
    precision: str
    clips: bool
    has_a_norm: bool
    fault: str
    at: int

    def __str__(self):
        return "-".join(map(str, ["seed", self.seed, self.fault, self.at, self.optimizer, *self.callbacks]))


def draw(number):
    chance = random.Random(number)
    while True:
        drawn = Draw(
            number,
            chance.choice(list(OPTIMIZERS)),
            chance.choice(list(SCHEDULERS)),
            tuple(chance.sample(list(CALLBACKS), chance.randint(0, 3))),
            chance.choice(["32-true", "32-true", "64-true", "bf16-mixed", "fp16"]),
            chance.random() < 0.3,
            chance.random() < 0.5,
            chance.choice(["batch", "update"]),
            chance.choice([0, EPOCHS * BATCHES - 1, *(chance.randrange(EPOCHS * BATCHES) for _ in range(6))]),
        )
        if "swa" in drawn.callbacks and drawn.has_a_norm and drawn.fault == "batch" and chance.random() < 0.5:
            drawn = Draw(**vars(drawn) | {"at": EPOCHS * BATCHES + chance.randrange(BATCHES)})
        if works_bare(drawn):
            return drawn


def works_bare(drawn):
    given, is_mixed = set(drawn.callbacks), drawn.precision in ("bf16-mixed", "fp16")
    if drawn.optimizer == "lbfgs" and (is_mixed or drawn.clips or given & {"finetuning", "accumulation", "pruning"}):
        return False
    if "finetuning" in given and (drawn.scheduler != "none" or given & {"swa", "pruning"}):
        return False
    if "pruning" in given and drawn.precision == "64-true":
        return False
    if "swa" in given and drawn.has_a_norm and drawn.precision == "fp16":  # the scaler asserts in the added epoch
        return False
    return len(given & {"swa", "ema", "pruning"}) < 2 and not ("fused" in drawn.optimizer and drawn.clips and is_mixed)


def blobs(count):
    generator = torch.Generator().manual_seed(count)
    labels = torch.arange(count) % 4
    return 3 * F.one_hot(labels, 6) + torch.randn(count, 6, generator=generator) * 0.6 + 2, labels


class Learner(pl.LightningModule):
    def __init__(self, drawn):
        super().__init__()
        seed()
        self.drawn, norm = drawn, nn.BatchNorm1d(16) if drawn.has_a_norm else nn.Identity()
        self.net = nn.Sequential(nn.Linear(6, 16), norm, nn.Tanh(), nn.Linear(16, 4))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        made = OPTIMIZERS[self.drawn.optimizer]([each for each in self.parameters() if each.requires_grad])
        schedule = SCHEDULERS[self.drawn.scheduler]
        return {"optimizer": made, "lr_scheduler": schedule(made)} if schedule else made

    def accuracy(self):
        x, labels = blobs(400)
        return (self.float().eval().net(x).argmax(1) == labels).float().mean().item()


class Plants(pl.Callback):
    """It notes the head's bias and the optimizer's state around each batch."""

    def __init__(self, drawn):
        self.drawn, self.before, self.after, self.has_struck = drawn, [], [], False

    def on_train_start(self, trainer, module):
        def spoil(*_):
            if self.drawn.fault == "update" and len(self.before) > self.drawn.at and not self.has_struck:
                self.has_struck, self.spoiled = True, len(self.before) - 1
                module.net[-1].bias.data[0] = NAN

        trainer.optimizers[0].register_step_post_hook(spoil)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if self.drawn.fault == "batch" and len(self.before) == self.drawn.at:
            self.has_struck = True
            batch[0][3, 1] = NAN
        self.before.append(self.state(trainer, module))

    def on_train_batch_end(self, trainer, module, *_):
        self.after.append(self.state(trainer, module))

    def state(self, trainer, module):
        moments = [each for state in trainer.optimizers[0].state.values() for each in state.values()]
        return module.net[-1].bias.tolist(), sum(each.sum().item() for each in moments if torch.is_tensor(each))


def trained(drawn, *extra):
    options = fp16(256.0) if drawn.precision == "fp16" else {"precision": drawn.precision}
    if "checkpoints" in drawn.callbacks and drawn.seed % 2:
        options["plugins"] = [*options.get("plugins", ()), AsyncCheckpointIO()]
    options |= {"gradient_clip_val": 1.0 if drawn.clips else None, "max_epochs": EPOCHS, "accelerator": "cpu"}
    options |= {"enable_checkpointing": "checkpoints" in drawn.callbacks, "default_root_dir": str(len(extra))}
    loaders = (DataLoader(TensorDataset(*blobs(count)), 16) for count in (16 * BATCHES, 16))
    trainer(*extra, *(CALLBACKS[name]() for name in drawn.callbacks), **options).fit(model := Learner(drawn), *loaders)
    return model


DRAWS = [draw(number) for number in range(int(os.environ.get("NANWATCH_DRAWS", 12)))]


@pytest.mark.parametrize("drawn", DRAWS, ids=str)
def test_one_fault_costs_nothing_and_its_remedy_is_what_was_reported(drawn):
    print(repr(drawn))
    clean, rescued = trained(drawn), trained(drawn, watch := NanWatch(), plants := Plants(drawn))
    assert plants.has_struck
    assert all(each.isfinite().all() for each in rescued.state_dict().values())
    assert rescued.accuracy() >= clean.accuracy() - 0.03
    assert [each.outcome for each in watch.incidents] == ["skipped" if drawn.fault == "batch" else "rolled_back"]
    if drawn.fault == "batch":
        assert "weights untouched" in watch.incidents[0].action
        is_accumulated = "accumulation" in drawn.callbacks and 3 * BATCHES <= drawn.at < EPOCHS * BATCHES
        assert plants.after[drawn.at | is_accumulated] == plants.before[drawn.at]
        return
    spoiled = plants.spoiled
    timeline = [state for pair in zip(plants.before, plants.after, strict=True) for state in pair][2 * spoiled + 1 :]
    restored = next((state for state in timeline if not math.isnan(state[0][0])), None)
    is_averaged = "swa" in drawn.callbacks and spoiled == EPOCHS * BATCHES - 1
    assert restored is None or is_averaged or restored[0] in [bias for bias, _ in plants.before[: spoiled + 1]]
    assert restored is None or restored[1] in [pytest.approx(moments) for _, moments in plants.before[: spoiled + 1]]
