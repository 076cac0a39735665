"""With Adam, a learning rate that is too high leaves every number finite, and the model lost."""

import functools
import re

import pytest
import torch
from kit import Toy, assert_same, batches, fit, put
from learning import Learner, entropy, learn, squared, stepwise
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn, optim

from lightning_nanwatch import NanDetector, NanWatch, Rollback
from lightning_nanwatch.remedies.divergence import policy


def with_schedule(schedule, objective=entropy):
    def optimizer(model):
        made = optim.Adam(model.parameters(), 1.0)
        return stepwise(made, optim.lr_scheduler.LambdaLR(made, schedule))

    return functools.partial(Learner, optimizer, objective)


SCHEDULES = {
    "from the first step": lambda step: 1.0,
    "a warm-up": lambda step: min((step + 1) / 80, 1) * 2,
    "a jump": lambda step: 5e-3 if step < 50 else 0.5,
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_lost_model_is_rolled_back_by_default(name):
    finished = learn(with_schedule(SCHEDULES[name]), watch := NanWatch(), max_epochs=10)
    assert [(one.kind, one.outcome) for one in watch.incidents] == [("divergence", "rolled_back")]
    assert finished.lightning_module.accuracy() > 0.9
    assert watch.summary.status == "rescued"
    assert "peak learning rate" in watch.summary.next_steps[0]


@pytest.mark.parametrize("constant", [-1e3, -2.3, 1e3])
def test_a_constant_that_is_added_to_the_loss_changes_nothing(constant):
    def run(constant):
        make = with_schedule(SCHEDULES["a jump"], lambda model, x, y: entropy(model, x, y) + constant)
        return learn(make, NanWatch(), max_epochs=5)

    assert_same(run(constant), run(0.0))


def test_a_run_that_comes_back_by_itself_stays_bit_identical():
    make = with_schedule(lambda step: 0.25 if 50 <= step < 52 else 2e-2)
    watched = learn(make, watch := NanWatch(), max_epochs=8)
    assert_same(watched, learn(make, max_epochs=8))
    assert not watch.summary.is_flagged


def test_a_second_optimizer_for_the_same_loss_is_no_adversary():
    class Two(Learner):
        def __init__(self):
            super().__init__(None, entropy)
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.zero_grad()
            self.manual_backward(entropy(self, *batch))
            for optimizer in self.optimizers():
                optimizer.param_groups[0]["lr"] = 5e-3 if self.global_step < 100 else 0.25
                optimizer.step()

        def configure_optimizers(self):
            return [optim.Adam(self.net[:3].parameters()), optim.Adam(self.net[3:].parameters())]

    learn(Two, watch := NanWatch(), Rollback(on_divergence="warn"), max_epochs=6)
    assert [one.kind for one in watch.incidents] == ["divergence"]


def test_an_infinite_second_moment_is_rolled_back_at_once():
    model = Toy(lambda model, x, y: (model.body(x) * y).mean())
    finished = fit(
        model, batches(put(1e25, into="y", at=...), bad=[12], count=16), watch := NanWatch(without=["SampleFilter"])
    )
    assert watch.incidents[0].outcome == "rolled_back"
    assert all(state["exp_avg_sq"].isfinite().all() for state in finished.optimizers[0].state.values())


def with_large_parameters(make, count):
    """They hardly move, and hide the others' growth in the whole norm, or also in the median if there are many."""

    def made():
        model = make()
        model.large = nn.ParameterList(torch.full((100,), 300.0) for _ in range(count))
        return model

    return made


def test_one_large_embedding_does_not_hide_wrecked_weights():
    learn(with_large_parameters(with_schedule(SCHEDULES["from the first step"]), 1), watch := NanWatch(), max_epochs=2)
    assert [one.outcome for one in watch.incidents] == ["rolled_back"]


def test_a_model_that_loses_all_it_had_learnt_is_rolled_back_although_its_weights_have_not_grown():
    make = with_large_parameters(with_schedule(lambda step: 1e-2 if step < 60 else 1.0), 8)
    learn(make, watch := NanWatch(), max_epochs=9)
    assert [one.outcome for one in watch.incidents] == ["rolled_back"]


def test_a_new_teacher_is_no_divergence(caplog):
    class Student(Learner):
        def __init__(self):
            super().__init__(lambda model: optim.Adam(model.net.parameters(), 1e-2))
            self.teacher = nn.Linear(64, 10)

        def training_step(self, batch, batch_idx):
            return (self(batch[0]) - self.teacher(batch[0]).detach()).square().mean()

        def on_train_epoch_start(self):
            if self.current_epoch == 3:
                self.teacher.bias.data += 0.5
                self.optimizers().param_groups[0]["lr"] = 1e-7

    learn(Student, NanWatch(), max_epochs=9)
    assert not caplog.text


def kicked(size, afterwards):
    """A linear model, of which nothing can die. One update adds noise of this size, relative to its weights."""

    def optimizer(model):
        model.net = nn.Linear(64, 10).to(model.device)
        made = optim.SGD(model.parameters(), 1.0)
        return stepwise(made, optim.lr_scheduler.LambdaLR(made, lambda step: 0.05 if step <= 60 else afterwards))

    def kick(made, module, optimizer):
        if made.global_step == 60:
            weight = module.net.weight
            weight.grad += torch.ones_like(weight) * size * weight.detach().square().mean().sqrt() / 0.05

    return functools.partial(Learner, optimizer, squared), LambdaCallback(on_before_optimizer_step=kick)


@pytest.mark.parametrize(
    ("size", "afterwards", "outcomes"),
    [(6, 1e-3, ["reported"]), (6, 1e-5, ["rolled_back"]), (2, 1e-5, ["rolled_back"])],
    ids=["on its way back", "stuck", "exploded with little growth"],
)
def test_a_divergence_is_rolled_back_only_if_it_is_not_on_its_way_back(size, afterwards, outcomes):
    make, kick = kicked(size, afterwards)
    learn(make, watch := NanWatch(), kick, max_epochs=8)
    assert [one.outcome for one in watch.incidents] == outcomes


def test_a_divergence_is_reported_once():
    learn(with_schedule(SCHEDULES["a jump"]), watch := NanWatch(), Rollback(on_divergence="warn"), max_epochs=7)
    assert [one.count for one in watch.incidents] == [1]


def test_wrecked_weights_are_seen_behind_a_loss_that_overflows_harmlessly():
    def objective(model, x, y):
        return entropy(model, x, y) + 1e-9 * (model(x).detach().half().abs() * 6e4).float().mean()

    make = with_schedule(lambda step: 5e-3 if step < 40 else 1.0, objective)
    learn(make, watch := NanWatch(without=["OperatorRepair", "PrecisionFallback"]), max_epochs=5)
    assert ("divergence", "rolled_back") in [(one.kind, one.outcome) for one in watch.incidents]


def test_small_weights_that_grow_quickly_make_no_divergence_of_a_formulas_fault():
    def objective(model, x, y):
        loss = entropy(model, x, y) + sum((small - 1).square().sum() for small in model.small)
        return loss * (model.net[0].bias.abs().sum() * 0 + 0.0005 - model.small[0].sum()).sqrt().sign()

    def make():
        model = with_schedule(lambda step: 1e-3, objective)()
        model.small = nn.ParameterList(torch.full((1,), 1e-5) for _ in range(9))
        return model

    learn(make, watch := NanDetector(on_incident="stop"), max_epochs=1)
    assert [one.kind for one in watch.incidents] == ["domain"]


def test_adam_waits_longer_before_its_cap_rises_and_a_cap_that_binds_nothing_stays(monkeypatch, caplog):
    monkeypatch.setattr(policy, "CALM", 10)
    learn(with_schedule(lambda step: 1.0 if step < 60 else 1e-3), NanWatch(), max_epochs=9)
    assert re.findall(r"after (\d+) calm steps", caplog.text) == ["40", "40"]


def test_a_raised_cap_goes_back_if_the_loss_rises(monkeypatch, caplog):
    def objective(model, x, y):
        return entropy(model, x, y if "rises to" not in caplog.text else y[torch.randperm(len(y))])

    monkeypatch.setattr(policy, "CALM", 10)
    learn(with_schedule(lambda step: 1.0, objective), NanWatch(), max_epochs=4)
    assert "the cap on the learning rate goes back to" in caplog.text
