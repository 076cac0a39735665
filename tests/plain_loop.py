"""A training loop without Lightning, guarded through a ``Loop`` of its own. Run as a script, it prints one rescue."""

import dataclasses
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.guard.driver import Adapter, StepDriver
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.report import DetectorSettings
from lightning_nanwatch.remedies.skip.policy import SkipState, SkipStep
from lightning_nanwatch.replay.loop import Loop, Precision
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.loggers import Sink
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch


class NoLogger(Sink):
    step = 0


class PlainLoop(Loop, Adapter):
    module, optimizers, step = None, (), 0
    ranks, precision = Ranks(torch.device("cpu")), Precision()

    def __init__(self):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.optimizers = [torch.optim.Adam(self.module.parameters(), 1e-2)]

    def loss(self, x, y):
        return F.mse_loss(self.module(x), y.log())  # here

    def play(self, recorded, batch, replay, *, last):
        replay.backward_begins(loss := self.loss(*batch))
        loss.backward()
        replay.update_begins(self.optimizers[0])

    def train_bare(self, data):
        for batch in data:
            self.optimizers[0].zero_grad()
            self.loss(*batch).backward()
            self.optimizers[0].step()
        return self

    def train(self, data, guard):
        self.guard, self.driver = guard, StepDriver(guard, self)
        for index, batch in enumerate(data):
            self.driver.run(BatchPosition("train", self.step, batch_idx=index), MicroBatch(batch), ())
        return self

    def run_micro_batch(self, position, batch, args, is_changed):
        (optimizer,) = self.optimizers
        optimizer.zero_grad()
        self.driver.backward(torch.Tensor.backward, loss := self.loss(*batch))
        if not self.guard.before_update(optimizer)[0].drop:
            optimizer.step()
            self.guard.after_update(optimizer)
        self.step += 1
        return loss, False


def guard_for(loop, *, skips=True):
    guard = Guard(loop, Reporter(NoLogger()), Ledger(), DetectorSettings(), "incidents")
    if skips:
        guard.add(SkipStep(SkipState()))
    return guard


def data(negative_at=None):
    generator = torch.Generator().manual_seed(1)
    made = [(torch.randn(6, 3, generator=generator), torch.rand(6, 3, generator=generator) + 0.5) for _ in range(8)]
    if negative_at is not None:
        made[negative_at][1][2, 1] = -1
    return made


if __name__ == "__main__":
    guard = guard_for(loop := PlainLoop())
    loop.train(data(negative_at=4), guard)
    packages = sorted({name.partition(".")[0] for name in sys.modules})
    print(json.dumps({"incidents": list(map(dataclasses.asdict, guard.ledger.incidents)), "packages": packages}))
