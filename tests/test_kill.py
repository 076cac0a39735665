"""SIGKILL at random moments of a run that writes an incident on every other step."""

import random
import time
from pathlib import Path

import forks
import pytest
import torch
from kit import NAN, Toy, batches, fit, fp16, put
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_nanwatch import AdamEpsTuner, NanDetector, NanWatch, PrecisionFallback, StepSkipper
from lightning_nanwatch.reporting import incident_files


class Troubled(Toy):
    """Overflows float16, has gradients far below eps, and gets each bad input under another name."""

    def training_step(self, batch, batch_idx):
        x, y = batch[batch_idx]
        return self.loss(x + self.body(x * 1e5) * 1e-9, y) * 1e-13


def data():
    return [{index: batch} for index, batch in enumerate(batches(put(NAN), bad=range(31, 999, 3), count=999))]


def callbacks():
    return NanDetector(save="replay", dirpath="saved"), StepSkipper(), PrecisionFallback(), AdamEpsTuner(), NanWatch()


def train():
    forks.settle()
    torch.set_num_threads(1)
    saving = ModelCheckpoint("checkpoints", "{step:04d}", every_n_train_steps=10, save_top_k=-1)
    fit(Troubled(), data(), *callbacks(), saving, enable_checkpointing=True, **fp16())


@pytest.mark.parametrize("seed", range(6))
def test_the_files_are_readable_and_the_run_resumes_as_it_was(seed):
    process = forks.CONTEXT.Process(target=exec, args=("import test_kill; test_kill.train()",))
    process.start()
    try:
        while process.is_alive() and len(list(Path().glob("checkpoints/*.ckpt"))) < 4:
            time.sleep(0.01)
        time.sleep(random.Random(seed).random() * 0.2)
        while seed % 2 and process.is_alive() and not Path("saved/.draft-0").exists():
            pass  # half of the kills come during a write
        assert process.is_alive()
    finally:
        process.kill()
        process.join()
    folders = incident_files.incident_folders("saved")
    assert len([incident_files.read_incident(folder) for folder in folders]) > 3
    assert [incident_files.read_replay(folder)["batches"] for folder in folders if incident_files.has_replay(folder)]

    class Look(Callback):
        def on_train_start(self, trainer, module):
            self.seen = trainer.precision, trainer.optimizers[0].param_groups[0]["eps"], parts[1].skipped_steps
            trainer.should_stop = True

    path = sorted(Path("checkpoints").glob("*.ckpt"))[-2]  # the newest is Lightning's to keep whole, not ours
    steps, parts = torch.load(path)["global_step"], callbacks()
    fit(Troubled(), data(), *parts, look := Look(), ckpt_path=path, **fp16())
    assert look.seen == ("bf16-mixed", 1e-16, 2 + len(range(31, steps, 3)))
