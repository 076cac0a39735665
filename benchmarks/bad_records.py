"""What bad records cost: the time of a watched epoch with 2% of them, over a bare epoch's on clean data.

python benchmarks/bad_records.py time [batches]
python benchmarks/bad_records.py memory [guilty records]
"""

import resource
import statistics
import sys
import tempfile
import time

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import workloads
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanWatch, SampleFilter

BATCH, TOKENS = 64, 8


class Weighted(workloads.Classifier):
    """Each record has weights for its tokens, which are normalised. A NaN in them is bad data, and all zeros is 0/0."""

    def training_step(self, batch, batch_idx):
        inputs, labels, weights = batch
        losses = F.cross_entropy(self(inputs).transpose(1, 2), labels, reduction="none")
        return ((losses * weights).sum(1) / weights.sum(1)).mean()


class BesideABareRun(pl.Callback):
    """After every fourth batch, it times a bare step of a twin on a clean one. So both meet the same machine."""

    def __init__(self):
        self.twin = Weighted(workloads.transformer()[0]).to(workloads.DEVICE)
        self.optimizer, self.ratios = self.twin.configure_optimizers(), []
        self.batch = [each.to(workloads.DEVICE) for each in records(BATCH).tensors]

    def on_train_epoch_start(self, trainer, module):
        self.began, self.bare = time.process_time(), []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if batch_idx % 4 == 0:
            began = time.process_time()
            self.optimizer.zero_grad()
            (loss := self.twin.training_step(self.batch, 0)).backward()
            self.optimizer.step()
            loss.item()
            self.bare.append(time.process_time() - began)

    def on_train_epoch_end(self, trainer, module):
        watched = time.process_time() - self.began - sum(self.bare)
        self.ratios.append(watched / trainer.num_training_batches / statistics.mean(self.bare))


def records(count):
    return TensorDataset(*torch.randint(256, (2, count, TOKENS)), torch.ones(count, TOKENS))


def times(batches=300):
    for name, value in {"non-finite inputs": float("nan"), "finite inputs": 0.0}.items():
        torch.manual_seed(0)
        data, clock = records(batches * BATCH), BesideABareRun()
        data.tensors[2][::50] = value
        with tempfile.TemporaryDirectory() as folder:
            trainer = workloads.trainer([NanWatch(), clock], folder, max_epochs=2)
            trainer.fit(Weighted(workloads.transformer()[0]), DataLoader(data, BATCH, shuffle=True))
        print(f"{name}: {clock.ratios[0]:.2f} in the first epoch, {clock.ratios[1]:.2f} in the second", flush=True)


def memory(guilty=100_000):
    """The process's peak memory at each tenth of an epoch in which every fifth record is bad."""

    class Small(workloads.Classifier):
        def training_step(self, batch, batch_idx):
            return self(batch[0]).square().mean()

    def measure(trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % (len(data) // 10) == 0:
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            print(f"{trainer.global_step * 100:>7} guilty: {megabytes:.0f} MB", flush=True)

    inputs = torch.randn(5 * guilty, 4)
    inputs[::5, 2] = float("nan")
    data = DataLoader(TensorDataset(inputs), 500)
    callbacks = [own := SampleFilter(), NanWatch(), pl.callbacks.LambdaCallback(on_train_batch_end=measure)]
    with tempfile.TemporaryDirectory() as folder:
        workloads.trainer(callbacks, folder).fit(Small(nn.Linear(4, 1)), data)
    print(f"{len(own.records)} records are known")


if __name__ == "__main__":
    workloads.settle()
    {"time": times, "memory": memory}[sys.argv[1]](*map(int, sys.argv[2:]))
