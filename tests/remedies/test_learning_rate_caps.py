"""Which parameter groups are capped after a divergence, and what happens to a learning rate that is a tensor."""

import functools

import pytest
import torch
from kit import Toy, assert_same, batches, fit, scalars
from learning import Learner, gaussian, learn, squared, stepwise
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from torch import optim

from lightning_nanwatch import NanDetector, NanWatch, OperatorRepair, Rollback, StepSkipper
from lightning_nanwatch.remedies.divergence import safe_lr


def by_layer(kind, *rates, **options):
    def make(model):
        layers = [*model.net[::2], *filter(None, [model.spread])]
        return kind(
            [{"params": layer.parameters(), "lr": rate} for layer, rate in zip(layers, rates, strict=True)], **options
        )

    return make


def momentum(*rates):
    return by_layer(optim.SGD, *rates, momentum=0.9)


def capped(rollback):
    return {(index, position): rate for index, position, rate in rollback.state_dict()["ceiling"]["rates"]}


def rates_in_force(seen):
    """Adds, at each update, the rates that the first optimizer steps with."""

    def note(optimizer, args, kwargs):
        seen.append([float(group["lr"]) for group in optimizer.param_groups])

    return LambdaCallback(on_fit_start=lambda trainer, _: trainer.optimizers[0].register_step_post_hook(note))


@pytest.mark.parametrize(
    ("optimizer", "objective", "at_fault"),
    [
        (momentum(40.0, 0.03, 0.03), squared, [0]),
        (momentum(0.03, 9.0, 5.0), squared, [1, 2]),
        (by_layer(optim.AdamW, 5e-3, 5e-3, 5e-3, 8.0), gaussian, [3]),
    ],
    ids=["first layer", "two of three", "adam"],
)
def test_only_the_groups_that_diverge_are_capped(optimizer, objective, at_fault):
    make = functools.partial(Learner, optimizer, objective)
    finished = learn(make, NanWatch(), rollback := Rollback(), max_epochs=8)
    assert list(capped(rollback)) == [(0, position) for position in at_fault]
    assert rollback.rollbacks == 1
    assert finished.lightning_module.accuracy() > 0.85


def test_the_highest_rate_is_kept_if_its_group_bears_it_and_each_cap_is_reported(caplog):
    def objective(model, x, y):
        return squared(model, x, y) + 1e-4 * model.offset.square().sum()

    def optimizer(model):
        model.offset = torch.nn.Parameter(torch.ones(3))
        groups = [{"params": [model.offset], "lr": 100.0}, {"params": model.net.parameters(), "name": "net"}]
        return optim.SGD(groups, 3.0, momentum=0.9)

    seen, options = [], {"logger": TensorBoardLogger(".", "run", 0), "log_every_n_steps": 20, "max_epochs": 2}
    callbacks = (watch := NanWatch()), (rollback := Rollback()), rates_in_force(seen)
    learn(functools.partial(Learner, optimizer, objective), *callbacks, **options)
    cap = capped(rollback)[0, 1]
    assert seen[-1] == [100.0, cap]
    assert f"peak learning rate of {cap:g} for group 1 (net);" in watch.incidents[0].advice
    assert f"changed: the learning rate is held to {cap:g} for group 1 (net)\n" in caplog.text
    assert scalars("run/version_0", "nanwatch.rate_ceiling/optimizer0.group1")[39] == pytest.approx(cap)
    assert scalars("run/version_0", "nanwatch/rate_ceiling")[39] == pytest.approx(cap)


class TwoOptimizers(Learner):
    def __init__(self):
        super().__init__(None)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.zero_grad()
            self.manual_backward(squared(self, *batch))
            optimizer.step()

    def configure_optimizers(self):
        return optim.Adam(self.net[:4].parameters(), 1e-3), optim.SGD(self.net[4].parameters(), 12.0, momentum=0.9)


def test_one_optimizers_divergence_leaves_the_other_alone(caplog):
    finished = learn(TwoOptimizers, NanWatch(), rollback := Rollback(), max_epochs=5)
    assert list(capped(rollback)) == [(1, 0)]
    assert "for group 0 of optimizer 1" in caplog.text
    assert finished.lightning_module.accuracy() > 0.85


def test_without_replays_a_group_that_moves_its_weights_little_is_left_alone():
    callbacks = NanWatch(), NanDetector(replay=False), (rollback := Rollback())
    learn(functools.partial(Learner, momentum(1e-3, 1e-3, 30.0)), *callbacks, max_epochs=2)
    assert list(capped(rollback)) == [(0, 2)]


def with_a_harmless_group(lr):
    def objective(model, x, y):
        return squared(model, x, y) + 1e-4 * model.offset.square().sum()

    def optimizer(model):
        model.offset = torch.nn.Parameter(torch.ones(3))
        return optim.SGD([{"params": [model.offset]}, {"params": model.net.parameters()}], lr, 0.9)

    return functools.partial(Learner, optimizer, objective)


def test_groups_that_hold_one_tensor_as_their_learning_rate_have_one_cap():
    learn(with_a_harmless_group(torch.tensor(3.0)), NanWatch(), rollback := Rollback(), max_epochs=1)
    assert capped(rollback)[0, 0] == capped(rollback)[0, 1]


def test_no_trial_is_run_without_the_memory_for_it(monkeypatch):
    monkeypatch.setattr(safe_lr, "_COPIES", 1e15)
    learn(with_a_harmless_group(3.0), NanWatch(), rollback := Rollback(), max_epochs=1)
    assert list(capped(rollback)) == [(0, 0), (0, 1)]


def test_if_no_trial_diverges_every_group_that_moves_its_weights_much_is_capped():
    def optimizer(model):
        model.net = torch.nn.Linear(64, 10).to(model.device)
        return optim.Adam([{"params": [param]} for param in model.net.parameters()], 0.01)

    def wreck(made, model, batch, batch_idx):
        if made.global_step == 20:
            model.net.weight.data += 1.0

    callbacks = NanWatch(), (rollback := Rollback()), LambdaCallback(on_train_batch_start=wreck)
    learn(functools.partial(Learner, optimizer), *callbacks, max_epochs=2)
    assert list(capped(rollback)) == [(0, 0), (0, 1)]


def test_a_group_that_is_added_later_has_no_cap_and_its_own_divergence_costs_no_rollback():
    def unfreeze(trainer, model):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].add_param_group({"params": model.net[0].parameters(), "lr": 0.09})
        if trainer.current_epoch == 3:
            trainer.optimizers[0].param_groups[1]["lr"] = 1e4

    def optimizer(model):
        return optim.SGD(model.net[2:].parameters(), 9.0, momentum=0.9)

    seen, rollback = [], Rollback(max_rollbacks=1)
    callbacks = NanWatch(), rollback, LambdaCallback(on_train_epoch_start=unfreeze), rates_in_force(seen)
    learn(functools.partial(Learner, optimizer), *callbacks, max_epochs=4)
    assert seen[40] == [capped(rollback)[0, 0], 0.09]
    assert seen[40][0] < 0.09
    assert list(capped(rollback)) == [(0, 0), (0, 1)]
    assert rollback.rollbacks == 1


def test_a_tensor_rate_is_capped_in_place_and_survives_a_rollback_to_a_checkpoint():
    rate, seen = torch.tensor(4.0), []

    def optimizer(model):
        made = optim.SGD(model.parameters(), rate, momentum=0.9)
        made.register_step_post_hook(lambda *_: seen.append(rate.item()))
        return stepwise(made, optim.lr_scheduler.LinearLR(made, 0.005, total_iters=120))

    rollback, saver = (
        Rollback(max_host_gb=0, on_divergence="rollback"),
        ModelCheckpoint("saved", every_n_train_steps=3, save_top_k=-1),
    )
    options = {"enable_checkpointing": True, "max_epochs": 4}
    finished = learn(functools.partial(Learner, optimizer), NanWatch(), rollback, saver, **options)
    steps = finished.lr_scheduler_configs[0].scheduler.last_epoch
    assert finished.optimizers[0].param_groups[0]["lr"] is rate
    assert seen[-1] == pytest.approx(capped(rollback)[0, 0])
    assert rate.item() == pytest.approx(4.0 * (0.005 + 0.995 * steps / 120), rel=1e-4)


@pytest.mark.parametrize("make_rate", [float, torch.tensor])
@pytest.mark.parametrize("has_a_scheduler", [False, True])
def test_a_step_that_is_taken_again_decays_the_rate_once(make_rate, has_a_scheduler):
    rate = make_rate(0.5)

    class Decays(Toy):
        def training_step(self, batch, batch_idx):
            (optimizer := self.optimizers()).zero_grad()
            self.manual_backward((self.body(batch[0]) * batch[1]).square().sum(1).sqrt().mean())
            optimizer.step()
            if has_a_scheduler:
                self.lr_schedulers().step()
            else:
                optimizer.param_groups[0]["lr"] *= 0.5

        def configure_optimizers(self):
            made = optim.SGD(self.parameters(), rate)
            return [made], [optim.lr_scheduler.ExponentialLR(made, 0.5)] if has_a_scheduler else []

    (model := Decays()).automatic_optimization = False
    data = batches(lambda x, y: y[2].zero_(), bad=[3, 4, 5], count=7)
    finished = fit(model, data, repair := OperatorRepair())
    assert len(repair.repairs) == 1
    assert float(finished.optimizers[0].param_groups[0]["lr"]) == 0.5**8


def test_an_automatic_step_that_advances_its_own_scheduler_does_so_once():
    class Decays(Toy):
        def training_step(self, batch, batch_idx):
            self.schedule.step()
            return (self.body(batch[0]) * batch[1]).square().sum(1).sqrt().mean()

        def configure_optimizers(self):
            made = optim.SGD(self.parameters(), 0.5)
            self.schedule = optim.lr_scheduler.ExponentialLR(made, 0.5)
            return [made], [{"scheduler": self.schedule, "frequency": 100}]

    data = batches(lambda x, y: y[2].zero_(), bad=[3, 4, 5], count=7)
    finished = fit(Decays(), data, repair := OperatorRepair())
    assert len(repair.repairs) == 1
    assert finished.optimizers[0].param_groups[0]["lr"] == 0.5**8


@pytest.mark.parametrize("bad", [1, 5])
def test_a_skipped_manual_step_keeps_the_rate_with_its_scheduler(bad):
    class Decays(Toy):
        def training_step(self, batch, batch_idx):
            (optimizer := self.optimizers()).zero_grad()
            self.manual_backward(self.body(batch[0]).square().mean())
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), 0.5)

    (model := Decays()).automatic_optimization = False
    finished = fit(model, batches(lambda x, y: x.fill_(torch.nan), bad=[bad], count=7), StepSkipper())
    assert finished.optimizers[0].param_groups[0]["lr"] == 0.5**8


def test_the_trials_behind_a_mere_report_change_no_bit():
    def optimizer(model):
        model.net.insert(1, torch.nn.Sequential(torch.nn.BatchNorm1d(48), torch.nn.Dropout(0.1)).to(model.device))
        made = optim.AdamW([{"params": model.net[:3].parameters()}, {"params": model.net[3:].parameters()}], 3e-3)
        return stepwise(made, optim.lr_scheduler.LambdaLR(made, [lambda _: 1, lambda step: 1 if step < 40 else 500]))

    make = functools.partial(Learner, optimizer)
    bare = learn(make, max_epochs=5)
    warned = learn(make, watch := NanWatch(), Rollback(on_divergence="warn"), max_epochs=5)
    assert "for group 1;" in watch.incidents[0].advice
    assert "group 0" not in watch.incidents[0].advice
    assert_same(warned, bare)
