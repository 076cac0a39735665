"""A training loop without Lightning, guarded through a ``Loop`` of its own. Run as a script, it prints one rescue."""

import dataclasses
import json
import sys

import torch
import torch.nn.functional as F
from torch import nn

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.base.ranks import Ranks
from lightning_nanwatch.guard.guard import Guard
from lightning_nanwatch.guard.policy import Policy
from lightning_nanwatch.guard.verdicts import Stop
from lightning_nanwatch.remedies.skip import Skip, Skips
from lightning_nanwatch.replay.loop import Loop, Precision
from lightning_nanwatch.reporting.ledger import Ledger
from lightning_nanwatch.reporting.loggers import Sink
from lightning_nanwatch.reporting.reporter import Reporter
from lightning_nanwatch.state.recorded_batch import BatchPosition, MicroBatch


class Float32(Precision):
    pass


class NoLogger(Sink):
    step = 0


class PlainLoop(Loop):
    module, optimizers, step = None, (), 0
    ranks, precision = Ranks(torch.device("cpu")), Float32()

    def __init__(self):
        torch.manual_seed(0)
        self.module = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.optimizers = [torch.optim.Adam(self.module.parameters(), 1e-2)]

    def loss(self, x, y):
        return F.mse_loss(self.module(x), y.log())  # here

    def play(self, record, batch, take, *, last):
        take.backward_begins(loss := self.loss(*batch))
        loss.backward()
        take.update_begins(self.optimizers[0])

    def train_bare(self, data):
        for batch in data:
            self.optimizers[0].zero_grad()
            self.loss(*batch).backward()
            self.optimizers[0].step()
        return self

    def train(self, data, guard):
        (optimizer,) = self.optimizers
        for index, batch in enumerate(data):
            with Patches() as patches:
                portion = guard.begin_batch(
                    BatchPosition("train", self.step, batch_idx=index), MicroBatch(batch), (), patches
                )
                optimizer.zero_grad()
                guard.saw_loss(loss := self.loss(*portion.batch))
                loss.backward()
                if not guard.before_update(optimizer, None)[0].drop:
                    optimizer.step()
                    guard.after_update(optimizer)
            self.step += 1
            if isinstance(outcome := guard.end_batch(more_follow=False), Stop):
                raise outcome.error
        return self


def guard_for(loop, *, skips=True):
    guard = Guard(loop, Reporter(NoLogger()), Ledger(), Policy(), "incidents")
    if skips:
        guard.crew.add(Skip(Skips()))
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
