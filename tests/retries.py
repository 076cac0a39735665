"""Remedies that ask for a retry, and a model in which every count of a step shows."""

from collections import Counter

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from kit import Toy
from torch import nn
from torchmetrics import MeanMetric

from lightning_nanwatch.base.nesting import copy_nested
from lightning_nanwatch.callbacks.base import NanWatchCallback
from lightning_nanwatch.guard.plugins import Policy
from lightning_nanwatch.guard.results import Plan, Priority
from lightning_nanwatch.replay.change import Change
from lightning_nanwatch.replay.upcast import PrecisionSetting
from lightning_nanwatch.state.recorded_batch import MicroBatch


class Retrying(NanWatchCallback, Policy):
    priority = Priority.PRECISION

    def __init__(self, change_for):
        self.change_for = change_for

    def _plugins(self, guard, stage, *, asked_for):
        yield self

    def propose(self, failure, skip_plan, refusals):
        if failure.may_retry:
            yield Plan("fallback", "the step was taken again", self.change_for(failure), retries=True)


def widening(dtype):
    return Retrying(lambda failure: Change(PrecisionSetting(dtype)))


def without_nan(batch):
    return copy_nested(batch, torch.nan_to_num)


def cleaning():
    def change_for(failure):
        return Change(
            micro_batches={at: MicroBatch(without_nan(each.copy.batch)) for at, each in enumerate(failure.batches)}
        )

    return Retrying(change_for)


class WidensBefore(NanWatchCallback, Policy):
    """The same change, made in good time."""

    priority = Priority.PRECISION

    def __init__(self, step, dtype):
        self.step, self.setting = step, PrecisionSetting(dtype)

    def _plugins(self, guard, stage, *, asked_for):
        self.guard = guard
        yield self

    def before_step(self, recorded):
        if recorded.position.step == self.step:
            self.guard.loop.precision.go_to(self.setting, evaluation_only=False)


def bright(x, y):
    """Finite in float16, and too much for its products."""
    x[2] = torch.tensor([6e4, -6e4, 6e4])


class Counted(Toy):
    """It draws random numbers, keeps statistics, logs, counts in its hooks, and has a scheduler for each step."""

    def __init__(self):
        super().__init__(norm=lambda: nn.BatchNorm1d(10), mean=lambda: MeanMetric(nan_strategy="ignore"))
        self.body[0].weight.data.mul_(4)
        self.started, self.ended = [], []

    def loss(self, x, y):
        return F.mse_loss(self.body[2](F.dropout(self.norm(self.body[0](x)), 0.2)), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.mean(loss.detach())
        self.log_dict({"loss": loss, "mean": self.mean}, on_step=True, on_epoch=True)
        return loss

    def on_train_batch_start(self, batch, batch_idx):
        self.started.append(batch_idx)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.ended.append((batch_idx, self.global_step, outputs["loss"].item(), batch[0].sum().item()))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 1e-2, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]


class CountedByHand(Counted):
    def __init__(self, accumulation=1):
        super().__init__()
        self.automatic_optimization, self.accumulation = False, accumulation

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := super().training_step(batch, batch_idx))
        if (batch_idx + 1) % self.accumulation == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()
        return loss.detach()


class HookCounts(pl.Callback):
    def __init__(self):
        self.calls = Counter()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.calls["start", batch_idx] += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.calls["end", batch_idx, trainer.global_step] += 1


def outcome_of(finished):
    """The tensors and the counts that a run ends with."""
    module, (optimizer,) = finished.lightning_module, finished.optimizers
    (hooks,) = [each for each in finished.callbacks if isinstance(each, HookCounts)]
    tensors = {
        "model": module.state_dict(),
        "optimizer": optimizer.state_dict()["state"],
        "logged": dict(finished.callback_metrics),
        "random state": torch.get_rng_state(),
    }
    counts = {
        "global_step": finished.global_step,
        "progress": finished.fit_loop.state_dict(),
        "scheduler": finished.lr_scheduler_configs[0].scheduler.state_dict(),
        "precision": (finished.precision, finished.precision_plugin.state_dict()),
        "callback's hooks": hooks.calls,
        "module's hooks": (module.started, module.ended),
    }
    return tensors, counts


def assert_same_outcome(one, other):
    assert one[1] == other[1]
    torch.testing.assert_close(one[0], other[0], rtol=0, atol=0)
