"""Lightning puts in a DistributedSampler, and gives it the epoch."""

from pathlib import Path

import lightning.pytorch as pl
import torch
from jobs import spread
from kit import Toy, seed, trainer
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.lightning.loaders import Loaders


def run(rank, watches):
    class Note(pl.Callback):
        def setup(self, trainer, module, stage):
            self.loaders = watches and Loaders(trainer, patches)

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            held.append(batch[0][:, 0].int().tolist())
            if watches:
                named.append([record.value for record in self.loaders.samples(batch, "train").ids()])

    held, named, x = [], [], torch.arange(16.0)[:, None].expand(16, 3)
    with Patches() as patches:
        made = trainer(Note(), max_epochs=2, **spread("ddp") | {"use_distributed_sampler": True})
        seed()
        made.fit(Toy(), DataLoader(TensorDataset(x, x), 4, shuffle=True))
    return held, named


def test_each_rank_names_its_own_samples_in_the_order_of_a_bare_run(job, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    for (bare, _), (held, named) in zip(job.run(run, False), job.run(run, True), strict=True):
        assert named == held == bare
        assert bare[:2] != bare[2:]
