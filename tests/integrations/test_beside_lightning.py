"""Lightning's other features, with NanWatch beside them."""

import contextlib
import pickle
import signal

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, fp16, is_finite, loader, put, seed, trainer
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch import nn

from lightning_nanwatch import NanWatch, PrecisionFallback, Rollback


class Full(Toy):
    def __init__(self):
        super().__init__(backbone=lambda: nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))

    def loss(self, x, y):
        return F.mse_loss(self.body(self.backbone(x)), y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


FEATURES = {
    "checkpoint": lambda: (
        [callbacks.ModelCheckpoint(monitor="val_loss", save_last=True)],
        {"enable_checkpointing": True},
    ),
    "early stopping": lambda: ([callbacks.EarlyStopping("val_loss", min_delta=9, patience=1)], {}),
    "rate monitor": lambda: ([callbacks.LearningRateMonitor("step")], {}),
    "swa": lambda: ([callbacks.StochasticWeightAveraging(1e-2, swa_epoch_start=2)], {}),
    "finetuning": lambda: ([callbacks.BackboneFinetuning(1, train_bn=False)], {}),
    "accumulation": lambda: ([callbacks.GradientAccumulationScheduler({0: 3, 1: 1, 2: 2})], {}),
    "pruning": lambda: ([callbacks.ModelPruning("l1_unstructured", amount=0.2)], {}),
    "tqdm": lambda: ([callbacks.TQDMProgressBar()], {"enable_progress_bar": True}),
    "rich": lambda: ([callbacks.RichProgressBar()], {"enable_progress_bar": True}),
    "fast_dev_run": lambda: ([], {"fast_dev_run": 6}),
    "overfit_batches": lambda: ([], {"overfit_batches": 6}),
    "profiler": lambda: ([], {"profiler": "simple"}),
    "double": lambda: ([], {"precision": "64-true"}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("feature", FEATURES)
def test_healthy_is_bit_identical_and_silent_and_a_bad_batch_is_survived(feature, caplog):
    def run(data, *ours):
        theirs, options = FEATURES[feature]()
        options |= {"validation": batches(), "max_epochs": 3, "logger": True, "log_every_n_steps": 2}
        return fit(Full(), data, *theirs, *ours, **options)

    assert_same(run(batches(), NanWatch()), run(batches()))
    assert not [record for record in caplog.records if record.name == "lightning_nanwatch"]
    finished = run(batches(put(NAN)), watch := NanWatch())
    (incident,) = watch.incidents
    assert (incident.phase, incident.outcome) == ("input", "filtered" if incident.count >= 3 else "skipped")
    assert is_finite(finished.model)


def test_a_rollback_across_the_arrival_of_a_parameter_group():
    def poison(made, module, *_):
        if made.global_step == 11:
            module.body[0].weight.data.fill_(NAN)

    others = callbacks.BackboneFinetuning(1, train_bn=False), callbacks.LambdaCallback(on_train_batch_end=poison)
    finished = fit(model := Full(), batches(), *others, watch := NanWatch(), Rollback(every_n_steps=7), max_epochs=3)
    assert (watch.incidents[0].outcome, is_finite(model)) == ("rolled_back", True)
    assert len(finished.optimizers[0].param_groups) == 2


def test_several_training_dataloaders():
    class Two(Toy):
        def training_step(self, batch, batch_idx):
            return self.loss(*batch["clean"]) + self.loss(*batch["dirty"])

    trainer(watch := NanWatch()).fit(Two(), {"clean": loader(batches()), "dirty": loader(batches(put(NAN)))})
    assert [each.tensor for each in watch.incidents] == ['batch["dirty"][0]']


def test_the_search_for_a_batch_size():
    class Sized(Toy):
        batch_size = 2

        def train_dataloader(self):
            pairs = [pair for x, y in batches() for pair in zip(x, y, strict=True)]
            return torch.utils.data.DataLoader(pairs, self.batch_size)

    made = trainer(watch := NanWatch())
    assert Tuner(made).scale_batch_size(Sized(), max_trials=2) > 2
    assert made.callbacks == [watch]


def test_barebones():
    made = pl.Trainer(barebones=True, max_epochs=1, accelerator="cpu", callbacks=[watch := NanWatch()])
    made.fit(Toy(), loader(batches(put(NAN))))
    assert watch.incidents[0].outcome == "skipped"


@pytest.mark.parametrize("call", [2, 4, 6])  # a plain step, a sampled step with its hooks on, and the replay
def test_ctrl_c_leaves_nothing_behind_and_the_model_pickles(call):
    calls, handler = [], signal.getsignal(signal.SIGINT)

    def objective(model, x, y):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return F.mse_loss(model.body(x), y)

    seed()
    made = trainer(watch := NanWatch(), logger=True, log_every_n_steps=4)
    try:
        # Lightning 2.2 returns, and later ones exit: 2.5 by calling `exit`, which pytest's workers lack.
        with contextlib.suppress(SystemExit, NameError):
            made.fit(model := Toy(objective), loader(batches(put(NAN))))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (made.interrupted, len(calls), made.callbacks) == (True, call, [watch])
    assert not any(each._forward_hooks for each in model.modules())
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert "training_step" not in vars(made.strategy)
    model.objective = None
    assert is_finite(pickle.loads(pickle.dumps(model)))


def test_the_model_pickles_in_mid_run_with_layers_in_float32():
    class Bright(Toy):
        def on_train_epoch_end(self):
            assert pickle.loads(pickle.dumps(self.body))(torch.ones(1, 3)).isfinite().all()

    data = batches(put(1e5), bad=range(2, 8))
    fit(Bright(), data, fallback := PrecisionFallback(to="layers"), **fp16(1.0))
    assert fallback.state_dict()["layers"] == ["body.0"]
