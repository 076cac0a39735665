"""The table of patches is the whole truth, and DeepSpeed stays in its adapter."""

import re
from pathlib import Path

import pytest
import torch
from kit import NAN, Toy, batches, fit, fp16, loader, put, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from retries import CountedByHand, bright, cleaning

import lightning_nanwatch
from lightning_nanwatch import NanDetector, NanWatch, StepSkipper
from lightning_nanwatch.base.patches import Patches
from lightning_nanwatch.integrations.lightning import internals, patch_table

PACKAGE = Path(lightning_nanwatch.__file__).parent
SOURCES = {file.relative_to(PACKAGE).as_posix(): file.read_text() for file in PACKAGE.rglob("*.py")}


class Everything(Toy):
    def __init__(self):
        super().__init__()
        self.body[0].weight.data.mul_(4)
        self.body[1] = torch.nn.ReLU()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(*batch))

    def predict_step(self, batch, batch_idx):
        return self.body(batch[0])


def test_every_entry_is_used_and_names_something_that_lightning_has(monkeypatch):
    used, missing, resolved = set(), set(), patch_table.PATCHES.resolved

    def noting(root, path):
        owner, name = resolved(root, path)
        (used if hasattr(owner, name) else missing).add(path)
        return owner, name

    monkeypatch.setattr(patch_table.PATCHES, "resolved", noting)
    overflowing, checkpoints = batches(bright), {"enable_checkpointing": True}
    finished = fit(
        Everything(), overflowing, NanWatch(), ModelCheckpoint(), validation=overflowing, **checkpoints, **fp16()
    )
    finished.test(Everything(), loader(overflowing), verbose=False)
    finished.predict(Everything(), loader(overflowing))
    fit(CountedByHand(), batches(put(NAN)), cleaning(), StepSkipper())
    fit(Toy(), batches(count=1), NanWatch(), precision="16-true")
    fit(Everything(), batches(), cleaning(), validation=batches(put(NAN)))
    fit(Toy(), batches(put(NAN)), NanDetector(on_incident="stop"))
    fit(Toy(), batches(), NanWatch(), logger=CSVLogger("."), log_every_n_steps=2)
    internals.send_to_parent(trainer(strategy="ddp_spawn", devices=2), dict)
    assert missing == {"trainer._nanwatch"}
    assert patch_table.PATCHES.keys() - used - missing == set()


def test_a_patch_that_is_not_in_the_table_is_refused():
    with pytest.raises(KeyError, match="not in the table"):
        patch_table.replace(Patches(), fit(Toy(), batches(count=1)), "trainer.strategy.barrier", None)


def test_the_adapter_and_the_callbacks_patch_through_the_table_alone():
    by_hand = re.compile(r"\b(?:patches|meanwhile|own)\w*\.(?:set|wrap)\(|\.\w+ = (?:lambda|functools\.partial)")
    on_self = re.compile(r"(self|session)\.\w+ = ")
    lightnings = [name for name in SOURCES if name.startswith(("integrations/lightning/", "callbacks/"))]
    assert [name for name in lightnings if by_hand.search(on_self.sub("", SOURCES[name]))] == []
    assert by_hand.search(SOURCES["base/patches.py"])


def test_deepspeed_is_named_only_in_its_adapter_and_where_that_is_imported():
    own_import = re.compile(r"^from lightning_nanwatch\.integrations\.deepspeed\b.*", re.MULTILINE)
    elsewhere = {name: text for name, text in SOURCES.items() if not name.startswith("integrations/deepspeed/")}
    assert [name for name, text in elsewhere.items() if "deepspeed" in own_import.sub("", text).lower()] == []
