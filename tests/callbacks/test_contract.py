"""What every callback promises."""

import copy
import pickle
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from kit import NAN, Toy, assert_same, batches, fit, fp16, loader, put, trainer
from lightning.pytorch.tuner import Tuner
from torch import nn

import lightning_nanwatch
from lightning_nanwatch import (
    AdamEpsTuner,
    GradNormLogger,
    NanDetector,
    NanWatch,
    NonFiniteError,
    NumericsLogger,
    OperatorRepair,
    PrecisionFallback,
    Rollback,
    SampleFilter,
    StepSkipper,
)
from lightning_nanwatch.reporting.publishing import published

CALLBACKS = [
    NanDetector,
    StepSkipper,
    NanWatch,
    PrecisionFallback,
    AdamEpsTuner,
    GradNormLogger,
    NumericsLogger,
    Rollback,
    OperatorRepair,
    SampleFilter,
]


class Noisy(Toy):
    def __init__(self):
        super().__init__(norm=lambda: nn.BatchNorm1d(3))

    def loss(self, x, y):
        return F.mse_loss(self.body(F.dropout(self.norm(x), 0.2, self.training)), y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(*batch))


@pytest.mark.parametrize("callback", CALLBACKS)
@pytest.mark.parametrize("options", [dict, lambda: fp16(2.0**20) | {"accumulate_grad_batches": 2, "logger": True}])
def test_a_healthy_run_is_bit_identical_and_silent(callback, options, caplog):
    def run(*callbacks):
        made = fit(Noisy(), batches(), *callbacks, validation=batches(), max_epochs=2, log_every_n_steps=2, **options())
        return made, torch.rand(())

    (watched, after_watched), (bare, after_bare) = run(pickle.loads(pickle.dumps(callback()))), run()
    assert_same(watched, bare)
    assert after_watched == after_bare
    assert not [record for record in caplog.records if record.name == "lightning_nanwatch"]


@pytest.mark.parametrize("order", [random.Random(seed).sample(CALLBACKS, len(CALLBACKS)) for seed in range(8)])
def test_any_order_rescues_once(order):
    callbacks = {callback: callback() for callback in order}
    watched = fit(Noisy(), batches(put(NAN)), *callbacks.values())
    assert_same(watched, fit(Noisy(), batches(put(NAN), without_bad=True)))
    assert [each.count for each in callbacks[NanDetector].incidents] == [1]
    assert callbacks[NanWatch].incidents == callbacks[NanDetector].incidents
    assert callbacks[StepSkipper].skipped_steps == 1


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_of_ours_outlives_the_run(fails):
    def attributes(made):
        loop = made.fit_loop.epoch_loop
        things = made.strategy, made.precision_plugin, loop, loop.automatic_optimization, made._logger_connector
        things += made.lightning_module, *made.lightning_module.modules(), *made.optimizers
        return [sorted(vars(thing)) for thing in things], len(made.optimizers[0]._optimizer_step_pre_hooks)

    made = trainer(watch := NanWatch(without=["StepSkipper", "Rollback"] * fails))
    with pytest.raises(NonFiniteError) if fails else torch.enable_grad():
        made.fit(Toy(), loader(batches(put(NAN))))
    assert made.callbacks == [watch]
    assert attributes(made) == attributes(fit(Toy(), batches()))
    shared = list(map(published, watch.incidents))
    assert copy.deepcopy(watch).incidents == pickle.loads(pickle.dumps(watch)).incidents == shared != []


def test_a_second_fit_is_watched_too():
    made = fit(model := Toy(), batches(put(NAN)), watch := NanWatch())
    made.fit_loop.max_epochs = 2
    made.fit(model, loader(batches(put(NAN))))
    assert [each.count for each in watch.incidents] == [2]


@pytest.mark.filterwarnings("error:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize("saved_by_parts", [False, True])
@pytest.mark.parametrize("resumed_by_parts", [False, True])
def test_state_is_kept_by_component_and_resumes_beside_other_callbacks(saved_by_parts, resumed_by_parts):
    def callbacks(by_parts):
        return [NanDetector(), StepSkipper()] if by_parts else [NanWatch()]

    fit(Toy(), batches(put(NAN)), *callbacks(saved_by_parts)).save_checkpoint("saved.ckpt")
    resumed = fit(Toy(), batches(put(NAN)), *callbacks(resumed_by_parts), ckpt_path="saved.ckpt", max_epochs=2)
    resumed.save_checkpoint("resumed.ckpt")
    state = torch.load("resumed.ckpt", weights_only=True)["callbacks"]
    assert state["StepSkipper"]["skipped_steps"] == 2
    assert [(each["step"], each["count"]) for each in state["NanDetector"]["incidents"]] == [(4, 2)]


def test_a_checkpoint_opens_without_this_package():
    fit(Toy(), batches(put(NAN)), NanWatch()).save_checkpoint("saved.ckpt")
    code = "import sys, torch; sys.modules['lightning_nanwatch'] = None; torch.load('saved.ckpt', weights_only=True)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_state_from_a_newer_release_is_refused_with_the_fix():
    with pytest.raises(ValueError, match="Upgrade lightning_nanwatch"):
        StepSkipper().load_state_dict({"version": 99})


def test_the_tuners_search_may_diverge():
    made = trainer(watch := NanWatch())
    model = Toy(optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    Tuner(made).lr_find(model, loader(batches(count=40)), max_lr=1e30, num_training=30, update_attr=False,
                        early_stop_threshold=None)  # fmt: skip
    assert not watch.incidents
    made.fit(model, loader(batches(put(NAN), count=40)))
    assert watch.incidents[0].phase == "input"


@pytest.mark.parametrize(
    ("callback", "argument", "value", "accepted"),
    [
        (NanDetector, "on_incident", "skip", "'raise', 'stop', 'warn'"),
        (NanDetector, "replay", "no", "True or False"),
        (NanDetector, "save", True, "'none', 'report'"),
        (NanDetector, "dirpath", 3, "a path"),
        (StepSkipper, "max_consecutive", 0, "at least 1"),
        (StepSkipper, "max_consecutive", 2.5, "an integer"),
        (StepSkipper, "hold_schedulers", 1, "True or False"),
        (PrecisionFallback, "to", "fp16", "'auto', 'bf16', 'fp32', 'layers'"),
        (PrecisionFallback, "patience", 0, "at least 1"),
        (PrecisionFallback, "window", 1, "at least 2"),
        (AdamEpsTuner, "adapt", "yes", "True or False"),
        (GradNormLogger, "norm_type", 0, "at least 1"),
        (GradNormLogger, "include", [3], "a glob pattern"),
        (NumericsLogger, "every_n_steps", 0, "at least 1 or None"),
        (Rollback, "max_host_gb", "8", "a number"),
        (Rollback, "max_rollbacks", -1, "at least 0"),
        (StepSkipper, "spike_sigma", NAN, "a number"),
        (NanWatch, "without", ["Skipper"], "'StepSkipper'"),
    ],
)
def test_a_bad_argument_names_the_accepted_values(callback, argument, value, accepted):
    with pytest.raises(ValueError, match=f"{argument}.*{accepted}"):
        callback(**{argument: value})


def test_the_exports_are_the_documented_interface():
    assert set(lightning_nanwatch.__all__) == {each.__name__ for each in CALLBACKS} | {
        "Incident",
        "LoopWatch",
        "NonFiniteError",
        "RunSummary",
        "watch_hf_trainer",
    }
