"""The same callbacks under ``import pytorch_lightning as pl``."""

import subprocess
import sys

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from kit import NAN, batches, loader, put, scalars, texts
from pytorch_lightning.cli import LightningCLI
from torch import nn

from lightning_nanwatch import NanDetector, NanWatch
from lightning_nanwatch.cli import main

QUIET = {"accelerator": "cpu", "max_epochs": 1, "enable_progress_bar": False, "enable_model_summary": False}


class Standalone(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self.layer(batch[0]) / 1e4, batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("score", batch[1].log().mean())

    def train_dataloader(self):
        return loader(batches(put(NAN)))

    def val_dataloader(self):
        return loader(batches(put(-1.0, into="y")))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_its_trainer_plugins_loggers_and_checkpoints_and_the_replay_command(monkeypatch):
    plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    watch = NanWatch(without=["SampleFilter"])
    callbacks = [watch, NanDetector(save="replay"), pl.callbacks.ModelCheckpoint(monitor="score")]
    trainer = pl.Trainer(callbacks=callbacks, plugins=[plugin], log_every_n_steps=2, **QUIET)
    trainer.fit(Standalone(), loader(batches(put(1e5), bad=range(3, 8))))
    assert [(each.stage, each.outcome) for each in watch.incidents] == [("train", "fallback"), ("validate", "reported")]
    assert isinstance(trainer.precision_plugin, pl.plugins.MixedPrecision)
    assert trainer.precision == "bf16-mixed"
    assert scalars(trainer.log_dir, "nanwatch.activation_max/layer")[7] > 1000
    assert "overflow" in texts(trainer.log_dir, "nanwatch/incident")[0]
    assert main(["replay", ".", "--model", f"{__file__}:Standalone"]) == 1


def test_its_cli(monkeypatch):
    pytest.importorskip("jsonargparse")
    monkeypatch.setattr("sys.argv", ["cli.py"])
    arguments = ["fit", "--trainer.callbacks+=lightning_nanwatch.NanWatch", "--trainer.precision=16-true"]
    trainer = LightningCLI(Standalone, trainer_defaults=QUIET, args=arguments, seed_everything_default=0).trainer
    assert [each.phase for each in trainer.callbacks[0].incidents] == ["setup", "input"]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_importing_ours_leaves_lightnings_messages_with_the_users_logger(package):
    code = (
        f"import logging, {package} as pl, lightning_nanwatch; logging.getLogger({package!r}).setLevel('ERROR');"
        "pl.Trainer(accelerator='cpu', logger=False)"
    )
    assert (
        "GPU available"
        not in subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr.decode()
    )
