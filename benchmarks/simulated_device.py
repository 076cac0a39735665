"""What NanWatch asks of the tests' simulated accelerator: launches, waits and memory. They are counts, not times."""

import argparse
import gc
import os
import sys
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import torch
import workloads
from torch.utils.data import DataLoader

from lightning_nanwatch import NanWatch

STEPS = {"usual": 5, "logged": 6}


class Meter(pl.Callback):
    """From the start of one batch to the start of the next."""

    def __init__(self, card):
        gc.collect()
        self.card, self.others, self.steps = card, card.allocated, {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.steps[batch_idx - 1] = self.card.launches, self.card.waits, self.card.peak - self.others
        self.card.start_counting()


def measure(hardware, workload, callbacks):
    meter, (module, batch) = Meter(hardware.simulator.card), workloads.make(workload)
    module.configure_optimizers = lambda: torch.optim.AdamW(module.parameters(), foreach=True)  # as CUDA would choose
    with tempfile.TemporaryDirectory() as folder:
        options = hardware.trainer_options() | {"log_every_n_steps": STEPS["logged"] + 1}
        trainer = workloads.trainer([*callbacks, meter], folder, **options)
        trainer.fit(module, DataLoader([batch()] * (STEPS["logged"] + 2), batch_size=None))
    return meter.steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", choices=workloads.WORKLOADS, nargs="+")
    chosen = parser.parse_args().workloads
    os.environ["NANWATCH_DEVICE"] = "simulated"
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    import hardware

    workloads.settle()
    for workload in chosen:
        bare, watched = measure(hardware, workload, []), measure(hardware, workload, [NanWatch()])
        for label, step in STEPS.items():
            (launches, waits, peak), (our_launches, our_waits, our_peak) = bare[step], watched[step]
            print(
                f"{workload}, {label} step: {our_launches - launches:+} launches to {launches}, "
                f"{our_waits - waits:+} waits, {our_peak / peak:.3f} of a peak of {peak / 1e6:.1f} MB"
            )
