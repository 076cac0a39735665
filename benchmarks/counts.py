"""What NanWatch adds to a healthy step on two DDP processes: host reads, collectives and operators.

On CPUs a logged step reads more than it would from a GPU, since it takes a shorter way where a read is free.
simulated_device.py counts the way that an accelerator takes.
"""

import argparse
import contextlib
import tempfile
from collections import Counter

import lightning.pytorch as pl
import workloads
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch

STEPS = {"unsampled": 12, "logged": 14}
READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "equal", "nonzero", "cpu"}
COLUMNS = ("host reads", "collectives", "operators")


class Reads(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts["host reads"] += getattr(func, "__name__", "") in READS
        return func(*args, **(kwargs or {}))


class Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts["collectives" if "c10d" in func.namespace else "operators"] += not func.is_view
        return func(*args, **(kwargs or {}))


class Counting(pl.Callback):
    """From the start of one batch to the start of the next."""

    def __init__(self):
        self.counts, self.modes = {step: Counter() for step in STEPS.values()}, contextlib.ExitStack()

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.modes.close()
        for mode in (Reads, Operators) if batch_idx in self.counts else ():
            self.modes.enter_context(mode(self.counts[batch_idx]))


def count(workload, callbacks):
    (module, batch), counting = workloads.make(workload), Counting()
    options = {"accelerator": "cpu", "strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    with tempfile.TemporaryDirectory() as folder:
        trainer = workloads.trainer([*callbacks, counting], folder, log_every_n_steps=STEPS["logged"] + 1, **options)
        trainer.fit(module, DataLoader([batch()] * (STEPS["logged"] + 2), batch_size=None))
    return counting.counts, trainer.is_global_zero


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=workloads.WORKLOADS)
    workload = parser.parse_args().workload
    workloads.settle()
    (bare, _), (watched, prints) = count(workload, []), count(workload, [NanWatch()])
    for label, step in STEPS.items() if prints else ():
        added = ", ".join(f"{watched[step][each] - bare[step][each]:+} {each}" for each in COLUMNS)
        print(f"{workload}, {label} step: {added} (a bare step has {bare[step]['operators']:,})")
