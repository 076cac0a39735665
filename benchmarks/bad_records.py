"""What bad records cost: the time of a watched epoch with 2% of them, over a bare epoch's on clean data.

python benchmarks/bad_records.py time [batches]
python benchmarks/bad_records.py memory [guilty records]
"""

import sys
import tempfile
import time
import tracemalloc

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
import workloads
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nanwatch import NanWatch, SampleFilter

BATCH, TOKENS = 64, 16


class Weighted(workloads.Classifier):
    """Each record has weights for its tokens, which are normalised. A NaN in them is bad data, and all zeros is 0/0."""

    def training_step(self, batch, batch_idx):
        inputs, labels, weights = batch
        losses = F.cross_entropy(self(inputs).transpose(1, 2), labels, reduction="none")
        return ((losses * weights).sum(1) / weights.sum(1)).mean()


class Clock(pl.Callback):
    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, trainer, module):
        self.began = time.process_time()

    def on_train_epoch_end(self, trainer, module):
        self.epochs.append(time.process_time() - self.began)


def epochs(batches, spoiled_with, callbacks):
    torch.manual_seed(0)
    count, net = batches * BATCH, workloads.transformer()[0]
    weights = torch.ones(count, TOKENS)
    if spoiled_with is not None:
        weights[::50] = spoiled_with
    data = DataLoader(TensorDataset(*torch.randint(256, (2, count, TOKENS)), weights), BATCH, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        workloads.trainer([*callbacks, clock := Clock()], folder, max_epochs=2).fit(Weighted(net), data)
    return clock.epochs


def times(batches=100):
    clean = epochs(batches, None, [])
    for name, value in {"non-finite inputs": float("nan"), "finite inputs": 0.0}.items():
        first, second = (ours / bare for ours, bare in zip(epochs(batches, value, [NanWatch()]), clean, strict=True))
        print(f"{name}: {first:.2f} in the first epoch, {second:.2f} in the second")


def memory(guilty=100_000):
    """Python's own memory at each tenth of an epoch in which every fifth record is bad."""

    class Small(workloads.Classifier):
        def training_step(self, batch, batch_idx):
            return self(batch[0]).square().mean()

    def measure(trainer, module, outputs, batch, batch_idx):
        if (batch_idx + 1) % (len(data) // 10) == 0:
            print(
                f"{trainer.global_step * 100:>7} guilty: {tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB", flush=True
            )

    inputs = torch.randn(5 * guilty, 4)
    inputs[::5, 2] = float("nan")
    data = DataLoader(TensorDataset(inputs), 500)
    callbacks = [own := SampleFilter(), NanWatch(), pl.callbacks.LambdaCallback(on_train_batch_end=measure)]
    tracemalloc.start()
    with tempfile.TemporaryDirectory() as folder:
        workloads.trainer(callbacks, folder).fit(Small(nn.Linear(4, 1)), data)
    print(f"{len(own.records)} records are known")


if __name__ == "__main__":
    workloads.settle()
    {"time": times, "memory": memory}[sys.argv[1]](*map(int, sys.argv[2:]))
