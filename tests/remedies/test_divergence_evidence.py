"""What counts as a divergence, on runs whose weights and losses follow a script."""

import re

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from kit import INF, Toy, batches, fit, put
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn, optim

from lightning_nanwatch import NanDetector, NanWatch, Rollback, StepSkipper
from lightning_nanwatch.remedies.divergence import policy

LEARNT = [0.97, 0.98, 0.99] + [1.0] * 27
"""The sizes of 30 steps, in which the loss falls from 3 to 1."""


class Follow(optim.Optimizer):
    def __init__(self, weight, sizes):
        super().__init__([weight], {"lr": 1.0})
        self.next_size = iter(sizes).__next__

    def step(self, closure):
        closure()
        self.param_groups[0]["params"][0].data.fill_(self.next_size())


class Scripted(pl.LightningModule):
    """Each update sets the weights to the next of ``sizes``. Their size alone decides the loss."""

    def __init__(self, sizes, high=2.5, high_above=1.1, nan_above=1e9, low=lambda size: 1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.full((4,), sizes[0]))
        self.configure_optimizers = lambda: Follow(self.weight, [*sizes[1:], *sizes[-1:] * len(sizes)])
        self.high, self.high_above, self.nan_above, self.low = high, high_above, nan_above, low

    def training_step(self, batch, batch_idx):
        size = self.weight.detach().mean()
        loss = self.high if size > self.high_above else self.low(size) + 2 * (size < 1)
        checked = (self.nan_above - self.weight.mean()).sqrt()
        return loss + (self.weight - self.weight.detach()).sum() * (1 + 0 * batch[0].sum()) + 0 * checked

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", (5 - self.weight.mean()).sqrt(), batch_size=6)


def run(sizes, *callbacks, spoil=None, validation=None, options=None, **script):
    """The incidents of the first callback."""
    data = batches(spoil, bad=[len(sizes) - 1], count=len(sizes))
    fit(Scripted(sizes, **script), data, *callbacks, validation=validation, **options or {})
    return callbacks[0].incidents


def kinds(incidents):
    return [incident.kind for incident in incidents]


def watch():
    return NanWatch(without=["OperatorRepair"])


@pytest.mark.parametrize(
    ("sizes", "high", "kind"),
    [
        ([1.2], 100.0, "divergence"),
        ([1.2] * 10, 2.5, "divergence"),
        ([1.2], 2.5, "domain"),
        ([1.8], 2.5, "divergence"),
    ],
    ids=["exploded", "high for long", "one hard batch", "high, with larger weights"],
)
def test_a_nan_ends_a_divergence_only_after_enough_of_a_rise(sizes, high, kind):
    last = sizes[-1] + 0.1
    assert kinds(run([*LEARNT, *sizes, last], watch(), high=high, nan_above=last - 0.05)) == [kind]


def test_a_loss_cannot_be_said_to_explode_before_its_noise_is_known():
    assert kinds(run([1.0, 1.0, 1.2, 1.3], watch(), high=100.0, nan_above=1.25)) == ["domain"]


@pytest.mark.parametrize(("high", "kind"), [(100.0, "divergence"), (2.5, "domain")])
def test_without_a_replay_weights_that_have_doubled_need_a_loss_that_has_exploded(high, kind):
    found = run([*LEARNT, 2.0, 2.1], NanDetector(replay=False, on_incident="stop"), high=high, nan_above=2.05)
    assert (kinds(found) == ["divergence"]) is (kind == "divergence")


def test_a_nan_in_the_batch_is_no_divergence_however_the_weights_have_grown():
    detector = NanDetector(replay=False, on_incident="stop")
    assert kinds(run([*LEARNT, 20.0, 20.0], detector, spoil=put(torch.nan), high=100.0)) == ["bad_data"]


def test_a_nan_in_validation_is_reported_as_itself():
    assert kinds(run([*LEARNT, 20.0, 20.0], watch(), validation=batches(count=1), high=100.0)) == ["domain"]


def test_weights_that_grow_fast_in_the_first_steps_are_not_held_against_a_later_nan():
    sizes = [1.0, 1.0, 3.0, 4.0, *[5.0] * 16, 5.1]
    assert kinds(run(sizes, watch(), high_above=INF, nan_above=5.05)) == ["domain"]


def test_weights_that_grew_long_before_the_loss_rose_are_wrecked_all_the_same():
    sizes = [*LEARNT, *(1.0 + 0.4 * step for step in range(75)), *[32.0] * 24]
    (incident,) = run(sizes, watch(), Rollback(on_divergence="warn"), high_above=31.0)
    assert incident.kind == "divergence"


@pytest.mark.parametrize(("high", "counts"), [(100.0, [1]), (2.5, [])], ids=["exploded", "high"])
def test_a_finite_loss_with_weights_that_have_doubled_is_reported_once_and_only_if_it_has_exploded(high, counts):
    found = run([*LEARNT, *[2.0] * 62], watch(), Rollback(on_divergence="warn"), high=high)
    assert [incident.count for incident in found] == counts


@pytest.mark.parametrize(("high", "outcomes"), [(3.0, ["rolled_back"]), (2.0, [])], ids=["all", "half"])
def test_without_growth_a_model_is_lost_only_if_it_has_lost_all_that_it_had_learnt(high, outcomes):
    found = run([*LEARNT, *[1.2] * 95], watch(), high=high)
    assert [incident.outcome for incident in found] == outcomes


def test_a_huge_first_loss_does_not_hide_a_later_divergence():
    sizes, callbacks = [0.9, *LEARNT, *[2.0] * 40], (watch(), Rollback(on_divergence="warn"))
    assert kinds(run(sizes, *callbacks, high=100.0, low=lambda size: 1e6 if size < 0.95 else 1.0)) == ["divergence"]


def test_weights_that_are_wrecked_for_a_few_steps_only_are_left_alone():
    assert not run([*LEARNT, *[20.0] * 9, *[1.0] * 10], watch())


def test_an_infinite_loss_with_finite_gradients_needs_wrecked_weights_to_be_a_divergence():
    assert "divergence" not in kinds(run([*LEARNT, 4.0, 4.0], watch(), high=INF))


def test_a_model_that_had_learnt_nothing_has_not_died():
    assert not run([*[1.0] * 30, *[1.2] * 95], watch(), high=3.0, high_above=1.1)


def test_a_relapse_is_rolled_back_at_once_and_no_less_far(caplog):
    sizes = [*LEARNT, 4.0, 4.1, *[1.05] * 60, *[4.0] * 40]
    (incident,) = run(sizes, watch(), Rollback(every_n_steps=10), high=100.0, nan_above=4.05)
    assert (incident.count, incident.outcome) == (2, "rolled_back")
    first, second = map(int, re.findall(r"rolled back to step (\d+)", caplog.text))
    assert second <= first


def test_a_checkpoint_from_after_the_best_loss_serves_if_there_is_no_earlier_one():
    callbacks = watch(), Rollback(max_host_gb=0), ModelCheckpoint("saved", every_n_train_steps=35)
    sizes, options = [*LEARNT[:20], *[1.05] * 20, 4.0, 20.0], {"enable_checkpointing": True}
    (incident,) = run(sizes, *callbacks, options=options, nan_above=10.0, low=lambda size: size)
    assert (incident.kind, incident.outcome) == ("divergence", "rolled_back")


def test_a_cap_waits_longer_before_it_rises_to_near_the_learning_rate_that_diverged(monkeypatch, caplog):
    monkeypatch.setattr(policy, "CALM", 10)
    run([*LEARNT, 20.0, *[1.0] * 70], watch(), nan_above=10.0)
    assert re.findall(r"after (\d+) calm steps", caplog.text) == ["10", "10", "40"]


@pytest.mark.parametrize(("waits", "counts"), [(20, [1]), (220, [])], ids=["soon after", "long after"])
def test_weights_that_grow_behind_an_infinite_loss_are_judged_only_beside_a_recent_finite_one(waits, counts):
    found = run([*LEARNT, *[1.2] * waits, *[20.0] * 60], watch(), Rollback(on_divergence="warn"), high=INF)
    assert [incident.count for incident in found if incident.kind == "divergence"] == counts


def test_the_learning_rate_that_is_named_is_the_one_in_force_behind_an_infinite_loss():
    callbacks = watch(), Rollback(on_divergence="warn"), at_step(45, set_lr(7.0))
    found = run([*LEARNT, *[1.2] * 20, *[20.0] * 40], *callbacks, high=INF)
    assert "at a learning rate of 7," in found[-1].cause


def sgd(lr):
    return lambda parameters: optim.SGD(parameters, lr)


def deep_and_linear(objective=None, lr=0.02):
    model = Toy(objective, sgd(lr))
    model.body[1] = nn.Identity()
    return model


def at_step(step, change):
    return LambdaCallback(on_train_batch_start=lambda made, model, _, index: index == step and change(made, model))


def set_lr(lr):
    return lambda made, _: made.optimizers[0].param_groups[0].update(lr=lr)


def test_a_spike_that_is_skipped_stays_a_spike():
    callbacks = watch(), StepSkipper(spike_sigma=6), Rollback(on_divergence="warn"), at_step(60, set_lr(100.0))
    fit(deep_and_linear(), batches(count=63), *callbacks)
    assert [(incident.kind, incident.outcome) for incident in callbacks[0].incidents] == [("spike", "skipped")]


def test_weights_that_a_hook_has_scaled_are_not_the_learning_rates_doing():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) + 0 * (3 - model.large.mean()).sqrt()

    model = Toy(objective, sgd(0.05), large=lambda: nn.Parameter(torch.ones(400)))
    scale = at_step(30, lambda _, model: model.large.data.mul_(4))
    fit(model, batches(count=31), detector := NanDetector(on_incident="stop"), scale)
    assert kinds(detector.incidents) == ["domain"]


@pytest.mark.parametrize(("step", "lr"), [(20, 1.0), (0, 0.1), (0, 10.0)])
def test_a_hard_sample_is_not_accused_of_a_spike_that_the_weights_have_made(step, lr):
    data = batches(put(150.0, into="y", at=2), bad=[0], count=1) * 40
    fit(deep_and_linear(lr=1e-5), data, watched := watch(), at_step(step, set_lr(lr)))
    assert kinds(watched.incidents) == ["divergence"]


@pytest.mark.parametrize(("rows", "is_named"), [(1, True), (2, False), (6, False)])
def test_no_sample_is_named_if_much_of_a_batch_has_wrecked_the_weights(rows, is_named):
    data = batches(put(300.0, at=slice(rows)), bad=[20], count=40)
    fit(deep_and_linear(), data, detector := NanDetector(on_incident="stop"))
    (incident,) = detector.incidents
    assert (incident.kind, incident.onset) == ("outlier", 20)
    assert ("came from" in incident.cause) is is_named


def test_after_an_outlier_gradients_that_stay_large_are_the_new_level():
    def objective(model, x, y):
        return F.mse_loss(model.body(x), y) * (1000 if model.trainer.fit_loop.epoch_loop.batch_idx >= 50 else 1)

    data, callbacks = batches(put(300.0, at=0), bad=[20], count=70), (watch(), StepSkipper(), at_step(50, set_lr(2e-5)))
    fit(deep_and_linear(objective), data, *callbacks)
    assert callbacks[1].skipped_steps == 1 + 3
