"""With Adam, a learning rate that is too high leaves every number finite, and the model lost."""

import functools

import pytest
from kit import Toy, assert_same, batches, fit, put
from learning import Learner, entropy, learn, stepwise
from torch import optim

from lightning_nanwatch import NanWatch, Rollback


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
